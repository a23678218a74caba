"""Attention on a TPU: a Pallas kernel for decoding, and JAX's splash kernel for prefill."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from gemma_jax.ops import blockwise
from gemma_jax.ops.attention import visible
from gemma_jax.ops.blockwise import Sums

# For one block of keys. With the values and the prefetched next block, it is four times that.
_BLOCK_BYTES = 2 << 20

QUERY_BLOCK, KEY_BLOCK = 128, 512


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

    def kernel(
        at: Any,
        count: Any,
        _part: Any,
        q: Any,
        k: Any,
        v: Any,
        scales: Any,
        out: Any,
        *scratch: Any,
    ) -> None:
        row, number = pl.program_id(0), pl.program_id(1)

        def keep(head: int, sums: Sums) -> None:
            for ref, value in zip(scratch, sums, strict=True):
                ref[head] = value
            out[head] = sums.gathered / jnp.maximum(sums.total, 1)

        @pl.when(number == 0)
        def _() -> None:
            for head in range(heads):
                keep(head, blockwise.empty(group, head_dim))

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
