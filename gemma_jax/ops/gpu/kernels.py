"""A GPU's Pallas kernels: attention, and matmuls with int4 weights and with experts.

Attention has kernels of our own because those of cuDNN and JAX have no soft cap.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from gemma_jax.ops import blockwise, experts, portable
from gemma_jax.ops.attention import MASK_VALUE, soft_cap
from gemma_jax.ops.blockwise import Sums
from gemma_jax.ops.weights import Int4, Int8, Weight

_BLOCK_VALUES = 64 * 256  # Keys and values of this size fit the smaller cards' shared memory.
_PROGRAMS = 256  # About two for each core of a large card. A few rows' slots are split to reach it.
_MIN_ROWS = 16  # The fewest rows that Triton multiplies.

QUERY_BLOCK, KEY_BLOCK = 64, 32
_QUERY_VALUES = 64 * 256  # Of a block. The smaller cards have 99 KB of shared memory.

_INT4_ROWS, _INT4_BYTES = 32, 64  # The size of a tile of an int4 weight.
_EXPERT_BLOCK = 64  # Rows and columns of a weight. The 26B's experts are 11 of these wide.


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
        sums = lax.fori_loop(0, turns, add, Sums.empty((rows, head_dim)))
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
                scores = jnp.where(mask, soft_cap(scores, cap), MASK_VALUE)
                new_peak = jnp.maximum(peak, scores.max(1))
                weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
                v = v_ref[block, :]
                new = jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
                return new_peak, total * decay + weights.sum(1), gathered * decay[:, None] + new

            return lax.cond(mask.astype(jnp.int32).max() > 0, add, lambda: sums)

        zeros = jnp.zeros(rows, jnp.float32)
        start = (zeros + MASK_VALUE, zeros, jnp.zeros(q.shape, jnp.float32))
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
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=1),
        interpret=interpret,
        name="prefill_attention",
    )(queries, positions, keys, values, key_positions)


def int4_suits(weight: Int4) -> bool:
    out, groups, span = weight.codes.shape
    return out % _INT4_ROWS == 0 and groups * span % _INT4_BYTES == 0 and _INT4_BYTES % span == 0


@jax.custom_vjp
def int4_matmul(x: Float[Array, "rows inputs"], weight: Int4) -> Float[Array, "rows out"]:
    """`x @ weight.T`, expanding one tile at a time.

    Given a dot, XLA writes each matrix out in bfloat16 first: 98 MiB for one of Gemma 2 9B's.
    """
    return int4_product(x, weight)


int4_matmul.defvjp(
    lambda x, weight: (int4_product(x, weight), weight),
    lambda weight, out: (portable.einsum("ro,oi->ri", out, weight.dense(), weight.dtype), None),
)


def int4_product(x: Array, weight: Int4, interpret: bool = False) -> Array:
    out, groups, span = weight.codes.shape
    width, count = groups * span, _INT4_BYTES // span
    rows = max(_MIN_ROWS, pl.next_power_of_2(len(x)))

    def kernel(even: Any, odd: Any, codes: Any, scales: Any, *rest: Any) -> None:
        *zeros, result = rest

        def add(tile: Array, sums: Array) -> Array:
            def spread(per_group: Any) -> Array:
                values = per_group[:, pl.ds(tile * count, count)].astype(jnp.float32)
                by_byte = jnp.broadcast_to(values[..., None], (_INT4_ROWS, count, span))
                return by_byte.reshape(_INT4_ROWS, -1)

            columns = pl.ds(tile * _INT4_BYTES, _INT4_BYTES)
            both, scale = codes[:, columns].astype(jnp.int32), spread(scales)
            zero = spread(zeros[0]) if zeros else 0
            for half, shift in ((even, 28), (odd, 24)):
                values = (((both << shift) >> 28).astype(jnp.float32) - zero) * scale
                narrow = values.astype(jnp.bfloat16)
                sums += jnp.dot(half[:, columns], narrow.T, preferred_element_type=jnp.float32)
            return sums

        start = jnp.zeros((rows, _INT4_ROWS), jnp.float32)
        result[...] = lax.fori_loop(0, width // _INT4_BYTES, add, start)

    padded = jnp.pad(x.astype(jnp.bfloat16), ((0, rows - len(x)), (0, 0)))
    per_group = [leaf for leaf in (weight.scales, weight.zeros) if leaf is not None]
    of_codes, of_groups = (pl.BlockSpec((_INT4_ROWS, n), lambda o: (o, 0)) for n in (width, groups))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, out), jnp.float32),
        grid=(out // _INT4_ROWS,),
        in_specs=[pl.no_block_spec, pl.no_block_spec, of_codes, *[of_groups] * len(per_group)],
        out_specs=pl.BlockSpec((rows, _INT4_ROWS), lambda o: (0, o)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="int4_matmul",
    )(padded[:, 0::2], padded[:, 1::2], weight.codes.reshape(out, width), *per_group)[: len(x)]


def expert_suits(weight: Weight, count: int) -> bool:
    rows, columns = weight.shape
    whole_blocks = rows // count % _EXPERT_BLOCK == 0 and columns % _EXPERT_BLOCK == 0
    return isinstance(weight, Array | Int8) and weight.dtype == jnp.bfloat16 and whole_blocks


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def expert_matmul(
    tiles: Float[Array, "tiles size inputs"],
    weight: Array | Int8,
    owners: Int[Array, "tiles"],
    count: int,
) -> Float[Array, "tiles size out"]:
    """Each tile of tokens times its own expert, read in place. `size` is a power of two, from 16.

    In XLA it is a loop with several launches for each tile, and a chunk of the 26B has 252 tiles.
    """
    if not isinstance(weight, Int8):
        return expert_product(tiles, weight, owners, count)
    scales = weight.scales.reshape(count, 1, -1)[owners]
    return expert_product(tiles, weight.codes, owners, count) * scales


def _expert_gradients(
    count: int, saved: tuple[Array, Weight, Array], out: Array
) -> tuple[Any, ...]:
    def looped(tiles: Array, weight: Weight, index: Array) -> Array:
        dot: Any = portable.dot
        return experts.in_turn(dot, tiles, weight, experts.Owners(index, count), branches=False)

    return jax.vjp(looped, *saved)[1](out)


expert_matmul.defvjp(lambda *args: (expert_matmul(*args), args[:3]), _expert_gradients)


def expert_product(
    tiles: Array, values: Array, owners: Array, count: int, interpret: bool = False
) -> Array:
    _, size, inputs = tiles.shape
    out, rows = len(values) // count, min(size, _EXPERT_BLOCK)

    def kernel(x: Any, values: Any, owners: Any, result: Any) -> None:
        owner = owners[pl.program_id(2)]
        own_rows = pl.ds(owner * out + pl.program_id(0) * _EXPERT_BLOCK, _EXPERT_BLOCK)

        def add(block: Array, sums: Array) -> Array:
            columns = pl.ds(block * _EXPERT_BLOCK, _EXPERT_BLOCK)
            part = values[own_rows, columns].astype(jnp.bfloat16)
            return sums + jnp.dot(x[:, columns], part.T, preferred_element_type=jnp.float32)

        blocks = (owner < count).astype(jnp.int32) * (inputs // _EXPERT_BLOCK)
        result[...] = lax.fori_loop(0, blocks, add, jnp.zeros((rows, _EXPERT_BLOCK), jnp.float32))

    by_tile = pl.BlockSpec((None, rows, inputs), lambda o, r, t: (t, r, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(tiles), size, out), jnp.float32),
        grid=(out // _EXPERT_BLOCK, size // rows, len(tiles)),
        in_specs=[by_tile, pl.no_block_spec, pl.no_block_spec],
        out_specs=pl.BlockSpec((None, rows, _EXPERT_BLOCK), lambda o, r, t: (t, r, o)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="expert_matmul",
    )(tiles.astype(jnp.bfloat16), values, owners)
