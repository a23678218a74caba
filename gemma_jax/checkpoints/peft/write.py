"""Writing an adapter's folder as PEFT does: its tensors, and the config that finds them."""

import json
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gemma_jax.checkpoints.atomic import replace_entries, sole_writer
from gemma_jax.checkpoints.checkpoint import Origin, first_few
from gemma_jax.checkpoints.destination import already_exists, output_path, writing
from gemma_jax.checkpoints.hf import sentence_transformers
from gemma_jax.checkpoints.hf.containers import write_safetensors
from gemma_jax.checkpoints.peft.config import (
    NARROWING,
    SAFETENSORS,
    SETTINGS,
    WEIGHT_FILES,
    Precision,
    wrapper_path,
)
from gemma_jax.checkpoints.peft.read import Update
from gemma_jax.checkpoints.sources import CONFIG_FILES, Source
from gemma_jax.checkpoints.tensor import FLOAT32
from gemma_jax.checkpoints.tensor_names import hf_key, hf_module, plain_key
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.params import tensor_specs
from gemma_jax.text.tokenizer import FILE_NAMES

_DEFAULTS = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "lora_dropout": 0.0, "bias": "none"}
_TABLES = ("embedding", "layer_inputs.table")
_ENDINGS = {
    "magnitude": "lora_magnitude_vector",
    "original": "original_module.weight",
    "tokens": "token_adapter.trainable_tokens_delta",
}

# The files of an adapter. It doesn't load without the first.
_WRITTEN = (
    SETTINGS,
    *WEIGHT_FILES,
    *FILE_NAMES,
    "generation_config.json",
    *sentence_transformers.ENTRIES,
)


def write_adapter(
    path: Source,
    config: ModelConfig,
    origin: Origin,
    updates: Mapping[str, Update],
    settings: Mapping[str, Any],
    base_precision: Precision,
    embedding_settings: sentence_transformers.EmbeddingSettings,
    other_files: Mapping[str, bytes],
    overwrite: bool = False,
) -> None:
    """`updates` are by tensor name. The folder is either whole or as it was."""
    folder = output_path(path, "a folder")
    towers = _tower_updates(origin)
    tensors = _by_key(config, origin, updates) | _towers_by_key(towers)
    text = json.dumps(_settings(config, origin, updates, towers, settings), indent=2) + "\n"
    files = {**other_files, SETTINGS: text.encode()}

    with writing(path), sole_writer(folder) as staging:
        old = _replaced(folder, overwrite)
        shapes = {key: array.shape for key, array in tensors.items()}
        values = (np.asarray(array, FLOAT32) for array in tensors.values())
        write_safetensors(staging / SAFETENSORS, shapes, FLOAT32, values, base_precision.metadata())
        sentence_transformers.write_settings(staging, config, embedding_settings)
        sentence_entries = sentence_transformers.ENTRIES if config.embedding_size else ()
        for name, data in files.items():
            (staging / name).write_bytes(data)
        replace_entries(folder, staging, old, [SAFETENSORS, *sentence_entries, *files])


def _module_path(config: ModelConfig, origin: Origin, name: str) -> str:
    """PEFT passes over keys that match no module, so they must follow the base's own layout."""
    path = hf_module(config, name)
    return path.replace("model.", "model.language_model.", 1) if origin.multimodal else path


def alpha_of(scale: float, divisor: float) -> float:
    """Return lora_alpha, rounded to the digits of a float32 scale so that 16 comes back as 16."""
    return float(f"{scale * divisor:.7g}")


