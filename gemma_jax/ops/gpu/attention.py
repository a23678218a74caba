"""Decode and prefill attention on a GPU, in Pallas. cuDNN's and JAX's have no soft cap."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from gemma_jax.ops import blockwise
from gemma_jax.ops.attention import soft_cap
from gemma_jax.ops.blockwise import Sums

_BLOCK_VALUES = 64 * 256  # Keys and values of this size fit the smaller cards' shared memory.
_PROGRAMS = 256  # About two for each core of a large card. A few rows' slots are split to reach it.
_MIN_ROWS = 16  # Of a product in Triton.

QUERY_BLOCK, KEY_BLOCK = 64, 32
_QUERY_VALUES = 64 * 256  # Of a block. The smaller cards have 99 KB of shared memory.
LAUNCH = {"num_warps": 8, "num_stages": 1}


def decode(
    queries: Float[Array, "batch heads group head_dim"],
    positions: Int[Array, "batch"],
    part: Int[Array, "1"],
    keys: Float[Array, "batch kv_heads slots head_dim"],
    values: Float[Array, "batch kv_heads slots head_dim"],
    scales: tuple[Float[Array, "batch kv_heads 1 slots"], ...],
    *,
    window: int | None,
    cap: float | None,
    interpret: bool = False,
) -> Float[Array, "batch heads group head_dim"]:
    """It reads `heads` of the cache's, from `part * heads` on. `slots` is a multiple of 128."""
    batch, heads, group, head_dim = queries.shape
    slots, block = keys.shape[2], min(128, _BLOCK_VALUES // head_dim)
    rows = max(_MIN_ROWS, pl.next_power_of_2(group))
    splits = max(1, min(_PROGRAMS // (batch * heads), slots // 128))

    def kernel(q: Any, at: Any, part: Any, k: Any, v: Any, scales: Any, *outs: Any) -> None:
        split, position, vectors = pl.program_id(0), at[pl.program_id(2)], q[...]
        head = part[0] * heads + pl.program_id(1)

        def add(turn: Array, sums: Sums) -> Sums:
            first = (split + turn * splits) * block
            slot = first + lax.broadcasted_iota(jnp.int32, (rows, block), 1)
            seen = blockwise.seen_slots(slot, position, slots, window)
            span = pl.ds(first, block)
            stored = k[head, span, :], v[head, span, :], [ref[head, :, span] for ref in scales]
            return blockwise.add_block(sums, vectors, *stored, seen, cap)

        count = blockwise.filled_blocks(position, slots, block)
        turns = lax.div(count - split + splits - 1, jnp.int32(splits))
        sums = lax.fori_loop(0, turns, add, blockwise.empty(rows, head_dim))
        for out, value in zip(outs, sums, strict=True):
            out[...] = value

    def by_row(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda s, h, b: (b, 0, 0, 0))

    def by_split(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, None, rows, size), lambda s, h, b: (s, b, h, 0, 0))

    by_head = pl.BlockSpec((None, None, rows, head_dim), lambda s, h, b: (b, h, 0, 0))
    of_cache = jax.tree.map(by_row, (keys, values, scales))
    padded = jnp.pad(queries, ((0, 0), (0, 0), (0, rows - group), (0, 0)))
    sizes = (1, 1, head_dim)
    found = pl.pallas_call(
        kernel,
        out_shape=[
            jax.ShapeDtypeStruct((splits, batch, heads, rows, n), jnp.float32) for n in sizes
        ],
        grid=(splits, heads, batch),
        in_specs=[by_head, pl.no_block_spec, pl.no_block_spec, *of_cache],
        out_specs=list(map(by_split, sizes)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="decode_attention",
    )(padded, positions, part, keys, values, scales)
    peak, total, gathered = (sums[..., :group, :] for sums in found)
    weight = jnp.exp(peak - peak.max(0))
    return (weight * gathered).sum(0) / jnp.maximum((weight * total).sum(0), 1)


def prefill(
    queries: Array,
    positions: Array,
    keys: Array,
    values: Array,
    key_positions: Array,
    *,
    window: int | None,
    cap: float | None,
    interpret: bool = False,
) -> Array:
    """All are [batch, heads, length, head_dim] or [batch, length], in whole blocks."""
    batch, heads, time, head_dim = queries.shape
    group, slots = heads // keys.shape[1], keys.shape[2]
    rows = min(QUERY_BLOCK, _QUERY_VALUES // head_dim)

    def kernel(q_ref: Any, at_ref: Any, k_ref: Any, v_ref: Any, key_at_ref: Any, out: Any) -> None:
        q, at = q_ref[...], at_ref[...]

        def step(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """A running softmax: the peak score so far, and the sums of weights and of values."""
            block = pl.ds(index * KEY_BLOCK, KEY_BLOCK)
            distance = at[:, None] - key_at_ref[block][None, :]
            mask = (distance >= 0) if window is None else (distance >= 0) & (distance < window)

            def add() -> tuple[Array, Array, Array]:
                peak, total, gathered = sums
                scores = jnp.dot(q, k_ref[block, :].T, preferred_element_type=jnp.float32)
                scores = jnp.where(mask, soft_cap(scores, cap), -1e30)
                new_peak = jnp.maximum(peak, scores.max(1))
                weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
                v = v_ref[block, :]
                new = jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
                return new_peak, total * decay + weights.sum(1), gathered * decay[:, None] + new

            return lax.cond(mask.astype(jnp.int32).max() > 0, add, lambda: sums)

        zeros = jnp.zeros(rows, jnp.float32)
        start = (zeros - 1e30, zeros, jnp.zeros(q.shape, jnp.float32))
        _, total, gathered = lax.fori_loop(0, slots // KEY_BLOCK, step, start)
        out[...] = (gathered / total[:, None]).astype(out.dtype)

    by_query = pl.BlockSpec((None, None, rows, head_dim), lambda t, h, b: (b, h, t, 0))
    by_key = pl.BlockSpec((None, None, slots, head_dim), lambda t, h, b: (b, h // group, 0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid=(time // rows, heads, batch),
        in_specs=[
            by_query,
            pl.BlockSpec((None, rows), lambda t, h, b: (b, t)),
            by_key,
            by_key,
            pl.BlockSpec((None, slots), lambda t, h, b: (b, 0)),
        ],
        out_specs=by_query,
        compiler_params=triton.CompilerParams(**LAUNCH),
        interpret=interpret,
        name="prefill_attention",
    )(queries, positions, keys, values, key_positions)
