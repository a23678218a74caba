"""The CPU backend. Most of its fast paths need `Program`'s compiler options, and one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gemma_jax.ops import blockwise, portable
from gemma_jax.ops.attention import CacheRows, KeyValues, Queries, slot_axis
from gemma_jax.ops.backend import Backend, Sizes
from gemma_jax.ops.cpu import attention, matmul
from gemma_jax.ops.weights import Quantized, Weight

_LONG_CHUNK = 128  # From here on, attention is bound by arithmetic.


@dataclass(frozen=True)
class CpuBackend(Backend):
    sizes: ClassVar[Sizes] = Sizes(
        short_chunk=32,
        long_chunk=512,
        packed_prefill=(16, 8),
        packed_scoring=(32, 4),
        call_tokens=16,
        step_rows=6,
        max_rows=32,
    )

    cutoff_bits: ClassVar[int] = 1  # Arithmetic is the limit here, and a pass has 2**bits - 1 sums.

    @property
    def reads_in_place(self) -> bool:
        return self.target.mesh is None

    def product(self, x: Array, weight: Array | Quantized) -> Array:
        if self.target.mesh is not None:
            return super().product(x, weight)
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        return matmul.matmul(rows, weight, self.target.tuned).reshape(*x.shape[:-1], -1)

    def min_tile(self, weights: Sequence[Weight], count: int) -> int:
        return 1

    def attend_bidirectional(self, queries: Queries, kv: KeyValues) -> Array:
        if self._can_tile(queries.time):
            return attention.attend_tiled(queries, kv)
        return blockwise.attend_banded(queries, kv, jnp.float32)

    def attend(self, queries: Queries, kv: KeyValues) -> Array:
        if self._can_tile(queries.time):
            return attention.attend_tiled(queries, kv)
        return blockwise.attend_causal(queries, kv, jnp.float32)

    def attend_cache(self, queries: Queries, kv: KeyValues, rows: CacheRows | None) -> Array:
        narrow = queries.time >= _LONG_CHUNK and not matmul.emulates_bfloat16()
        dtype = queries.dtype if narrow else jnp.dtype(jnp.float32)
        if rows and self.reads_in_place:
            return attention.attend_cache(queries, kv, rows, dtype, self.target.tuned)
        return portable.attend(queries, kv.take(rows.index) if rows else kv, dtype)

    def write(self, kv: KeyValues, chunk: KeyValues, rows: Array, slots: Array) -> KeyValues:
        if slots.size == 1:
            # A scatter of one update becomes a slice update, whose temporary is the whole cache.
            slots = jnp.pad(slots, ((0, 0), (0, 1)), constant_values=kv.slots)
            chunk = jax.tree.map(lambda leaf: leaf.repeat(2, slot_axis(leaf)), chunk)
        return super().write(kv, chunk, rows, slots)

    def _can_tile(self, time: int) -> bool:
        whole_tiles = time > attention.TILE and time % attention.TILE == 0
        return whole_tiles and self.target.tuned and self.target.mesh is None
