"""From a source to the file that holds its weights, through any adapters that name a base."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from gemma_jax.checkpoints.files import file_kind, file_names, read_json
from gemma_jax.checkpoints.formats.native import MANIFEST
from gemma_jax.checkpoints.formats.orbax_arrays import is_orbax
from gemma_jax.checkpoints.formats.state_dict import read_tensors
from gemma_jax.checkpoints.layout import CONFIG_FILES, model_file, no_weights
from gemma_jax.checkpoints.locking import finish_killed_save
from gemma_jax.checkpoints.peft.names import SETTINGS, WEIGHT_FILES
from gemma_jax.checkpoints.signs import refuse_known
from gemma_jax.checkpoints.sources import Source, lasting_name, local_path
from gemma_jax.errors import GemmaJaxError, Option

_MAX_CHAIN = 16


class Base(NamedTuple):
    path: Path
    name: str
    revision: str | None
    adapters: list[Path]  # Those that led to it, innermost first.


def find_base(source: Source, revision: str | None, need: str) -> Base:
    """The model that `source` is, or is an adapter of."""
    path = local_path(source, revision, need)
    adapters: list[Path] = []
    for _ in range(_MAX_CHAIN):
        folder = path.parent if path.name in (SETTINGS, *WEIGHT_FILES) else path
        finish_killed_save(folder)
        if not (folder / SETTINGS).is_file() or (path == folder and _has_weights(folder)):
            return Base(path, lasting_name(source), revision, adapters)
        adapters.insert(0, path)
        settings = read_json(folder / SETTINGS)
        refuse_known(folder, "field", settings)
        try:
            source, revision = _named_base(folder, settings)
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


def weights_path(path: Path) -> Path:
    """The file that holds or lists the weights, or the folder of an Orbax checkpoint."""
    if path.name in CONFIG_FILES:
        path = path.parent
    if not path.is_dir() or (path / MANIFEST).exists() or is_orbax(path):
        return path
    if name := model_file(file_names(path), path):
        return path / name
    inner = [path / name for name in file_names(path) if not name.startswith(".")]
    inner = [folder for folder in inner if folder.is_dir() and _holds_model(folder)]
    if len(inner) == 1 and is_orbax(inner[0]):
        return inner[0]
    raise no_weights(path, file_names(path), [str(folder) for folder in inner])


def _named_base(folder: Path, settings: dict[str, Any]) -> tuple[Source, str | None]:
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise GemmaJaxError(f"Its {SETTINGS} names none.")
    if base == "demo":
        return base, None
    # A relative path was relative to wherever the training ran: often beside the adapter.
    for place in (Path(base), folder.absolute().parent / base):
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
