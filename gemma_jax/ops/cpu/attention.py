"""Attention on a CPU: over the KV cache in blocks of slots, and with no cache in tiles of scores.

Both use an online softmax, so the scores stay in the processor's cache. Tiles are recomputed for
the gradient: a layer of Gemma 3 270M at 1,024 tokens then takes 65 ms in place of 180.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gemma_jax.ops import portable
from gemma_jax.ops.attention import (
    MASK_VALUE,
    NO_POSITION,
    CacheRows,
    KeyValues,
    Queries,
    slot_axis,
    soft_cap,
    visible,
)
from gemma_jax.ops.blockwise import Sums
from gemma_jax.ops.cpu.matmul import narrowed
from gemma_jax.ops.weights import PRODUCT, Int8

_BLOCK_VALUES = 1 << 17  # Of all the rows' keys in a block, which then stays in the CPU's cache.
_MIN_BLOCK, _MAX_BLOCK = 32, 256
_DECODE_BLOCK = 32
_SINGLE_ROW_BLOCK = 128  # For 60 filled slots it takes half the time of 256, and no more for 1,000.
_PREFIX_BLOCK, _MIN_PREFIX = 512, 64

TILE = 128

State = TypeVar("State")
Scores: TypeAlias = Float[Array, "batch kv_heads group*time block"]

_float32_product = functools.partial(portable.einsum, dtype=jnp.float32)


class _Block(NamedTuple):
    """Some slots of the KV cache, as the softmax needs them."""

    scores: Scores
    positions: Int[Array, "batch block"]
    weigh_values: Callable[[Scores], Array]


def attend_cache(
    queries: Queries, kv: KeyValues, rows: CacheRows, dtype: DTypeLike, tuned: bool
) -> Float[Array, "batch time heads head_dim"]:
    """Reads only the filled slots, and reads a prefix that all the rows share once."""
    vectors = portable.grouped(queries, kv)
    lengths = jnp.where(queries.positions == NO_POSITION, 0, queries.positions + 1).max(1)
    filled = jnp.minimum(lengths.max(), kv.slots)
    decoding = tuned and queries.time == 1

    def add_slots(
        sums: Sums, read: Callable[[Array, int], _Block], start: Array, stop: Array, size: int
    ) -> Sums:
        size = min(size, kv.slots)

        def add(number: Array, sums: Sums) -> Sums:
            # The last block is moved back to fit, and then starts with slots that were added.
            first_new = start + number * size
            first = jnp.minimum(first_new, kv.slots - size)
            slot = first + jnp.arange(size)
            block = read(first, size)
            positions = jnp.where((first_new <= slot) & (slot < stop), block.positions, NO_POSITION)
            scores = portable.masked(block.scores, queries, positions)
            return _add_block(sums, scores, block.weigh_values)

        return lax.fori_loop(0, (stop - start + size - 1) // size, add, sums)

    sums = Sums.empty(vectors.shape)
    copy = functools.partial(_copied_block, vectors, kv, dtype, decoding)
    prefix = jnp.int32(0)
    if len(vectors) > 1:
        # Once a sliding-window cache wraps, its first slots no longer hold the first tokens.
        usable = (lengths.max() <= kv.slots) & (rows.shared >= _MIN_PREFIX)
        prefix = jnp.where(usable, rows.shared, 0)
        first_row = functools.partial(copy, rows.index[:1])
        sums = add_slots(sums, first_row, jnp.int32(0), prefix, _PREFIX_BLOCK)
    if decoding and len(vectors) > 1:
        read = functools.partial(_block_in_place, vectors, kv, rows.index, lengths)
        size = _DECODE_BLOCK
    else:
        read = functools.partial(copy, rows.index)
        size = _SINGLE_ROW_BLOCK if decoding else _block_size(kv, len(vectors))
    sums = add_slots(sums, read, prefix, filled, size)
    return portable.ungrouped(sums.gathered / jnp.maximum(sums.total, 1), queries)


def _add_block(sums: Sums, scores: Scores, weigh_values: Callable[[Scores], Array]) -> Sums:
    peak = jnp.maximum(sums.peak, scores.max(-1, keepdims=True))
    weights = lax.optimization_barrier(jnp.exp(scores - peak))
    decay = jnp.exp(sums.peak - peak)
    total = decay * sums.total + weights.sum(-1, keepdims=True)
    return Sums(peak, total, decay * sums.gathered + weigh_values(weights))


def _block_size(kv: KeyValues, rows: int) -> int:
    _, kv_heads, _, head_dim = kv.keys.shape
    fitting = _BLOCK_VALUES // (rows * kv_heads * head_dim)
    return min(max(_MIN_BLOCK, fitting - fitting % _MIN_BLOCK), _MAX_BLOCK)


def _copied_block(
    vectors: Array,
    kv: KeyValues,
    dtype: DTypeLike,
    decoding: bool,
    rows: Int[Array, "batch"],
    first: Array,
    size: int,
) -> _Block:
    """`size` slots of each row from `first` on, copied out of the cache for a matrix product."""

    def cut(leaf: Array) -> Array:
        def of_row(row: Array) -> Array:
            corner, shape = [row] + [0] * (leaf.ndim - 1), [1, *leaf.shape[1:]]
            corner[slot_axis(leaf)], shape[slot_axis(leaf)] = first, size
            return lax.dynamic_slice(leaf, corner, shape)[0]

        return of_row(rows[0])[None] if len(rows) == 1 else jax.vmap(of_row)(rows)

    def weigh_values(weights: Scores) -> Array:
        return _product("qs,sd->qd", weights * value_scales, values, dtype)

    block = jax.tree.map(cut, kv)
    keys, key_scales = portable.codes_and_scales(block.keys)
    values, value_scales = portable.codes_and_scales(block.values)
    if decoding and len(vectors) == 1:
        scores = _summed_scores(vectors, keys[:, :, None])
    else:
        scores = _product("qd,sd->qs", vectors, keys, dtype)
    return _Block(scores * key_scales, block.positions, weigh_values)


def _block_in_place(
    vectors: Array,
    kv: KeyValues,
    rows: Int[Array, "batch"],
    lengths: Int[Array, "batch"],
    first: Array,
    size: int,
) -> _Block:
    """The same slots for one query a row, with no copy.

    XLA fuses a gather into the arithmetic if each gathered value is used once. So every query head
    gathers for itself, and the sum over values is unrolled.
    """
    _, kv_heads, slots, _ = kv.keys.shape
    # A row that ends before this block has it masked, so it may as well read cached memory.
    heads = jnp.where(first < lengths, rows, rows[0])[:, None] * kv_heads + jnp.arange(kv_heads)
    starts = jnp.broadcast_to(heads[..., None] * slots + first, vectors.shape[:3])
    starts = lax.optimization_barrier(starts)

    def read(stored: Array | Int8, index: Array) -> Array:
        def gather(leaf: Array) -> Array:
            by_slot = leaf.reshape(-1, leaf.shape[-1])
            return by_slot.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        found = jax.tree.map(gather, stored)
        return found.dense() if isinstance(found, Int8) else found

    def weigh_values(weights: Scores) -> Array:
        terms = (weights[..., i, None] * read(kv.values, starts + i) for i in range(size))
        return functools.reduce(jnp.add, terms)

    keys = read(kv.keys, starts[..., None] + jnp.arange(size))
    positions = kv.positions[rows[:, None], first + jnp.arange(size)]
    return _Block(_summed_scores(vectors, keys), positions, weigh_values)


def _summed_scores(vectors: Array, keys: Array) -> Scores:
    """One pass over the keys, which a dot would first repack."""
    products = vectors[:, :, :, None] * keys.astype(jnp.float32)
    return lax.optimization_barrier(products.sum(-1))


def _product(pattern: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """`pattern` for each row and head. A `right` of one row serves every row of `left`."""
    lhs, rhs, result = pattern.replace("->", ",").split(",")
    left, right = narrowed(left, dtype), narrowed(right, dtype)
    if len(right) == len(left):
        return portable.einsum(f"bh{lhs},bh{rhs}->bh{result}", left, right, dtype)
    batch, heads, count, size = left.shape
    stacked = lax.optimization_barrier(left.swapaxes(0, 1).reshape(heads, batch * count, size))
    found = portable.einsum(f"h{lhs},h{rhs}->h{result}", stacked, right[0], dtype)
    return lax.optimization_barrier(found).reshape(heads, batch, count, -1).swapaxes(0, 1)


def attend_tiled(original: Queries, kv: KeyValues) -> Array:
    """Attention with no cache, for a length that is a multiple of `TILE`."""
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
    mask = visible(original.positions, kv.positions, original.window, original.bidirectional)
    mask = mask.reshape(batch, time // TILE, TILE, -1, TILE).transpose(1, 3, 0, 2, 4)
    stacked_rows = rows.reshape(*rows.shape[:3], -1, head_dim)
    gathered = _attend(original.cap, stacked_rows, keys, values, mask)
    return gathered.reshape(rows.shape).transpose(1, 0, 4, 2, 3, 5).reshape(queries.shape)


def _scores(cap: float | None, mask: Array, queries: Array, keys: Array) -> Array:
    scores = soft_cap(_float32_product("bhqd,bhsd->bhqs", queries, keys), cap)
    return jnp.where(jnp.tile(mask, (1, queries.shape[2] // TILE, 1))[:, None], scores, MASK_VALUE)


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
        mean = earlier * gathered[i] + _float32_product("bhqs,bhsd->bhqd", weights, values[j])
        mean /= total
        return gathered.at[i].set(mean), totals.at[i].set(top + jnp.log(total))

    empty = jnp.zeros_like(queries), jnp.full_like(queries[..., :1], -jnp.inf)
    gathered, totals = (checkpoint_name(x, PRODUCT) for x in _over_tiles(mask, visit, empty))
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
