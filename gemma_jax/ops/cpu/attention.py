"""Attention on a CPU: over the KV cache in blocks of slots, and with no cache in tiles of scores.

A start that all the rows share is read from the first alone, as one product for all their queries.

The scores stay in the processor's cache and are never kept for the gradient. A layer of Gemma 3
270M at 1,024 tokens takes 65 ms with its gradient, in place of 180.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gemma_jax.ops import portable
from gemma_jax.ops.attention import (
    HIDDEN,
    NOWHERE,
    CacheRows,
    KeyValues,
    Queries,
    slot_axis,
    soft_cap,
    visible,
)
from gemma_jax.ops.portable import einsum

_BLOCK_VALUES = 1 << 17  # Of all the rows' keys in a block, which then stays in the CPU's cache.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 32, 256
_SHARED_BLOCK, _MIN_SHARED = 512, 64

TILE = 128

State = TypeVar("State")

_float32_product = functools.partial(einsum, dtype=jnp.float32)


class _Sums(NamedTuple):
    """A running softmax."""

    peak: Float[Array, "batch kv_heads group*time 1"]
    total: Float[Array, "batch kv_heads group*time 1"]
    gathered: Float[Array, "batch kv_heads group*time head_dim"]


def attend_cache(
    queries: Queries, kv: KeyValues, rows: CacheRows, dtype: DTypeLike, tuned: bool
) -> Float[Array, "batch time heads head_dim"]:
    vectors = portable.grouped(queries, kv)
    tokens = jnp.where(queries.positions == NOWHERE, 0, queries.positions + 1).max()
    filled = jnp.minimum(tokens, kv.slots)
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
            return add(sums, _block(kv, index, start + number * size, stop, size))

        return lax.fori_loop(0, (stop - start + size - 1) // size, visit, sums)

    zeros = jnp.zeros_like(vectors[..., :1])
    sums = _Sums(zeros + HIDDEN, zeros, jnp.zeros_like(vectors))
    shared: Array | int = 0
    if len(vectors) > 1:
        # Once a ring wraps, its first slots no longer hold the first tokens.
        usable = (tokens <= kv.slots) & (rows.shared >= _MIN_SHARED)
        shared = jnp.where(usable, rows.shared, 0)
        sums = over(sums, rows.index[:1], 0, shared, min(_SHARED_BLOCK, kv.slots))
    sums = over(sums, rows.index, shared, filled, _block_size(kv, len(vectors)))
    return portable.ungrouped(sums.gathered / jnp.maximum(sums.total, 1), queries)


def _block_size(kv: KeyValues, rows: int) -> int:
    _, kv_heads, slots, head_dim = kv.keys.shape
    fitting = _BLOCK_VALUES // (rows * kv_heads * head_dim)
    whole = fitting - fitting % _SHORTEST_BLOCK
    return min(max(_SHORTEST_BLOCK, whole), _LONGEST_BLOCK, slots)


def _block(
    kv: KeyValues, rows: Int[Array, "batch"], start: Array, stop: Array, size: int
) -> KeyValues:
    """`size` slots of each row, of which only those from `start` to `stop` can be seen."""
    first = jnp.minimum(start, kv.slots - size)

    def cut(leaf: Array) -> Array:
        def of_row(row: Array) -> Array:
            corner, shape = [row] + [0] * (leaf.ndim - 1), [1, *leaf.shape[1:]]
            corner[slot_axis(leaf)], shape[slot_axis(leaf)] = first, size
            return lax.dynamic_slice(leaf, corner, shape)[0]

        return of_row(rows[0])[None] if len(rows) == 1 else jax.vmap(of_row)(rows)

    block = jax.tree.map(cut, kv)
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


def suits(time: int) -> bool:
    return time > TILE and time % TILE == 0


def attend_tiled(original: Queries, kv: KeyValues) -> Array:
    queries = original.vectors
    batch, time, _, head_dim = queries.shape
    heads = kv.keys.shape[1]
    # Tiles lead. A group's queries are rows of one matrix, so no product needs a transpose.
    rows = queries.reshape(batch, -1, TILE, heads, queries.shape[2] // heads, head_dim)
    rows = rows.transpose(1, 0, 3, 4, 2, 5)
    keys, values = jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(batch, heads, -1, TILE, head_dim), 2, 0),
        (kv.keys, kv.values),
    )
    mask = visible(original.positions, kv.positions, original.window, original.both_ways)
    mask = mask.reshape(batch, time // TILE, TILE, -1, TILE).transpose(1, 3, 0, 2, 4)
    gathered = _attend(
        original.cap, rows.reshape(*rows.shape[:3], -1, head_dim), keys, values, mask
    )
    return gathered.reshape(rows.shape).transpose(1, 0, 4, 2, 3, 5).reshape(queries.shape)


def _scores(cap: float | None, mask: Array, queries: Array, keys: Array) -> Array:
    scores = soft_cap(_float32_product("bhqd,bhsd->bhqs", queries, keys), cap)
    return jnp.where(jnp.tile(mask, (1, queries.shape[2] // TILE, 1))[:, None], scores, HIDDEN)


def _over_tiles(mask: Array, visit: Callable[[Array, Array, State], State], state: State) -> State:
    needed = mask.any((2, 3, 4))
    rows, columns = jnp.nonzero(needed, size=needed.size)
    return lax.fori_loop(0, needed.sum(), lambda n, old: visit(rows[n], columns[n], old), state)


def _forward(
    cap: float | None, queries: Array, keys: Array, values: Array, mask: Array
) -> tuple[Array, tuple[Array, ...]]:
    def visit(i: Array, j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each query's mean of the values so far, and the log of its softmax's denominator."""
        gathered, totals = state
        scores = _scores(cap, mask[i, j], queries[i], keys[j])
        top = jnp.maximum(totals[i], scores.max(-1, keepdims=True))
        earlier, weights = jnp.exp(totals[i] - top), jnp.exp(scores - top)
        total = earlier + weights.sum(-1, keepdims=True)
        mean = (
            earlier * gathered[i] + _float32_product("bhqs,bhsd->bhqd", weights, values[j])
        ) / total
        return gathered.at[i].set(mean), totals.at[i].set(top + jnp.log(total))

    empty = jnp.zeros_like(queries), jnp.full_like(queries[..., :1], -jnp.inf)
    gathered, totals = _over_tiles(mask, visit, empty)
    return gathered, (queries, keys, values, mask, gathered, totals)


def _backward(cap: float | None, saved: tuple[Array, ...], out: Array) -> tuple[Array | None, ...]:
    queries, keys, values, mask, gathered, totals = saved
    baseline = (out * gathered).sum(-1, keepdims=True)

    def visit(i: Array, j: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        scores, back = jax.vjp(functools.partial(_scores, cap, mask[i, j]), queries[i], keys[j])
        weights = jnp.exp(scores - totals[i])
        by_weights = _float32_product("bhqd,bhsd->bhqs", out[i], values[j])
        found = (
            *back(weights * (by_weights - baseline[i])),
            _float32_product("bhqs,bhqd->bhsd", weights, out[i]),
        )
        return tuple(
            total.at[at].set(total[at] + part)
            for total, at, part in zip(sums, (i, j, j), found, strict=True)
        )

    return *_over_tiles(mask, visit, tuple(map(jnp.zeros_like, (queries, keys, values)))), None


_attend = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0,))
_attend.defvjp(_forward, _backward)
