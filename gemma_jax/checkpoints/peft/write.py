"""Writing an adapter's folder as PEFT does."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gemma_jax.checkpoints.checkpoint import Origin, first_few
from gemma_jax.checkpoints.destination import writing
from gemma_jax.checkpoints.formats import sentence_files
from gemma_jax.checkpoints.formats.names import hf_key
from gemma_jax.checkpoints.formats.safetensors_file import write_safetensors
from gemma_jax.checkpoints.layout import CONFIG_FILES
from gemma_jax.checkpoints.locking import replace_entries, sole_writer
from gemma_jax.checkpoints.peft.experts import wrapper_path
from gemma_jax.checkpoints.peft.factors import Update
from gemma_jax.checkpoints.peft.names import SAFETENSORS, SETTINGS, WEIGHT_FILES
from gemma_jax.checkpoints.peft.precision import Precision
from gemma_jax.checkpoints.peft.written_settings import adapter_settings, module_path
from gemma_jax.checkpoints.sources import Source, refuse_url
from gemma_jax.checkpoints.tensor import FLOAT32
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.tokenizer import FILE_NAMES

# Nothing loads without the first.
_WRITTEN = (SETTINGS, *WEIGHT_FILES, *FILE_NAMES, "generation_config.json", *sentence_files.ENTRIES)


def write_adapter(
    path: Source,
    config: ModelConfig,
    origin: Origin,
    updates: Mapping[str, Update],
    settings: Mapping[str, Any],
    base_precision: Precision,
    embedding_settings: sentence_files.EmbeddingSettings,
    other_files: Mapping[str, bytes],
    overwrite: bool = False,
) -> None:
    """`updates` are by tensor name. The folder is either whole or as it was."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise GemmaJaxError(f"Expected the path of a folder to write, not {path!r}.")
    refuse_url(os.fspath(path))
    folder = Path(path).expanduser().resolve()
    tensors = _by_key(config, origin, updates)
    text = json.dumps(adapter_settings(config, origin, updates, settings), indent=2) + "\n"
    files = {**other_files, SETTINGS: text.encode()}

    with writing(path), sole_writer(folder) as staging:
        old = _replaced(folder, overwrite)
        shapes = {key: array.shape for key, array in tensors.items()}
        values = (np.asarray(array, FLOAT32) for array in tensors.values())
        write_safetensors(staging / SAFETENSORS, shapes, FLOAT32, values, base_precision.metadata())
        sentence_files.write_settings(staging, config, embedding_settings)
        sentence_entries = sentence_files.ENTRIES if config.embedding_size else ()
        for name, data in files.items():
            (staging / name).write_bytes(data)
        replace_entries(folder, staging, old, [SAFETENSORS, *sentence_entries, *files])


def _by_key(
    config: ModelConfig, origin: Origin, updates: Mapping[str, Update]
) -> dict[str, np.ndarray]:
    paths = {name: module_path(config, origin, name) for name in updates}
    tensors = {}
    for name, update in updates.items():
        is_weight = hf_key(config, name).endswith(".weight")
        for part, array in update.parts.items():
            if is_weight:
                key = f"{paths[name]}.{_ending(name, part, update)}"
            elif part == "replacement":
                key = paths[name]
            else:
                key = f"{wrapper_path(paths[name], paths.values())}.{_ending(name, part, update)}"
            tensors[f"base_model.model.{key}"] = array
    return tensors


def _ending(name: str, part: str, update: Update) -> str:
    """What follows the module's path in a key."""
    if part in ("a", "b"):
        letter = part.upper()
        is_lookup = name in ("embedding", "layer_inputs.table")
        return f"lora_embedding_{letter}" if is_lookup else f"lora_{letter}.weight"
    if part == "magnitude":
        return "lora_magnitude_vector"
    if part == "original":
        return "original_module.weight"
    if part == "tokens":
        return "token_adapter.trainable_tokens_delta"
    if "tokens" in update.parts:
        return "token_adapter.base_layer.weight"
    return "base_layer.weight" if "a" in update.parts else "weight"


def _replaced(folder: Path, overwrite: bool) -> list[str]:
    """The files of the adapter that is there, if it may be replaced."""
    if folder.is_file():
        raise GemmaJaxError(f"{folder} is a file, but an adapter is a folder. Choose another.")
    present = [entry.name for entry in folder.glob("*") if entry.suffix != ".partial"]
    old = [name for name in _WRITTEN if name in present]
    others = [name for name in CONFIG_FILES if name in present and name != SETTINGS]
    if SETTINGS not in present:
        others += old
    if others:
        raise GemmaJaxError(
            f"{folder} already exists, and holds {first_few(others)}. Only an adapter is ever "
            "replaced by an adapter. Choose another folder."
        )
    if present and not overwrite:
        raise GemmaJaxError(
            f"{folder} already exists. Choose another folder, or pass ",
            Option("overwrite", True),
            " to replace the adapter in it.",
        )
    return old
