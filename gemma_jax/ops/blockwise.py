"""Attention in blocks, so that few scores exist at once: an online softmax, and bands."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from gemma_jax.ops import portable
from gemma_jax.ops.attention import (
    MASK_VALUE,
    NO_POSITION,
    KeyValues,
    Queries,
    slot_axis,
    soft_cap,
    visible,
)
from gemma_jax.ops.weights import Int8

BLOCK = 512


class Sums(NamedTuple):
    """The state of an online softmax, for each query."""

    peak: Float[Array, "*queries 1"]  # The highest score so far.
    total: Float[Array, "*queries 1"]  # The sum of exp(score - peak).
    gathered: Float[Array, "*queries head_dim"]  # The sum of the values, weighted likewise.

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Sums":
        zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(zeros + MASK_VALUE, zeros, jnp.zeros(shape, jnp.float32))


def filled_blocks(position: Int[Array, "..."], slots: int, block: int) -> Int[Array, "..."]:
    """The blocks in use in a row whose newest token is at `position`. An idle row's is -1."""
    return lax.div(jnp.minimum(position + 1, slots) + block - 1, jnp.int32(block))


def seen_slots(
    slot: Int[Array, "group block"], position: Int[Array, ""], slots: int, window: int | None
) -> Bool[Array, "group block"]:
    """Position p is in slot `p % slots`, so a slot's age needs no look at the cache."""
    age = lax.rem(position, jnp.int32(slots)) - slot
    age = jnp.where(age < 0, age + slots, age)
    return age <= (position if window is None else jnp.minimum(position, window - 1))


def add_block(
    sums: Sums,
    queries: Float[Array, "group head_dim"],
    keys: Float[Array, "block head_dim"],
    values: Float[Array, "block head_dim"],
    scales: Sequence[Float[Array, "1 block"]],
    seen: Bool[Array, "group block"],
    cap: float | None,
) -> Sums:
    """An int8 cache has `scales`, for its keys and for its values."""
    key_scales, value_scales = scales or (1.0, 1.0)
    keys, values = keys.astype(queries.dtype), values.astype(queries.dtype)
    scores = lax.dot_general(
        queries, keys, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
    )
    scores = jnp.where(seen, soft_cap(scores * key_scales, cap), MASK_VALUE)
    peak = jnp.maximum(sums.peak, scores.max(1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(sums.peak - peak)
    scaled = (weights * value_scales).astype(values.dtype)
    gathered = jnp.dot(scaled, values, preferred_element_type=jnp.float32)
    total = decay * sums.total + weights.sum(1, keepdims=True)
    return Sums(peak, total, decay * sums.gathered + gathered)


def attend(
    queries: Queries, cached: KeyValues, max_block: int
) -> Float[Array, "batch time heads head_dim"]:
    """`portable.attend`, with the scores of at most `max_block` slots in memory at a time."""
    count = -(-cached.slots // max_block)
    block = -(-cached.slots // count)
    vectors = portable.grouped(queries, cached).astype(cached.keys.dtype)
    group = vectors.shape[2] // queries.time
    add_to_row = jax.vmap(functools.partial(add_block, cap=queries.cap), (0, 0, 0, 0, 0, None))

    def add(index: Array, sums: Sums) -> Sums:
        # The last block is moved back to fit, and then starts with slots that were added already.
        first = jnp.minimum(index * block, cached.slots - block)
        is_new = first + jnp.arange(block) >= index * block
        part = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, first, block, slot_axis(leaf)), cached
        )
        keys, _ = portable.codes_and_scales(part.keys)
        values, _ = portable.codes_and_scales(part.values)
        scales = [each.scales.mT for each in (part.keys, part.values) if isinstance(each, Int8)]
        seen = visible(queries.positions, part.positions, queries.window) & is_new
        with jax.default_matmul_precision("highest" if vectors.dtype == jnp.float32 else None):
            return jax.vmap(add_to_row)(
                sums, vectors, keys, values, scales, jnp.tile(seen, (1, group, 1))
            )

    sums = lax.fori_loop(0, count, add, Sums.empty(vectors.shape))
    return portable.ungrouped(sums.gathered / sums.total, queries)


def attend_causal(
    queries: Queries, own: KeyValues, dtype: DTypeLike, block: int = BLOCK
) -> Float[Array, "batch time heads head_dim"]:
    """`portable.attend` for training: it and its gradient hold one block of queries' scores."""
    if queries.time <= block:
        return portable.attend(queries, own, dtype)
    count = -(-queries.time // block)
    size = -(-queries.time // count)

    def in_blocks(leaf: Array) -> Array:
        padding = [(0, 0), (0, count * size - queries.time)] + [(0, 0)] * (leaf.ndim - 2)
        blocks = jnp.pad(leaf, padding).reshape(len(leaf), count, size, *leaf.shape[2:])
        return blocks.swapaxes(0, 1)

    of_block = jax.checkpoint(lambda some: portable.attend(some, own, dtype), prevent_cse=False)
    gathered = lax.map(of_block, jax.tree.map(in_blocks, queries)).swapaxes(0, 1)
    return gathered.reshape(len(gathered), -1, *gathered.shape[3:])[:, : queries.time]


def attend_banded(
    queries: Queries, own: KeyValues, dtype: DTypeLike, block: int = BLOCK
) -> Float[Array, "batch time heads head_dim"]:
    """`own` are the keys of the same tokens. A block reads only those that its window reaches."""
    time = queries.time
    if time <= block:
        return portable.attend(queries, own, dtype)

    # Padding takes a slot but no position, so it goes last: then near positions are near slots.
    order = jnp.argsort(own.positions == NO_POSITION, axis=1, stable=True)
    queries = jax.tree.map(lambda leaf: _reordered(leaf, order, 1), queries)
    own = jax.tree.map(lambda leaf: _reordered(leaf, order, slot_axis(leaf)), own)

    reach = time if queries.window is None else queries.window - 1
    band = min(time, block + 2 * reach)

    def fill(index: Array, gathered: Array) -> Array:
        start = jnp.minimum(index * block, time - block)
        first_key = jnp.clip(start - reach, 0, time - band)
        some = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, block, 1), queries)
        near = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, first_key, band, slot_axis(leaf)), own
        )
        part = portable.attend(some, near, dtype)
        return lax.dynamic_update_slice_in_dim(gathered, part, start, 1)

    gathered = lax.fori_loop(0, -(-time // block), fill, jnp.zeros_like(queries.vectors))
    return _reordered(gathered, jnp.argsort(order, axis=1), 1)


def _reordered(leaf: Array, order: Array, axis: int) -> Array:
    return jax.vmap(lambda row, indices: row.take(indices, axis - 1, mode="clip"))(leaf, order)
