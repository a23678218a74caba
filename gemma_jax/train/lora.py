"""Which weights are trained, and how they join the frozen ones."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax.api.adapters import unmerged
from gemma_jax.checkpoints.peft.config import LAYER_INPUT_MODULES, LORA_MODULES
from gemma_jax.checkpoints.peft.write import alpha_of
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, Option, real_number, whole_number
from gemma_jax.model.params import Params, build_params, named_tensors, tensor_specs
from gemma_jax.ops.weights import Dropout, LowRank

# By tensor name: LoRA's {"a": [rank, in], "b": [out, rank]}, or in a full fine-tune the tensor.
Trainable = dict[str, Any]

_MODULES = LORA_MODULES | LAYER_INPUT_MODULES


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    modules: tuple[str, ...]

    @classmethod
    def checked(
        cls, rank: object, alpha: object, modules: object, names: Iterable[str] = _MODULES
    ) -> Self:
        """`names` are those of the model's tensors, once it is known."""
        known = _modules_of(names)
        rank = whole_number(Option("rank"), rank, 1)
        alpha = 2.0 * rank if alpha is None else real_number(Option("alpha"), alpha, 1e-9)
        if modules is None:
            modules = [module for module in known if module in LORA_MODULES.values()]
        elif modules == "all-linear":
            modules = known
        elif isinstance(modules, str):
            modules = modules.replace(",", " ").split()
        chosen = list(modules) if isinstance(modules, Iterable) else []
        if not chosen or any(module not in known for module in chosen):
            raise GemmaJaxError(
                Option("modules"), f" must be some of {', '.join(known)}, not {modules!r}."
            )
        return cls(rank, alpha, tuple(module for module in known if module in chosen))

    @classmethod
    def of(cls, adapter: Mapping[str, LowRank]) -> Self:
        """The settings of an existing adapter. If its matrices differ, they are the first one's."""
        first = next(iter(adapter.values()))
        rank = len(first.a)
        return cls(rank, alpha_of(float(first.scale), rank), _modules_of(adapter))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def shapes(self, config: ModelConfig) -> dict[str, tuple[int, ...]]:
        """The matrices that get an adapter."""
        specs = tensor_specs(config).items()
        return {name: spec.shape for name, spec in specs if module_of(name) in self.modules}

    def start(self, config: ModelConfig, params: Params, seed: int) -> Trainable:
        """The adapter that `params` already has, or else a new one that changes nothing yet."""
        if factors := factors_of(params):
            return factors
        shapes = self.shapes(config)
        uniform = functools.partial(np.random.default_rng(seed).uniform, -1, 1)
        return {name: self.initial_factors(shape, uniform) for name, shape in shapes.items()}

    def initial_factors(
        self, shape: tuple[int, ...], uniform: Callable[[tuple[int, int]], Any]
    ) -> dict[str, Any]:
        """One matrix's factors, as PEFT starts them. `uniform(shape)` draws from -1 to 1."""
        rows, columns = shape
        a = uniform((self.rank, columns)) / math.sqrt(columns)
        return {"a": a.astype(np.float32), "b": np.zeros((rows, self.rank), np.float32)}


def module_of(name: str) -> str | None:
    """ "q_proj" for "layers.3.attention.query"."""
    return _MODULES.get(re.sub(r"^layers\.\d+\.", "", name))


def _modules_of(names: Iterable[str]) -> tuple[str, ...]:
    present = set(map(module_of, names))
    return tuple(module for module in _MODULES.values() if module in present)


def is_constant(name: str) -> bool:
    """Gemma 4's scale of a block's output is a buffer in transformers, which nothing trains."""
    return name.endswith(".output_scale")


def all_trained(params: Params) -> Trainable:
    """The weights that a full fine-tune changes."""
    return {name: weight for name, weight in named_tensors(params).items() if not is_constant(name)}


def factors_of(params: Params) -> Trainable:
    """Those of the unmerged adapter in `params`. It is empty if there is none."""
    return {name: {"a": weight.a, "b": weight.b} for name, weight in unmerged(params).items()}


def in_model_dtype(trainable: Trainable, params: Params) -> Trainable:
    """Mixed precision: float32 master weights, in the dtype that the model multiplies in."""
    weights = named_tensors(params)

    def cast(name: str) -> Any:
        return jax.tree.map(lambda leaf: jnp.array(leaf, weights[name].dtype), trainable[name])

    return {name: cast(name) for name in trainable}


def attach(config: ModelConfig, params: Params, trainable: Trainable, lora: Lora | None) -> Params:
    """`params` with the trained weights in their places. Nothing is copied."""
    weights = named_tensors(params)
    for name, trained in trainable.items():
        weight = weights[name]
        if lora is None:
            weights[name] = trained
        elif isinstance(weight, LowRank):
            weights[name] = dataclasses.replace(weight, **trained)
        else:
            weights[name] = LowRank(weight, trained["a"], trained["b"], lora.scale)
    return build_params(config, lambda spec: weights[spec.name])


def with_dropout(config: ModelConfig, params: Params, key: jax.Array, rate: float) -> Params:
    """Each adapter draws its own mask, even where two have the same input."""
    weights, adapter = named_tensors(params), unmerged(params)
    for (name, weight), own in zip(
        adapter.items(), jax.random.split(key, len(adapter)), strict=True
    ):
        weights[name] = dataclasses.replace(weight, dropout=Dropout(own, rate))
    return build_params(config, lambda spec: weights[spec.name])
