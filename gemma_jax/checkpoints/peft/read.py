"""Reading a PEFT adapter: its tensors by module, checked against its config, and their values."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few
from gemma_jax.checkpoints.files import file_kind, file_names, parsing
from gemma_jax.checkpoints.gguf.file import read_gguf_file
from gemma_jax.checkpoints.hf.read import read_tensors
from gemma_jax.checkpoints.peft.config import (
    SETTINGS,
    WEIGHT_FILES,
    Precision,
    is_copied,
    is_targeted,
    matches,
    parameter_path,
    read_precision,
    read_settings,
    split_key,
    split_tower_key,
)
from gemma_jax.checkpoints.tensor import Tensor, same_values
from gemma_jax.checkpoints.tensor_names import (
    hf_module,
    is_text,
    is_tower,
    is_unused,
    plain_key,
    tower_key,
)
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, real_number, whole_number
from gemma_jax.model.params import tensor_specs
from gemma_jax.ops.weights import Role

# A multimodal model's layers, in transformers 4 and 5. A config may be older than its tensors.
_MULTIMODAL_ROOTS = ("language_model.model.", "model.language_model.")


@dataclass
class Module:
    """The tensors that an adapter has for one weight of the base."""

    path: str  # As in the adapter's own keys, which its patterns are matched against.
    a: Tensor | None = None
    b: Tensor | None = None
    magnitude: Tensor | None = None
    tokens: Tensor | None = None
    replacement: Tensor | None = None
    original: Tensor | None = None  # What `replacement` was copied from, before training.

    @property
    def parts(self) -> dict[str, Tensor]:
        """The tensors that it has, by field."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def transposed(self) -> bool:
        """PEFT sees an embedding as a matrix from the vocabulary to the width."""
        return self.path.endswith(("embed_tokens", "embed_tokens_per_layer", "position_embedding"))


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: dict[str, Any]
    modules: dict[str, Module]  # The text model's, by `plain_key` of the path.
    base_precision: Precision | None = None
    towers: dict[str, Module] = field(default_factory=dict)  # By `tower_key`.

    @property
    def base_hint(self) -> str:
        base = self.settings.get("base_model_name_or_path")
        return f" ({base})" if base else ""

    def module_for(self, config: ModelConfig, name: str) -> Module | None:
        """Its module for one of our tensors' names, if it has one."""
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
    towers: dict[str, Module] = {}
    weights = _weight_file(path, folder)
    for key, tensor in read_tensors(weights, "all").items():
        part: str | None
        if is_text(key):
            name, part = split_key(key)
            name = parameter_path(name, settings.get("target_parameters") or [])
            module = modules.setdefault(plain_key(name), Module(name))
        elif is_tower(key):
            name, part = split_tower_key(key)
            is_whole = part in ("replacement", "original")
            weight = tower_key(name if is_whole else f"{name}.weight")
            module = towers.setdefault(weight, Module(name))
            if not is_whole:
                module.path = name  # Patterns are matched against the module, not its weight.
        else:
            continue
        # With save_embedding_layers, PEFT writes a trained copy twice, under two names.
        earlier = getattr(module, part) if part else None
        clashes = earlier is not None and not same_values(earlier, tensor)
        if not part or clashes or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise GemmaJaxError(
                f"The adapter {folder} has a tensor that we would leave unused: {key}. Merge it "
                "with PEFT's merge_and_unload(), and load the result."
            )
        setattr(module, part, tensor)
    if not modules and not towers:
        raise GemmaJaxError(
            f"The adapter {folder} has no tensors for a model, so it matches nothing. It may "
            "have been saved from a model that was sharded (DeepSpeed ZeRO-3, FSDP) or already "
            "merged. Save it again."
        )
    return Adapter(folder, settings, modules, read_precision(weights), towers)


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


def used_modules(config: ModelConfig, adapter: Adapter) -> dict[str, Module]:
    """The adapter's modules, less those on the keys and values of layers that share another's.

    Early releases of transformers built them, so PEFT wrapped them. Nothing should have moved them.
    """
    unused = {key: module for key, module in adapter.modules.items() if is_unused(config, key)}
    if trained := [key for key, module in unused.items() if module.b and module.b.whole().any()]:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has trained factors for {first_few(trained)}, though "
            "those layers read another's keys and values. It was probably trained by a "
            "transformers that shared keys only through the cache, so it wouldn't act as it did in "
            "training. Train it again, or drop those factors by merging it with PEFT's "
            "merge_and_unload()."
        )
    return {key: module for key, module in adapter.modules.items() if key not in unused}


