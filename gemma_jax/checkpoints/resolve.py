"""Open any source: find its weights and their format, then its tokenizer and adapters."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gemma_jax import gcs
from gemma_jax.checkpoints.atomic import finish_killed_save
from gemma_jax.checkpoints.checkpoint import Checkpoint, stop_ids_of
from gemma_jax.checkpoints.fake_quant import AS_STORED, ROUND_TRIPS, requantized
from gemma_jax.checkpoints.files import file_kind, file_names, parsing, read_json
from gemma_jax.checkpoints.gguf.file import read_gguf_file
from gemma_jax.checkpoints.gguf.read import read_gguf
from gemma_jax.checkpoints.hf.config import config_from_json
from gemma_jax.checkpoints.hf.read import read_state_dict, read_tensors
from gemma_jax.checkpoints.hf.sentence_transformers import read_settings
from gemma_jax.checkpoints.orbax.arrays import METADATA, find_orbax, is_orbax
from gemma_jax.checkpoints.orbax.google import read_google, read_google_lora
from gemma_jax.checkpoints.orbax.native import MANIFEST, read_manifest, read_native
from gemma_jax.checkpoints.peft.config import SETTINGS, WEIGHT_FILES, Precision, check_quantize
from gemma_jax.checkpoints.peft.merge import adapted, open_adapter
from gemma_jax.checkpoints.peft.read import Adapter, read_adapter
from gemma_jax.checkpoints.sources import (
    CONFIG_FILES,
    Need,
    Source,
    lasting_name,
    local_path,
    model_file,
    no_weights,
)
from gemma_jax.checkpoints.stream import in_precision
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.config import ModelConfig, preset_names
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.gguf import tokenizer_from_gguf
from gemma_jax.text.tokenizer import Tokenizer, load_tokenizer

_MAX_CHAIN = 16  # Of adapters whose base is another adapter.


class _Base(NamedTuple):
    path: Path
    name: str
    revision: str | None
    adapters: list[Path]  # Those that led to it, innermost first.


def open_checkpoint(
    source: Source,
    *,
    adapter: Source | Sequence[Source] | None = None,
    tokenizer: Source | Tokenizer | None = None,
    config: Source | ModelConfig | None = None,
    revision: str | None = None,
    requantize_base: str | None = None,
    quantize: str | None = None,
) -> Checkpoint:
    """Read all but the weights' values. `adapter` is one source, or several to apply in order.

    Each is applied to the base at the precision that it had in training. `quantize` is `load`'s.
    """
    if requantize_base not in (None, *ROUND_TRIPS):
        raise GemmaJaxError(
            Option("requantize_base"),
            f" must be one of {', '.join(ROUND_TRIPS)}, not {requantize_base!r}.",
        )
    given = None if config is None else read_config(config)
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = _named_tokenizer(tokenizer)
    extra = [open_adapter(name) for name in _as_list(adapter)]
    base = _find_base(source, revision, "model")
    adapters = [read_adapter(each) for each in base.adapters] + extra
    _check_unambiguous(source, base, adapters)
    checkpoint = _read(base.path, given, with_tokenizer=tokenizer is None)
    name, adapters = _with_own_lora(base, checkpoint.files[0], adapters)
    origin = dataclasses.replace(
        checkpoint.origin, name=name, revision=base.revision, history=checkpoint.history
    )
    checkpoint = dataclasses.replace(checkpoint, origin=origin)
    if requantize_base and requantize_base != AS_STORED:
        checkpoint = requantized(checkpoint, requantize_base)
    for index, each in enumerate(adapters):
        if not requantize_base and (trained := _base_precision(adapters, index, quantize)).rounds:
            checkpoint = in_precision(checkpoint, trained)
        checkpoint = adapted(checkpoint, each, with_tokenizer=tokenizer is None)
    tokenizer = tokenizer or checkpoint.tokenizer
    stop_ids = stop_ids_of(checkpoint, tokenizer)
    legacy_int4 = checkpoint.base_precision.legacy_int4
    origin = dataclasses.replace(checkpoint.origin, legacy_int4=legacy_int4)
    return dataclasses.replace(
        checkpoint, tokenizer=tokenizer, stop_ids=stop_ids, name=str(source), origin=origin
    )


def read_config(
    source: Source | ModelConfig,
    *,
    config: Source | ModelConfig | None = None,
    revision: str | None = None,
) -> ModelConfig:
    """From a preset's name, a JSON file, a checkpoint or a hub name. No weights are downloaded."""
    if config is not None:
        return read_config(config)
    if isinstance(source, ModelConfig):
        return source
    if source in preset_names():
        if revision is not None:
            raise GemmaJaxError(Option("revision"), f" is for hub names, but {source} is a preset.")
        return ModelConfig.preset(str(source))
    plain_word = isinstance(source, str) and "/" not in source and source != "demo"
    if plain_word and not os.path.exists(source):  # noqa: PTH110
        raise GemmaJaxError(
            f"{source} is neither a file nor a preset. The presets: {', '.join(preset_names())}."
        )
    path = _find_base(source, revision, "config").path
    if path.is_dir():
        path = next((path / n for n in (MANIFEST, "config.json") if (path / n).exists()), path)
    if path.is_dir() or path.name.endswith((".index.json", METADATA)) or file_kind(path) != "json":
        return _read(path, None, with_tokenizer=False).config
    with parsing(path):
        fields = read_manifest(path)["config"] if path.name == MANIFEST else read_json(path)
        return config_from_json(fields)


