"""A TPU's Pallas kernels: attention, and the matmul with int4 weights.

Prefill uses JAX's splash attention. The other kernels are our own.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from gemma_jax.ops import blockwise
from gemma_jax.ops.attention import visible
from gemma_jax.ops.blockwise import Sums
from gemma_jax.ops.portable import einsum
from gemma_jax.ops.target import AnyMesh, axis_dividing, on_each_device
from gemma_jax.ops.weights import Int4

# For one block of keys. With the values and the prefetched next block, it is four times that.
_BLOCK_BYTES = 2 << 20

QUERY_BLOCK, KEY_BLOCK = 128, 512

_LANES = 128
_TILE = 256  # Rows of `x` and of an int4 weight.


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
    slots, slot_bytes = keys.shape[2], heads * head_dim * queries.dtype.itemsize
    fitting = (n for n in (512, 384, 256) if slots % n == 0 and n * slot_bytes <= _BLOCK_BYTES)
    block = next(fitting, 128)
    counts = blockwise.filled_blocks(positions, slots, block)

    def kernel(at: Any, count: Any, _part: Any, *refs: Any) -> None:
        q, k, v, scales, out, *scratch = refs
        row, number = pl.program_id(0), pl.program_id(1)

        def keep(head: int, sums: Sums) -> None:
            for ref, value in zip(scratch, sums, strict=True):
                ref[head] = value
            out[head] = sums.gathered / jnp.maximum(sums.total, 1)

        @pl.when(number == 0)
        def _() -> None:
            for head in range(heads):
                keep(head, Sums.empty((group, head_dim)))

        @pl.when(number < count[row])
        def _() -> None:
            slot = number * block + lax.broadcasted_iota(jnp.int32, (group, block), 1)
            seen = blockwise.seen_slots(slot, at[row], slots, window)
            for head in range(heads):
                sums = Sums(*(ref[head] for ref in scratch))
                stored = k[head], v[head], [ref[head] for ref in scales]
                keep(head, blockwise.add_block(sums, q[head], *stored, seen, cap))

    def block_of(row: Array, number: Array, _: Any, count: Any, part: Any) -> tuple[Array, ...]:
        """Past a row's end it names the last block again, which is then not fetched."""
        return row, part[0], jnp.minimum(number, jnp.maximum(count[row] - 1, 0))

    def scales_of(*place: Any) -> tuple[Array, Array, int, Array]:
        row, part, number = block_of(*place)
        return row, part, 0, number

    by_row = pl.BlockSpec((None, heads, group, head_dim), lambda row, *_: (row, 0, 0, 0))
    by_block = pl.BlockSpec((None, heads, block, head_dim), lambda *place: (*block_of(*place), 0))
    of_scales = (pl.BlockSpec((None, heads, 1, block), scales_of),) * len(scales)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(queries.shape, jnp.float32),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(batch, jnp.maximum(counts.max(), 1)),
            in_specs=[by_row, by_block, by_block, of_scales],
            out_specs=by_row,
            scratch_shapes=[tpu.VMEM((heads, group, n), jnp.float32) for n in (1, 1, head_dim)],
        ),
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="decode_attention",
    )(positions, counts, part, queries, keys, values, scales)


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
    block_q = 512 if queries.shape[2] % 512 == 0 else QUERY_BLOCK

    def row(arrays: tuple[Array, ...]) -> Array:
        queries, positions, keys, values, key_positions = arrays
        # The mask is traced, since the order of the slots and the padding vary between calls.
        kernel = splash.make_splash_mha_single_device(
            visible(positions[None], key_positions[None], window),
            block_sizes=splash.BlockSizes(block_q=block_q, block_kv=KEY_BLOCK),
            attn_logits_soft_cap=cap,
            interpret=interpret,
        )
        # JAX turns this flag into a traced array, and then branches on it.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(queries, keys, values)

    return jax.lax.map(row, (queries, positions, keys, values, key_positions))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def int4_matmul(x: Array, weight: Int4, mesh: AnyMesh | None) -> Array:
    """`x @ weight.T` in bfloat16, expanding one tile at a time. A mesh splits the weight by rows.

    Given the same arithmetic, the compiler copies every matrix to another layout or to bfloat16:
    6 GB of temporaries for two layers of Gemma 2 27B.
    """
    rows, out = axis_dividing(mesh, "data", len(x)), axis_dividing(mesh, "model", weight.shape[0])
    splits = PartitionSpec(rows), PartitionSpec(out)
    return on_each_device(int4_product, mesh, splits, PartitionSpec(rows, out))(x, weight)


int4_matmul.defvjp(
    lambda x, weight, mesh: (int4_matmul(x, weight, mesh), weight),
    lambda _, weight, out: (einsum("ro,oi->ri", out, weight.dense(), weight.dtype), None),
)


def int4_product(x: Array, weight: Int4, interpret: bool = False) -> Array:
    out, groups = weight.scales.shape
    codes = weight.codes.reshape(out, -1)
    span = codes.shape[1] // groups  # Bytes in a group.
    # A TPU stores [out, groups] column by column unless the groups fill its lanes. Taking the
    # scales as they lie saves a copy of them all.
    by_column = groups % _LANES != 0
    fitting = (n for n in range(256, 0, -16) if groups % n == 0 and n * span % _LANES == 0)
    count = next(fitting, groups) if by_column else _LANES  # Groups in a tile.
    rows, tile, width = min(len(x), _TILE), min(out, _TILE), count * span

    def kernel(even: Any, odd: Any, codes: Any, scales: Any, *rest: Any) -> None:
        *zeros, result = rest
        group, byte = (lax.broadcasted_iota(jnp.int32, (count, width), axis) for axis in (0, 1))
        member = ((byte >= group * span) & (byte < (group + 1) * span)).astype(jnp.bfloat16)

        def spread(per_group: Any) -> Array:
            """Lanes can't be repeated, but a product with ones and zeros does the same."""
            return _dot(per_group[...], member, 0 if by_column else 1, 0)

        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            result[...] = jnp.zeros_like(result)

        both, scale = codes[...].astype(jnp.int32), spread(scales)
        zero = spread(zeros[0]) if zeros else 0
        for columns, shift in ((even, 28), (odd, 24)):
            values = (((both << shift) >> 28).astype(jnp.float32) - zero) * scale
            result[...] += _dot(columns[...], values.astype(jnp.bfloat16), 1, 1)

    of_x = pl.BlockSpec((rows, width), lambda r, o, i: (r, i))
    of_codes = pl.BlockSpec((tile, width), lambda r, o, i: (o, i))
    of_groups = pl.BlockSpec((tile, count), lambda r, o, i: (o, i))
    per_group = [
        leaf.astype(jnp.bfloat16) for leaf in (weight.scales, weight.zeros) if leaf is not None
    ]
    if by_column:
        of_groups = pl.BlockSpec((count, tile), lambda r, o, i: (i, o))
        per_group = [leaf.T for leaf in per_group]
    x = x.astype(jnp.bfloat16)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), out), jnp.float32),
        grid=(pl.cdiv(len(x), rows), pl.cdiv(out, tile), groups // count),
        in_specs=[of_x, of_x, of_codes, *[of_groups] * len(per_group)],
        out_specs=pl.BlockSpec((rows, tile), lambda r, o, i: (r, o)),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="int4_matmul",
    )(x[:, 0::2], x[:, 1::2], codes, *per_group)


def _dot(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    axes = (((left_axis,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right, axes, preferred_element_type=jnp.float32)