def _settings(
    config: ModelConfig,
    origin: Origin,
    updates: Mapping[str, Update],
    towers: Mapping[str, Update],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """`given` are those that it was read with. What depends on the base's layout is made anew."""
    settings = _DEFAULTS | {name: value for name, value in given.items() if name not in NARROWING}
    settings |= {
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "inference_mode": True,
    }
    paths = {name: _module_path(config, origin, name) for name in updates}
    if saved := given.get("modules_to_save"):
        written = [*paths.values(), *towers]
        settings["modules_to_save"] = [end for end in saved if any(end in p for p in written)]

    specs = tensor_specs(config)
    factors = {name: update for name, update in updates.items() if update.scale is not None}
    experts = [name for name in factors if name in specs and specs[name].role == "experts"]
    # These endings match with or without the "vision_model." that transformers 5 dropped.
    tower_factors = {
        path.rpartition("vision_model.")[2]: update
        for path, update in towers.items()
        if update.scale is not None
    }
    ranks = {ending: len(update.parts["a"]) for ending, update in tower_factors.items()}
    scales = {ending: update.scale for ending, update in tower_factors.items()}
    for name, update in factors.items():
        # A tower has layers of the same names, which a short pattern would match too.
        pattern = paths[name] if tower_factors else plain_key(hf_module(config, name))
        ranks[pattern] = len(update.parts["a"]) // (config.num_experts if name in experts else 1)
        scales[pattern] = update.scale
    if experts:
        settings["target_parameters"] = [paths[name] for name in experts]
    if ranks:
        modules = [name for name in factors if name not in experts]
        if tower_factors:
            settings["target_modules"] = [*(paths[name] for name in modules), *tower_factors]
        else:
            settings["target_modules"] = _target_modules(config, origin, modules)
        rslora = bool(given.get("use_rslora"))
        alphas = {key: _alpha(scales[key] or 0.0, rank, rslora) for key, rank in ranks.items()}
        settings["r"], settings["rank_pattern"] = _usual_and_others(ranks)
        settings["lora_alpha"], settings["alpha_pattern"] = _usual_and_others(alphas)
    return settings


def _alpha(scale: float, rank: int, rslora: bool) -> float:
    alpha = alpha_of(scale, math.sqrt(rank) if rslora else rank)
    return int(alpha) if alpha.is_integer() else alpha


def _target_modules(config: ModelConfig, origin: Origin, names: list[str]) -> list[str] | str:
    """Short names such as ["q_proj"] where they select just these tensors, or else whole paths."""

    def short(name: str) -> str:
        return hf_module(config, name).rpartition(".")[2]

    kinds = list(dict.fromkeys(map(short, names)))
    modules = [name for name, spec in tensor_specs(config).items() if spec.role != "experts"]
    selected = {name for name in modules if short(name) in kinds}
    if selected - set(names) or (origin.multimodal and "head" in names):
        return [_module_path(config, origin, name) for name in names]
    if origin.multimodal and kinds:  # The vision tower has modules of the same names.
        return rf".*language_model\.(.*\.)?({'|'.join(kinds)})"
    return kinds


def _usual_and_others(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    usual = statistics.mode(values.values())
    return usual, {key: value for key, value in values.items() if value != usual}


def _by_key(
    config: ModelConfig, origin: Origin, updates: Mapping[str, Update]
) -> dict[str, np.ndarray]:
    paths = {name: _module_path(config, origin, name) for name in updates}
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


def _tower_updates(origin: Origin) -> dict[str, Update]:
    """What the model's adapter has for the towers, by path. Nothing here ever changes it."""
    if origin.towers is None or not origin.towers.adapters:
        return {}
    (adapter,) = origin.towers.adapters
    if any(module.replacement for module in adapter.towers.values()):
        origin.towers.check_unchanged()
    return {
        f"model.{plain_key(module.path)}": Update(
            {part: tensor.whole() for part, tensor in module.parts.items() if part != "original"},
            adapter.scale(module) if module.a else None,
        )
        for module in adapter.towers.values()
    }


def _towers_by_key(updates: Mapping[str, Update]) -> dict[str, np.ndarray]:
    adapted = {path for path, update in updates.items() if "a" in update.parts}
    tensors = {}
    for path, update in updates.items():
        module, _, parameter = path.rpartition(".")
        for part, array in update.parts.items():
            if path in adapted:
                key = f"{path}.{_ending(path, part, update)}"
            else:  # A whole parameter. The bias of a module with LoRA lies inside PEFT's wrapper.
                key = f"{module}.base_layer.{parameter}" if module in adapted else path
            tensors[f"base_model.model.{key}"] = array
    return tensors


def _ending(name: str, part: str, update: Update) -> str:
    """What follows the module's path in a key."""
    if part in ("a", "b"):
        letter = part.upper()
        is_lookup = name in _TABLES or name.endswith("position_embedding")
        return f"lora_embedding_{letter}" if is_lookup else f"lora_{letter}.weight"
    if part in _ENDINGS:
        return _ENDINGS[part]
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
        raise already_exists(folder, "folder", "the adapter in it")
    return old
