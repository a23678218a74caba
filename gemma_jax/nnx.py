"""The decoder as a Flax NNX module, over the same functions and the same arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.cache import Cache
from gemma_jax.model.forward import forward
from gemma_jax.model.params import Params, build_params, check_params, named_tensors
from gemma_jax.ops.weights import LowRank, Weight, base_of, stored_mode
from gemma_jax.train.lora import Lora, is_constant

__all__ = ["Gemma", "LoRAParam", "QuantizedParam"]

LoRAParam = nnx.LoRAParam


class QuantizedParam(nnx.Variable):
    """An int8 or int4 weight. It isn't an `nnx.Param`, so no gradient is asked of it."""


class Constant(nnx.Variable):
    """A float weight that is never trained."""


class Tensor(nnx.Module):
    """One weight, and its adapter if it has one."""

    def __init__(self, name: str, weight: Weight) -> None:
        floats = Constant if is_constant(name) else nnx.Param
        variable = QuantizedParam if stored_mode(weight) else floats
        self.weight = variable(base_of(weight))
        if isinstance(weight, LowRank):
            self.adapt(weight.a, weight.b, float(weight.scale))

    def adapt(self, a: jax.Array, b: jax.Array, scale: float) -> None:
        self.lora_a = LoRAParam(jnp.asarray(a, jnp.float32))
        self.lora_b = LoRAParam(jnp.asarray(b, jnp.float32))
        self.scale = scale

    def __call__(self) -> Any:
        base = nnx.to_pure_dict(nnx.state(self))["weight"]  # Flax 0.11 has no `get_value`.
        if not hasattr(self, "scale"):
            return base
        return LowRank(base, self.lora_a[...], self.lora_b[...], self.scale)


class Gemma(nnx.Module):
    """A model as a Flax NNX module. Nothing is copied, and `params` is never changed.

    Args:
        config: The model's config.
        params: The model's weights. Float ones become `nnx.Param`s.

    Example:
        >>> from gemma_jax.nnx import Gemma
        >>> module = Gemma(model.config, model.params)
        >>> logits, _ = module(jnp.array([model.encode("one two")]))
    """

    def __init__(self, config: ModelConfig, params: Params) -> None:
        check_params(config, params)
        self.config = config
        self.tensors = nnx.data({n: Tensor(n, w) for n, w in named_tensors(params).items()})

    @property
    def params(self) -> Params:
        """The weights as they are now, for `model.replace(params=...)`."""
        return build_params(self.config, lambda spec: self.tensors[spec.name]())

    def add_lora(
        self,
        rank: int = 8,
        *,
        alpha: float | None = None,
        modules: str | Sequence[str] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """Add `LoRAParam`s, which change nothing until they are trained.

        Args:
            rank: LoRA's rank.
            alpha: LoRA's alpha. The default is twice the rank.
            modules: PEFT's names, such as "v_proj". The default is all seven projections.
            rngs: For the first values.

        Example:
            >>> from flax import nnx
            >>> from gemma_jax.nnx import Gemma
            >>> module = Gemma(model.config, model.params)
            >>> module.add_lora(rank=4, modules="v_proj", rngs=nnx.Rngs(0))
        """
        lora = Lora.checked(rank, alpha, modules, self.tensors)
        shapes = lora.shapes(self.config)
        if taken := [name for name in shapes if hasattr(self.tensors[name], "scale")]:
            raise GemmaJaxError(f"{taken[0]} has an adapter already. Choose other modules.")

        replicated = self.params.final_norm.sharding

        def uniform(shape: tuple[int, int]) -> jax.Array:
            return jax.random.uniform(rngs.params(), shape, jnp.float32, -1, 1)

        for name, shape in shapes.items():
            # Committed to the devices, as a step's results are. Else the second step compiles too.
            factors = jax.device_put(lora.initial_factors(shape, uniform), replicated)
            self.tensors[name].adapt(factors["a"], factors["b"], lora.scale)

    def __call__(self, tokens: ArrayLike, **options: Any) -> tuple[jax.Array, Cache | None]:
        """Logits and the updated cache. It takes the options of `gemma_jax.forward`."""
        return forward(self.config, self.params, tokens, **options)
