"""Matmuls and attention in plain JAX: the reference that each backend's own must match."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gemma_jax.ops.attention import MASK_VALUE, KeyValues, Queries, soft_cap, visible
from gemma_jax.ops.weights import Int4, Int8, Quantized


def einsum(pattern: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """Multiply in `dtype` and add in float32. float32 means full precision on accelerators too."""
    precision = "highest" if dtype == jnp.float32 else None
    left, right = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(pattern, left, right, precision=precision, preferred_element_type=jnp.float32)


def dot(x: Float[Array, "*batch inputs"], weight: Array | Quantized) -> Float[Array, "*batch out"]:
    """One dot, into which an accelerator's compiler fuses any conversion.

    The columns of `x` are in the weight's stored order.
    """
    if isinstance(weight, Int8):
        return einsum("...i,oi->...o", x, weight.codes, weight.dtype) * weight.scales[:, 0]
    if isinstance(weight, Int4):
        weight = weight.grouped(weight.dtype).reshape(weight.shape)
    return einsum("...i,oi->...o", x, weight, weight.dtype)


def summed_dot(
    x: Float[Array, "rows inputs"], weight: Array | Int8
) -> Float[Array, "outputs rows"]:
    """A multiply and a sum, which fuse with the conversion where a dot would write it out."""
    values, scales = (weight.codes, weight.scales) if isinstance(weight, Int8) else (weight, 1)
    return (values[:, None].astype(jnp.float32) * jax.lax.optimization_barrier(x)).sum(-1) * scales


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Round `x` as a dot in `dtype` would, so that every implementation gives the same result."""
    info = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x, info.nexp, info.nmant)


def attend(
    queries: Queries, kv: KeyValues, dtype: DTypeLike
) -> Float[Array, "batch time heads head_dim"]:
    """The values that each query gathers, in float32, by products in `dtype`."""
    return gather(attention_weights(queries, kv, dtype), queries, kv, dtype)


def gather(
    weights: Float[Array, "batch kv_heads group*time slots"],
    queries: Queries,
    kv: KeyValues,
    dtype: DTypeLike,
) -> Float[Array, "batch time heads head_dim"]:
    values, scales = codes_and_scales(kv.values)
    gathered = einsum("bhqs,bhsd->bhqd", weights * scales, values, dtype)
    return ungrouped(gathered, queries)


def attend_rows(
    attend: Callable[[Queries, KeyValues], Array],
    queries: Queries,
    kv: KeyValues,
    rows: Int[Array, "batch"],
    at_once: int,
) -> Float[Array, "batch time heads head_dim"]:
    """`attend` on some rows of `kv`, which must be copied. It takes at most `at_once` of them."""

    def of_group(group: tuple[Queries, Array]) -> Array:
        queries, rows = group
        return attend(queries, kv.take(rows))

    if len(rows) <= at_once:
        return of_group((queries, rows))
    size = max(size for size in range(1, at_once + 1) if len(rows) % size == 0)
    groups = jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), (queries, rows))
    return jax.lax.map(of_group, groups).reshape(queries.vectors.shape)


def attention_weights(
    queries: Queries, kv: KeyValues, dtype: DTypeLike
) -> Float[Array, "batch kv_heads group*time slots"]:
    keys, scales = codes_and_scales(kv.keys)
    scores = einsum("bhqd,bhsd->bhqs", grouped(queries, kv), keys, dtype) * scales
    return jax.nn.softmax(masked(scores, queries, kv.positions))


def grouped(queries: Queries, kv: KeyValues) -> Float[Array, "batch kv_heads group*time dim"]:
    """The queries that share a key/value head, as the rows of one matrix."""
    batch, _, _, head_dim = queries.vectors.shape
    kv_heads = kv.keys.shape[1]
    return queries.vectors.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)


def ungrouped(gathered: Array, queries: Queries) -> Float[Array, "batch time heads head_dim"]:
    batch, time, heads, head_dim = queries.vectors.shape
    # The barrier keeps the transpose out of the product before it, which would apply it to the
    # cache: a copy of one layer's values.
    gathered = jax.lax.optimization_barrier(gathered)
    return gathered.reshape(batch, heads, time, head_dim).swapaxes(1, 2)


def masked(
    scores: Float[Array, "batch kv_heads group*time slots"],
    queries: Queries,
    key_positions: Int[Array, "batch slots"],
) -> Float[Array, "batch kv_heads group*time slots"]:
    batch, kv_heads, _, slots = scores.shape
    by_query = scores.reshape(batch, kv_heads, -1, queries.time, slots)
    seen = visible(queries.positions, key_positions, queries.window, queries.bidirectional)
    capped = soft_cap(by_query, queries.cap)
    return jnp.where(seen[:, None, None], capped, MASK_VALUE).reshape(scores.shape)


def codes_and_scales(stored: Array | Int8) -> tuple[Array, Array | float]:
    """An int8 cache's scales multiply the scores, not the cache."""
    if isinstance(stored, Int8):
        return stored.codes, stored.scales.mT
    return stored, 1.0


def write(
    kv: KeyValues, chunk: KeyValues, rows: Int[Array, "batch"], slots: Int[Array, "batch time"]
) -> KeyValues:
    """`kv` with `chunk` in those rows and slots. A slot that is out of range writes nothing."""

    def put(old: Array, new: Array) -> Array:
        if old.ndim == 2:
            return old.at[rows[:, None], slots].set(new, mode="drop")
        # Heads are indexed too: with a slice across them, a TPU's temporaries are the whole cache.
        heads = jnp.arange(old.shape[1])[:, None]
        return old.at[rows[:, None, None], heads, slots[:, None]].set(new, mode="drop")

    return jax.tree.map(put, kv, chunk)
