"""The feed-forward half of a block."""

import jax
from jaxtyping import Array, Float

from gemma_jax import ops
from gemma_jax.config import ModelConfig
from gemma_jax.model.layers import activation
from gemma_jax.model.params import MlpParams
from gemma_jax.model.taps import Hook


@jax.named_scope("mlp")
def feed_forward(
    config: ModelConfig, mlp: MlpParams, x: Float[Array, "batch time width"], hook: Hook
) -> Float[Array, "batch time width"]:
    matmul = ops.current().matmul
    gate = activation(config, matmul(x, mlp.gate))
    return matmul(hook("mlp.hidden", gate * matmul(x, mlp.up)), mlp.down)
