"""A PEFT adapter's folder: its tensors, sorted by module."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.files import file_kind, file_names, parsing
from gemma_jax.checkpoints.formats.gguf_file import read_gguf_file
from gemma_jax.checkpoints.formats.names import IGNORED, hf_module, plain_key
from gemma_jax.checkpoints.formats.state_dict import read_tensors
from gemma_jax.checkpoints.peft.experts import parameter_path
from gemma_jax.checkpoints.peft.names import SETTINGS, WEIGHT_FILES, split_key
from gemma_jax.checkpoints.peft.precision import Precision, read_precision
from gemma_jax.checkpoints.peft.settings import read_settings
from gemma_jax.checkpoints.signs import refuse_known
from gemma_jax.checkpoints.tensor import Tensor, same_values
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, real_number, whole_number


@dataclass
class Module:
    path: str  # As in the adapter's own keys, which its patterns are matched against.
    a: Tensor | None = None
    b: Tensor | None = None
    magnitude: Tensor | None = None
    tokens: Tensor | None = None
    replacement: Tensor | None = None
    original: Tensor | None = None  # What `replacement` was copied from, before training.

    @property
    def transposed(self) -> bool:
        """PEFT sees an embedding as a matrix from the vocabulary to the width."""
        return self.path.endswith(("embed_tokens", "embed_tokens_per_layer"))


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: dict[str, Any]
    modules: dict[str, Module]  # By `names.plain_key` of the path.
    base_precision: Precision | None = None

    @property
    def base_hint(self) -> str:
        base = self.settings.get("base_model_name_or_path")
        return f" ({base})" if base else ""

    def module_for(self, config: ModelConfig, name: str) -> Module | None:
        """For one of our tensors' names."""
        return self.modules.get(plain_key(hf_module(config, name)))

    def rank(self, module: Module) -> int:
        return whole_number("The adapter's r", self._setting(module, "rank_pattern", "r"), 1)

    def scale(self, module: Module) -> float:
        alpha = real_number("lora_alpha", self._setting(module, "alpha_pattern", "lora_alpha"))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _setting(self, module: Module, patterns: str, default: str) -> Any:
        with parsing(self.folder / SETTINGS):
            for pattern, value in (self.settings.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module.path):
                    return value
        return self.settings.get(default, 8)  # PEFT's default for both.


def read_adapter(path: Path) -> Adapter:
    folder = path if path.is_dir() else path.parent
    if not (folder / SETTINGS).exists():
        raise _not_an_adapter(path, folder)
    settings = read_settings(folder)
    modules: dict[str, Module] = {}
    weights = _weight_file(path, folder)
    for key, tensor in read_tensors(weights).items():
        if IGNORED.search(key):
            continue
        name, field = split_key(key)
        name = parameter_path(name, settings.get("target_parameters") or [])
        module = modules.setdefault(plain_key(name), Module(name))
        # With save_embedding_layers, PEFT writes a trained copy twice, under two names.
        earlier = getattr(module, field) if field else None
        clashes = earlier is not None and not same_values(earlier, tensor)
        if not field or clashes or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise GemmaJaxError(
                f"The adapter {folder} has a tensor that we would leave unused: {key}. Merge it "
                "with PEFT's merge_and_unload(), and load the result."
            )
        setattr(module, field, tensor)
    if not modules:
        raise GemmaJaxError(
            f"The adapter {folder} has no tensors for a text model, so it matches nothing. It may "
            "have been saved from a model that was sharded (DeepSpeed ZeRO-3, FSDP) or already "
            "merged. Save it again."
        )
    return Adapter(folder, settings, modules, read_precision(weights))


def _weight_file(path: Path, folder: Path) -> Path:
    if path != folder and path.name != SETTINGS:
        _refuse_gguf(path)
        return path
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    refuse_known(folder, "file", file_names(folder))
    return folder / WEIGHT_FILES[0]


def _not_an_adapter(path: Path, folder: Path) -> GemmaJaxError:
    problem = f"{folder} has no {SETTINGS}, so it isn't a PEFT adapter."
    if inner := sorted(str(file.parent) for file in folder.glob(f"*/{SETTINGS}")):
        return GemmaJaxError(f"{problem} Name one of these: {first_few(inner)}.")
    files = [folder / name for name in file_names(folder)] if path == folder else [path]
    refuse_known(path, "file", [file.name for file in files])
    for file in files:
        if file.suffix == ".gguf":
            _refuse_gguf(file)
    if (folder / "config.json").exists():
        return GemmaJaxError(f"{problem} If it is a whole model, name it as the source.")
    return GemmaJaxError(f"{problem} That file has its scale: copy it from where it was saved.")


def _refuse_gguf(path: Path) -> None:
    if file_kind(path) == "gguf":
        read_gguf_file(path)  # Which names a LoRA, and anything else that isn't a model.
        raise GemmaJaxError(f"{path} is a GGUF model, not an adapter. Name it as the source.")
