"""Norms, rotary embedding and the gated MLP. Activations are float32 whatever the weights are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_jax.config import ModelConfig, Rope
from gemma_jax.model.params import MlpParams
from gemma_jax.ops.matmul import matmul

_ACTIVATIONS = {"gelu_tanh": jax.nn.gelu, "silu": jax.nn.silu}


def rms_norm(config: ModelConfig, x: Array, weight: Array | None) -> Array:
    """A norm that the model doesn't have (`weight` is None) changes nothing."""
    if weight is None:
        return x
    x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.norm_epsilon)
    return x * (config.norm_offset + weight.astype(jnp.float32))


def rope_frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    # Rounded to float32 at each step, as in training: late positions multiply the last bit.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (rope.base ** exponents.astype(np.float64)).astype(np.float32)
    if rope.ramp is None:
        return frequencies / np.float32(rope.factor)
    low, high, context = rope.ramp
    kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / rope.factor)


def rotation(rope: Rope, head_dim: int, positions: Array) -> tuple[Array, Array]:
    """Cosines and sines, [batch, time, 1, head_dim / 2]."""
    angles = positions[..., None, None].astype(jnp.float32) * rope_frequencies(rope, head_dim)
    # Without the barrier XLA recomputes them for every head of every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Turn element j together with element j + head_dim / 2."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@jax.named_scope("mlp")
def feed_forward(config: ModelConfig, mlp: MlpParams, x: Array) -> Array:
    gate = _ACTIVATIONS[config.activation](matmul(x, mlp.gate))
    return matmul(gate * matmul(x, mlp.up), mlp.down)