def read_base_precision(source: str, revision: str | None = None) -> Precision:
    """The precision that `load` would give an adapter's base. The base isn't downloaded."""
    if source in preset_names() or not _find_base(source, revision, "config").adapters:
        return Precision()
    return read_adapter(local_path(source, revision, "adapter")).base_precision or Precision()


def lacks_config(source: Source) -> bool:
    path = _weights_path(_find_base(source, None, "model").path)
    if path.is_dir():
        return not (path / MANIFEST).exists()
    return file_kind(path) != "gguf" and not (path.parent / "config.json").exists()


def _find_base(source: Source, revision: str | None, need: Need) -> _Base:
    """The model that `source` is, or is an adapter of."""
    path = local_path(source, revision, need)
    adapters: list[Path] = []
    for _ in range(_MAX_CHAIN):
        folder = path.parent if path.name in (SETTINGS, *WEIGHT_FILES) else path
        finish_killed_save(folder)
        if not (folder / SETTINGS).is_file() or (path == folder and _has_weights(folder)):
            name = lasting_name(source)
            if Path(name).is_absolute():  # An unfinished run's name would later mean another model.
                name = lasting_name(path)
            return _Base(path, name, revision, adapters)
        adapters.insert(0, path)
        settings = read_json(folder / SETTINGS)
        refuse_known(folder, "field", settings)
        try:
            source, revision = _named_base(folder, settings, in_bucket=gcs.is_url(source))
            path = local_path(source, revision, need)
        except GemmaJaxError as error:
            raise GemmaJaxError(
                f"Can't find the base of the adapter {folder}. ",
                error,
                " Or name the base as the source, and the adapter with the option ",
                Option("adapter"),
                ".",
            ) from error
    raise GemmaJaxError(
        f"The adapter {path} is its own base. Name the real base as the source, and the adapter "
        "with the option ",
        Option("adapter"),
        ".",
    )


def _weights_path(path: Path) -> Path:
    """The file that holds or lists the weights, or the folder of an Orbax checkpoint."""
    if path.name in (*CONFIG_FILES, METADATA):
        path = path.parent
    if not path.is_dir() or (path / MANIFEST).exists() or is_orbax(path):
        return path
    names = file_names(path)
    if name := model_file(names, path):
        return path / name
    inner = [path / name for name in names if not name.startswith(".")]
    inner = [folder for folder in inner if folder.is_dir() and _holds_model(folder)]
    if len(inner) <= 1 and (orbax := find_orbax(path)):
        return orbax
    raise no_weights(path, names, [str(folder) for folder in inner])


def _named_base(
    folder: Path, settings: dict[str, Any], in_bucket: bool
) -> tuple[Source, str | None]:
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise GemmaJaxError(f"Its {SETTINGS} names none.")
    if base == "demo":
        return base, None
    # A relative path was relative to wherever the training ran: often beside the adapter.
    places = [Path(base)]
    if not in_bucket:  # What lies beside its cached copy may be incomplete or out of date.
        places.append(folder.absolute().parent / base)
    for place in places:
        if os.path.exists(place):  # noqa: PTH110
            return place, None
    return base, settings.get("revision")


def _has_weights(folder: Path) -> bool:
    """Whether an adapter's folder has a model too, and not just a trainer's copy of itself."""
    names = file_names(folder)
    if MANIFEST in names:
        return True
    name = model_file(names, folder) if "config.json" in names else None
    if name is None or file_kind(folder / name) == "gguf":
        return name is not None
    keys = read_tensors(folder / name)
    return bool(keys) and not any(".lora_" in key for key in keys)


