"""Attention on a pool of rows, a block of slots at a time, up to the last that holds a token.

A start that all the rows share is read from the first alone, as one product for all their queries.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gemma_jax.ops import portable
from gemma_jax.ops.attention import HIDDEN, NOWHERE, CacheRows, KeyValues, Queries, slot_axis

_BLOCK_VALUES = 1 << 17  # Of all the rows' keys in a block, which then stays in the CPU's cache.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 32, 256
_SHARED_BLOCK, _MIN_SHARED = 512, 64


class _Sums(NamedTuple):
    """A running softmax."""

    peak: Float[Array, "batch kv_heads group*time 1"]
    total: Float[Array, "batch kv_heads group*time 1"]
    gathered: Float[Array, "batch kv_heads group*time head_dim"]


def attend(
    queries: Queries, held: KeyValues, rows: CacheRows, dtype: DTypeLike, tuned: bool
) -> Float[Array, "batch time heads head_dim"]:
    vectors = portable.grouped(queries, held)
    tokens = jnp.where(queries.positions == NOWHERE, 0, queries.positions + 1).max()
    filled = jnp.minimum(tokens, held.slots)
    one_pass = tuned and queries.time == 1

    def add(sums: _Sums, block: KeyValues) -> _Sums:
        keys, key_scales = portable.codes_and_scales(block.keys)
        values, value_scales = portable.codes_and_scales(block.values)
        if one_pass and len(keys) == len(vectors):
            scores = _loop_scores(vectors, keys)
        else:
            scores = _product("qd,sd->qs", vectors, keys, dtype)
        scores = portable.masked(scores * key_scales, queries, block.positions)
        peak = jnp.maximum(sums.peak, scores.max(-1, keepdims=True))
        weights = lax.optimization_barrier(jnp.exp(scores - peak))
        decay = jnp.exp(sums.peak - peak)
        total = decay * sums.total + weights.sum(-1, keepdims=True)
        gathered = _product("qs,sd->qd", weights * value_scales, values, dtype)
        return _Sums(peak, total, decay * sums.gathered + gathered)

    def over(sums: _Sums, index: Array, start: Array | int, stop: Array, size: int) -> _Sums:
        def visit(number: Array, sums: _Sums) -> _Sums:
            return add(sums, _block(held, index, start + number * size, stop, size))

        return lax.fori_loop(0, (stop - start + size - 1) // size, visit, sums)

    zeros = jnp.zeros_like(vectors[..., :1])
    sums = _Sums(zeros + HIDDEN, zeros, jnp.zeros_like(vectors))
    shared: Array | int = 0
    if len(vectors) > 1:
        # Once a ring wraps, its first slots no longer hold the first tokens.
        usable = (tokens <= held.slots) & (rows.shared >= _MIN_SHARED)
        shared = jnp.where(usable, rows.shared, 0)
        sums = over(sums, rows.index[:1], 0, shared, min(_SHARED_BLOCK, held.slots))
    sums = over(sums, rows.index, shared, filled, _block_size(held, len(vectors)))
    return portable.ungrouped(sums.gathered / jnp.maximum(sums.total, 1), queries)


def _block_size(held: KeyValues, rows: int) -> int:
    _, kv_heads, slots, head_dim = held.keys.shape
    fitting = _BLOCK_VALUES // (rows * kv_heads * head_dim)
    whole = fitting - fitting % _SHORTEST_BLOCK
    return min(max(_SHORTEST_BLOCK, whole), _LONGEST_BLOCK, slots)


def _block(
    held: KeyValues, rows: Int[Array, "batch"], start: Array, stop: Array, size: int
) -> KeyValues:
    """`size` slots of each row, of which only those from `start` to `stop` can be seen."""
    first = jnp.minimum(start, held.slots - size)

    def cut(leaf: Array) -> Array:
        def of_row(row: Array) -> Array:
            corner, shape = [row] + [0] * (leaf.ndim - 1), [1, *leaf.shape[1:]]
            corner[slot_axis(leaf)], shape[slot_axis(leaf)] = first, size
            return lax.dynamic_slice(leaf, corner, shape)[0]

        return of_row(rows[0])[None] if len(rows) == 1 else jax.vmap(of_row)(rows)

    block = jax.tree.map(cut, held)
    slot = first + jnp.arange(size)
    wanted = (start <= slot) & (slot < stop)
    return dataclasses.replace(block, positions=jnp.where(wanted, block.positions, NOWHERE))


def _loop_scores(vectors: Array, keys: Array) -> Array:
    """One pass over the keys, which a dot would repack: 17 ms in place of 141 for 16 rows."""
    products = vectors[:, :, :, None] * keys[:, :, None].astype(jnp.float32)
    return lax.optimization_barrier(products.sum(-1))


def _product(pattern: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """`pattern` for each row and head. A `right` of one row serves every row of `left`."""
    ours, theirs, result = pattern.replace("->", ",").split(",")
    if len(right) == len(left):
        return portable.einsum(f"bh{ours},bh{theirs}->bh{result}", left, right, dtype)
    batch, heads, count, size = left.shape
    stacked = lax.optimization_barrier(left.swapaxes(0, 1).reshape(heads, batch * count, size))
    found = portable.einsum(f"h{ours},h{theirs}->h{result}", stacked, right[0], dtype)
    return lax.optimization_barrier(found).reshape(heads, batch, count, -1).swapaxes(0, 1)
