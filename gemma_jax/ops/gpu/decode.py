"""Decode attention on a GPU, in Pallas. It reads only the blocks of slots that hold tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from gemma_jax.ops import running_softmax
from gemma_jax.ops.running_softmax import Sums

_BLOCK_VALUES = 64 * 256  # Keys and values of this size fit the smaller cards' shared memory.
_PROGRAMS = 256  # About two for each core of a large card. A few rows' slots are split to reach it.
_MIN_ROWS = 16  # Of a product in Triton.


def attend(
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
            seen = running_softmax.seen_slots(slot, position, slots, window)
            span = pl.ds(first, block)
            stored = k[head, span, :], v[head, span, :], [ref[head, :, span] for ref in scales]
            return running_softmax.add_block(sums, vectors, *stored, seen, cap)

        count = running_softmax.filled_blocks(position, slots, block)
        turns = lax.div(count - split + splits - 1, jnp.int32(splits))
        sums = lax.fori_loop(0, turns, add, running_softmax.empty(rows, head_dim))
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