def _holds_model(folder: Path) -> bool:
    return any(os.path.exists(folder / n) for n in CONFIG_FILES) or is_orbax(folder)  # noqa: PTH110


def _with_own_lora(
    base: _Base, weights: Path, adapters: list[Adapter]
) -> tuple[str, list[Adapter]]:
    """The base's name and all its adapters, the first of which may be in Google's checkpoint.

    The name of its _METADATA file stands for that checkpoint without the LoRA. An adapter that is
    saved later names that as its base, or loading it would apply the LoRA twice.
    """
    is_google = weights.is_dir() and not (weights / MANIFEST).exists()
    lora = read_google_lora(weights) if is_google and base.path.name != METADATA else None
    if lora is None:
        return base.name, adapters
    inside = os.path.relpath(weights / METADATA, base.path)
    name = f"{base.name.rstrip('/')}/{inside}"
    is_named_too = any(each.folder.resolve() == weights.resolve() for each in adapters)
    return name, adapters if is_named_too else [lora, *adapters]


def _check_unambiguous(source: Source, base: _Base, adapters: list[Adapter]) -> None:
    """The model beside an adapter may be its base, or the result of merging it."""
    path = base.path
    if not path.is_dir() or not (path / SETTINGS).exists():
        return
    if path.resolve() in [each.folder.resolve() for each in adapters]:
        return
    if base.adapters and adapters[0].base_precision:  # We trained it, on the model alone.
        return
    weights = _weights_path(path)
    alone = MANIFEST if weights.is_dir() else weights.name
    folder = base.name if base.adapters else str(source).rstrip("/")
    raise GemmaJaxError(
        f"{folder} holds both a whole model and an adapter. For the model alone, as when the "
        f"adapter is merged in it already, name {folder}/{alone}. To apply the adapter to it, add ",
        Option("adapter", folder),
        ".",
    )


def _base_precision(adapters: list[Adapter], index: int, quantize: str | None) -> Precision:
    """What the weights are rounded to before that adapter goes on them."""
    adapter = adapters[index]
    trained = adapter.base_precision or Precision()
    # Adapters of one base share it. Rounding again would lose the earlier ones.
    bases = [each.settings.get("base_model_name_or_path") for each in adapters]
    if bases[index] in bases[:index]:
        return Precision()
    if not quantize:
        return trained
    check_quantize(adapter.folder, trained, quantize)
    # Codes are made from the stored values whatever the dtype, as for a model with no adapter.
    return dataclasses.replace(trained, quantize=quantize) if trained.rounds else trained


def _as_list(adapter: Any) -> list[Source]:
    if adapter is None:
        return []
    return list(adapter) if isinstance(adapter, list | tuple) else [adapter]


def _read(path: Path, config: ModelConfig | None, with_tokenizer: bool) -> Checkpoint:
    path = _weights_path(path)
    folders = [path if path.is_dir() else path.parent]
    if path.is_file() and file_kind(path) == "gguf":
        checkpoint = read_gguf(path, config, with_tokenizer)
    elif path.is_file():
        checkpoint = read_state_dict(path, config)
    elif (path / MANIFEST).exists():
        checkpoint = read_native(path, config)
    else:
        checkpoint = read_google(path, config)
        folders.append(path.absolute().parent)  # Where Kaggle puts the tokenizer.
    if checkpoint.config.embedding_size:
        checkpoint = dataclasses.replace(checkpoint, embedding_settings=read_settings(folders[0]))
    tokenizer = checkpoint.tokenizer
    if with_tokenizer:
        for folder in folders:
            tokenizer = tokenizer or load_tokenizer(folder)
    return dataclasses.replace(checkpoint, tokenizer=tokenizer, files=(path,))


def _named_tokenizer(source: Source) -> Tokenizer:
    path = local_path(source, need="tokenizer")
    if path.is_file() and file_kind(path) == "gguf":
        metadata, _ = read_gguf_file(path)
        tokenizer = tokenizer_from_gguf(metadata) if "tokenizer.ggml.tokens" in metadata else None
    else:
        tokenizer = load_tokenizer(path)
    if tokenizer is None:
        raise GemmaJaxError(f"{source} has no tokenizer.json or tokenizer.model.")
    return tokenizer
