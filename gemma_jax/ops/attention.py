"""Causal attention with a window, a soft cap and grouped queries."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from gemma_jax.ops import cpu, target
from gemma_jax.ops.dot import einsum
from gemma_jax.ops.weights import Int8

# The position of padding and of an empty slot. It lies in every query's future, so none sees it.
NOWHERE = 1 << 30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyValues:
    """What queries attend to, in any order: a chunk's own keys, or one layer of the cache."""

    keys: Array | Int8  # [batch, kv_heads, slots, head_dim]
    values: Array | Int8
    positions: Array  # int32 [batch, slots]


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def visible(query_positions: Array, key_positions: Array, window: int | None) -> Array:
    """Which keys each query sees: [batch, time, slots]."""
    distance = query_positions[:, :, None] - key_positions[:, None, :]
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def attention_weights(
    queries: Array, positions: Array, seen: KeyValues, window: int | None, cap: float | None
) -> Array:
    """[batch, kv_heads, group, time, slots], for scaled queries [batch, time, heads, head_dim]."""
    batch, time, _, head_dim = queries.shape
    keys, scales = _split(seen.keys)
    # The queries that share a key/value head are the rows of one matrix.
    rows = queries.swapaxes(1, 2).reshape(batch, keys.shape[1], -1, head_dim)
    if target.current().tuned and time == 1:  # One pass over the keys, which a dot would repack.
        scores = (rows[:, :, None] * keys[:, :, :, None].astype(jnp.float32)).sum(-1).mT
    else:
        scores = einsum("bhqd,bhsd->bhqs", rows, keys, _product_dtype(queries, seen))
    scores = (scores * scales).reshape(*rows.shape[:2], -1, time, keys.shape[2])
    mask = visible(positions, seen.positions, window)[:, None, None]
    # A finite fill: a row that is all padding then gets weights, not NaN.
    return jax.nn.softmax(jnp.where(mask, soft_cap(scores, cap), -1e30))


def attend(
    queries: Array, positions: Array, seen: KeyValues, window: int | None, cap: float | None
) -> Array:
    """The values that each query gathers, in float32 and in the shape of `queries`."""
    weights = attention_weights(queries, positions, seen, window, cap)
    values, scales = _split(seen.values)
    rows = weights.reshape(*values.shape[:2], -1, values.shape[2]) * scales
    gathered = einsum("bhqs,bhsd->bhqd", rows, values, _product_dtype(queries, seen))
    # The barrier keeps the transpose out of the product, where a CPU would apply it to the cache.
    gathered = jax.lax.optimization_barrier(gathered)
    return gathered.reshape(len(queries), -1, *queries.shape[1::2]).swapaxes(1, 2)


def _split(stored: Array | Int8) -> tuple[Array, Array | float]:
    """An int8 cache's scales multiply the scores, not the cache."""
    if isinstance(stored, Int8):
        return stored.codes, stored.scales.mT
    return stored, 1.0


def _product_dtype(queries: Array, seen: KeyValues) -> jnp.dtype:
    if target.current().platform != "cpu":
        return jnp.dtype(seen.keys.dtype)
    return jnp.dtype(jnp.float32 if cpu.emulates_bfloat16() else queries.dtype)
