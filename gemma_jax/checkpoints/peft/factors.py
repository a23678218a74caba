"""An adapter in memory: low-rank factors for each matrix that allows it, and the rest."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.peft.read import Adapter, Module
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.params import tensor_specs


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
            factors[name] = _joined([_read(adapter, module) for adapter, module in found])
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
    """They are read now, since a trainer may delete or rewrite its checkpoints."""
    names = [name for name in tensor_specs(config) if name not in unmerged]
    modules = {name: adapter.module_for(config, name) for name in names}
    return {name: _read(adapter, module) for name, module in modules.items() if module}


def _read(adapter: Adapter, module: Module) -> Update:
    parts = {part: tensor.whole() for part, tensor in module.parts.items()}
    if not all(np.isfinite(values).all() for values in parts.values()):
        raise GemmaJaxError(
            f"The adapter {adapter.folder} holds NaN or infinity in {module.path}. The file is "
            "damaged, or training diverged or overflowed float16: use an earlier checkpoint."
        )
    return Update(parts, adapter.scale(module) if module.a else None)
