"""The GPU backend: it chooses among our kernels, fused sums and XLA's own dot."""

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from gemma_jax.ops import blockwise, experts, portable
from gemma_jax.ops.attention import CacheRows, KeyValues, Queries
from gemma_jax.ops.fused import FusedBackend
from gemma_jax.ops.gpu import summed
from gemma_jax.ops.weights import Int4, Quantized, Weight, stored_mode

MAX_SUMMED_ROWS = 16  # Beyond, the arithmetic of a sum costs more than expanding the weights.
# A larger matrix is expanded a block at a time. The head of Gemma 2 9B is 3.4 GiB in float32.
MAX_EXPANDED_VALUES, BLOCK_VALUES = 1 << 26, 1 << 24
# Without a fused kernel, a chunk's scores for all of 131,072 slots are 2 GiB or more.
MAX_SCORED_SLOTS = 2048
_ALIGNMENT = 8  # Of the sizes that cuBLAS multiplies fastest.
_MAX_SORTED_ROWS = 16
_MAX_KERNEL_ROWS = 128
_MIN_KERNEL_TILE = 16  # The fewest rows that Triton multiplies.


@dataclass(frozen=True)
class GpuBackend(FusedBackend):
    # The host waits for every branch, and on JAX 0.10 one around a step copies the whole cache.
    fixed_steps: ClassVar[int | None] = 8
    cutoff_bits: ClassVar[int] = 4  # Arithmetic is cheap here, and a pass of 64 rows reads 65 MB.

    def kernels(self) -> ModuleType:
        return importlib.import_module("gemma_jax.ops.gpu.kernels")

    def kernel_obstacle(self, head_dim: int, cache_dtype: str) -> str | None:
        if not self.target.native_bfloat16:
            return "the kernels need compute capability 8.0"
        return super().kernel_obstacle(head_dim, cache_dtype)

    def product(self, x: Array, weight: Array | Quantized) -> Array:
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        if isinstance(weight, Int4) and self._has_int4_kernel(len(rows), weight):
            return self.kernels().int4_matmul(rows, weight).reshape(*x.shape[:-1], -1)
        if not self.expands(stored_mode(weight), weight.dtype):
            return super().product(x, weight)
        if len(rows) <= MAX_SUMMED_ROWS:
            return summed.product(rows, weight, self.target.mesh).reshape(*x.shape[:-1], -1)
        shards = self.target.shards("model")
        if math.prod(weight.shape) <= shards * MAX_EXPANDED_VALUES:
            return super().product(x, weight)
        return _dot_in_blocks(x, weight, shards if weight.shape[0] % shards == 0 else 1)

    def expands(self, quantize: str | None, dtype: DTypeLike) -> bool:
        """Whether XLA writes such a matrix out in `dtype`, or wider, before it takes a dot."""
        if jnp.dtype(dtype) == jnp.float32:
            return quantize is not None
        return quantize == "int4" or not self.target.native_bfloat16

    def copies_for_one_row(self, table: Weight) -> bool:
        # One id becomes a slice, for which each device would gather the table at every step.
        return self.target.mesh is not None

    def min_tile(self, weights: Sequence[Weight], count: int) -> int:
        has_kernel = all(self._has_expert_kernel(weight, count) for weight in weights)
        return _MIN_KERNEL_TILE if has_kernel else 1

    def tile_product(self, tiles: Array, weight: Weight, owners: experts.Owners) -> Array:
        def summed_tile(x: Array, owner: Array) -> Array:
            expert = jax.tree.map(lambda leaf: experts.sliced(leaf, owner, owners.count), weight)
            return summed.product(x, expert)

        size = tiles.shape[1]
        if size == 1:  # XLA fuses the choice of rows into the sum, so all are one kernel.
            return jax.vmap(summed_tile)(tiles, owners.index)
        if size >= _MIN_KERNEL_TILE and self._has_expert_kernel(weight, owners.count):
            return self.kernels().expert_matmul(tiles, weight, owners.index, owners.count)
        return experts.in_turn(self.matmul, tiles, weight, owners, branches=False)

    def attend_cache(self, queries: Queries, kv: KeyValues, rows: CacheRows | None) -> Array:
        if not self.target.native_bfloat16 and queries.time == 1 and rows is None:
            return summed.attend(queries, kv, self.target.mesh)
        return super().attend_cache(queries, kv, rows)

    def attend_slots(self, queries: Queries, kv: KeyValues) -> Array:
        if queries.time == 1 or kv.slots <= MAX_SCORED_SLOTS:
            return super().attend_slots(queries, kv)
        return blockwise.attend(queries, kv, MAX_SCORED_SLOTS)

    def top_ids(self, scores: Array, count: int) -> Array:
        """XLA sorts whole rows for it, which takes 1 GiB for a chunk's logits at once."""
        rows = scores.reshape(-1, scores.shape[-1])
        ids = lax.map(lambda row: lax.top_k(row, count)[1], rows, batch_size=_MAX_SORTED_ROWS)
        return ids.reshape(*scores.shape[:-1], count)

    @property
    def _has_product_kernels(self) -> bool:
        return self.target.product_kernels and self.target.native_bfloat16

    def _has_expert_kernel(self, weight: Weight, count: int) -> bool:
        return self._has_product_kernels and self.kernels().expert_suits(weight, count)

    def _has_int4_kernel(self, rows: int, weight: Int4) -> bool:
        if not self._has_product_kernels or self.target.mesh is not None:
            return False
        narrow = weight.dtype == jnp.bfloat16
        return 1 < rows <= _MAX_KERNEL_ROWS and narrow and self.kernels().int4_suits(weight)


def _dot_in_blocks(x: Array, weight: Array | Quantized, shards: int) -> Array:
    """`portable.dot`, by blocks of the rows that each of `shards` devices holds."""
    height, width = weight.shape[0] // shards, weight.shape[1]
    size = min(height, BLOCK_VALUES // width // _ALIGNMENT * _ALIGNMENT)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a gradient would keep every block.
    def of_block(first: Array) -> Array:
        def cut(leaf: Array) -> Array:
            by_shard = leaf.reshape(shards, height, *leaf.shape[1:])
            block = lax.dynamic_slice_in_dim(by_shard, first, size, 1)
            return block.reshape(-1, *leaf.shape[1:])

        return portable.dot(x, jax.tree.map(cut, weight)).reshape(*x.shape[:-1], shards, size)

    def fill(index: Array, result: Array) -> Array:
        first = jnp.minimum(index * size, height - size)
        return lax.dynamic_update_slice_in_dim(result, of_block(first), first, -1)

    empty = jnp.zeros((*x.shape[:-1], shards, height), jnp.float32)
    return lax.fori_loop(0, -(-height // size), fill, empty).reshape(*x.shape[:-1], -1)