def check_coverage(adapter: Adapter, base: Checkpoint) -> None:
    settings = adapter.settings
    multimodal = any("language_model." in module.path for module in adapter.modules.values())
    roots = _MULTIMODAL_ROOTS if multimodal else ("model.",)
    absent, untargeted = [], []
    for spec in base.specs.values():
        name = plain_key(hf_module(base.config, spec.name))
        module = adapter.modules.get(name, Module(name))
        paths = [module.path, *(root + name for root in roots)]
        parents = [path.rpartition(".")[0] for path in paths]
        if any(is_copied(settings, path) for path in paths + parents):
            if not module.replacement:
                absent.append(name)
        elif spec.role in ("matrix", "router") and settings.get("target_modules"):
            targeted = any(is_targeted(settings, path) for path in paths)
            if targeted and not module.a:
                absent.append(name)
            if module.a and not targeted:
                untargeted.append(name)
        elif not module.a and any(_needs_factors(settings, spec.role, path) for path in paths):
            absent.append(name)
    has_tokens = any(module.tokens for module in adapter.modules.values())
    if settings.get("trainable_token_indices") and not has_tokens:
        absent.append("trainable_token_indices")
    if absent:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has no tensors for {first_few(absent)}, which its "
            f"{SETTINGS} says were trained. Save it again whole, and use the base that it was "
            f"trained on{adapter.base_hint}. If only a part is meant, make that file list only "
            "that part, in target_modules, layers_to_transform or modules_to_save."
        )
    if untargeted:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has tensors for {first_few(untargeted)}, which its "
            f"{SETTINGS} doesn't target. Use the config that it was saved with, or add them to "
            "its target_modules."
        )


def _needs_factors(settings: dict[str, Any], role: Role, path: str) -> bool:
    """Whether the config puts LoRA on these experts or this table, which "all-linear" omits."""
    if role == "experts":
        return matches(settings.get("target_parameters") or [], path)
    # With ensure_weight_tying, one of the embedding and the head stands for both.
    if role != "table" or settings.get("ensure_weight_tying"):
        return False
    return isinstance(settings.get("target_modules"), list) and is_targeted(settings, path)


@dataclass(frozen=True)
class Update:
    """What an adapter holds for one tensor. For plain LoRA that is `scale * b @ a`."""

    parts: dict[str, np.ndarray]  # By the names of `Module`'s fields.
    scale: float | None  # None where it has no factors.


@dataclass(frozen=True)
class AdapterState:
    """All of a model's adapter but its unmerged factors, kept so that it can be written again."""

    settings: dict[str, Any] = field(default_factory=dict)
    merged: dict[str, Update] = field(default_factory=dict)  # By tensor name.
    history: tuple[dict[str, Any], ...] = ()  # What merging it adds to a model's history.
    base_precision: Precision | None = None  # A `merged` tensor no longer shows it.


def low_rank_factors(config: ModelConfig, adapters: Sequence[Adapter]) -> dict[str, Update]:
    """For each matrix to which the adapters only add products: a [rank, in] and b [out, rank].

    `apply_adapter` must have found that they fit.
    """
    factors = {}
    for name, spec in tensor_specs(config).items():
        found = [(each, module) for each in adapters if (module := each.module_for(config, name))]
        only_products = all(module.parts.keys() == {"a", "b"} for _, module in found)
        if found and only_products and spec.role == "matrix":
            factors[name] = _joined([_read_update(adapter, module) for adapter, module in found])
    return factors


def _joined(updates: list[Update]) -> Update:
    """A sum of low-rank products is one product, of the sum of their ranks."""
    if len(updates) == 1:
        return updates[0]
    a = np.concatenate([each.parts["a"].astype(np.float32) for each in updates], 0)
    b = np.concatenate([each.parts["b"] * np.float32(each.scale) for each in updates], 1)
    return Update({"a": a, "b": b}, 1.0)


def other_updates(
    config: ModelConfig, adapter: Adapter, unmerged: Container[str]
) -> dict[str, Update]:
    """What isn't in `unmerged`. It is read now, since a trainer may delete or rewrite it."""
    names = [name for name in tensor_specs(config) if name not in unmerged]
    modules = {name: adapter.module_for(config, name) for name in names}
    return {name: _read_update(adapter, module) for name, module in modules.items() if module}


def _read_update(adapter: Adapter, module: Module) -> Update:
    parts = {part: tensor.whole() for part, tensor in module.parts.items()}
    if not all(np.isfinite(values).all() for values in parts.values()):
        raise GemmaJaxError(
            f"The adapter {adapter.folder} holds NaN or infinity in {module.path}. The file is "
            "damaged, or training diverged or overflowed float16: use an earlier checkpoint."
        )
    return Update(parts, adapter.scale(module) if module.a else None)
