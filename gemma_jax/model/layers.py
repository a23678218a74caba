"""Norms, table lookups, rotary embedding and the MLP."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gemma_jax import ops
from gemma_jax.config import LayerSpec, ModelConfig, Rope
from gemma_jax.model.hooks import Hook
from gemma_jax.model.params import MlpParams
from gemma_jax.ops.weights import Weight

_ACTIVATIONS = {"gelu_tanh": jax.nn.gelu, "silu": jax.nn.silu}


class Rotation(NamedTuple):
    cos: Float[Array, "batch time 1 head_dim/2"]
    sin: Float[Array, "batch time 1 head_dim/2"]


def rms_norm(
    config: ModelConfig, x: Float[Array, "*batch size"], weight: Float[Array, "size"] | None
) -> Float[Array, "*batch size"]:
    """A norm that the model doesn't have (`weight` is None) changes nothing."""
    if weight is None:
        return x
    return normalized(config, x) * (config.norm_offset + weight.astype(jnp.float32))


def normalized(config: ModelConfig, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.norm_epsilon)


def activation(config: ModelConfig, x: Array) -> Array:
    return _ACTIVATIONS[config.activation](x)


def scaled_rows(table: Weight, ids: Int[Array, "*batch"], width: int) -> Float[Array, "*batch row"]:
    # Gemma rounds sqrt(width) to the model's dtype; the weights were trained that way.
    return ops.current().take_rows(table, ids) * float(np.asarray(math.sqrt(width), table.dtype))


def rope_frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    # Rounded to float32 at each step, as in training: late positions multiply the last bit.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (rope.base ** exponents.astype(np.float64)).astype(np.float32)
    frequencies[int(rope.share * head_dim) // 2 :] = 0
    if rope.ramp is None:
        return frequencies / np.float32(rope.factor)
    low, high, context = rope.ramp
    kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / rope.factor)


def rotation(spec: LayerSpec, positions: Int[Array, "batch time"]) -> Rotation:
    frequencies = rope_frequencies(spec.rope, spec.head_dim)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    return ops.current().computed_once(Rotation(jnp.cos(angles), jnp.sin(angles)))


def rotate(
    x: Float[Array, "batch time heads head_dim"], by: Rotation
) -> Float[Array, "batch time heads head_dim"]:
    """Turn element j together with element j + head_dim / 2."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * by.cos - second * by.sin, second * by.cos + first * by.sin], -1)


@jax.named_scope("mlp")
def feed_forward(
    config: ModelConfig, mlp: MlpParams, x: Float[Array, "batch time width"], hook: Hook
) -> Float[Array, "batch time width"]:
    matmul = ops.current().matmul
    gate = activation(config, matmul(x, mlp.gate))
    return matmul(hook("mlp.hidden", gate * matmul(x, mlp.up)), mlp.down)
