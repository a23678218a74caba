"""Attention by an accelerator's kernels, which skip empty slots and never hold all the scores."""

import functools
import math
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from gemma_jax.ops import portable
from gemma_jax.ops.attention import NO_POSITION, CacheRows, KeyValues, Queries
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.target import axis_dividing, on_each_device
from gemma_jax.ops.weights import Int8

_MIN_PREFILL = 128  # A shorter chunk of prefill has few scores, and gains nothing.


@dataclass(frozen=True)
class FusedBackend(Backend):
    def kernels(self) -> ModuleType:
        """The device's `kernels` module, imported late because Pallas takes a second to load."""
        raise NotImplementedError

    def kernel_obstacle(self, head_dim: int, cache_dtype: str) -> str | None:
        if cache_dtype == "float32":
            return "the kernels multiply in bfloat16, and the cache is float32"
        if head_dim not in (128, 256, 512):
            return f"the kernels take heads of size 128, 256 or 512, not {head_dim}"
        return None

    def attend_cache(self, queries: Queries, kv: KeyValues, rows: CacheRows | None) -> Array:
        if self.target.attention == "fused" and queries.time >= _MIN_PREFILL:
            return self._prefill(queries, kv, rows)
        if self.target.attention == "fused" and rows is None and self._can_decode(queries, kv):
            return self._decode(queries, kv)
        return super().attend_cache(queries, kv, rows)

    def _can_decode(self, queries: Queries, kv: KeyValues) -> bool:
        fewer, more = sorted((kv.keys.shape[1], self.target.shards("model")))
        suits = queries.time == 1 and kv.slots % 128 == 0 and more % fewer == 0
        return suits and not self._offsets_overflow(kv)

    def _offsets_overflow(self, kv: KeyValues) -> bool:
        """Pallas gives Triton signed 32-bit offsets into up to 4 GiB, too few if those are int8."""
        if self.target.platform != "gpu" or not isinstance(kv.keys, Int8):
            return False
        shape = kv.keys.shape
        if mesh := self.target.mesh:
            by_rows, by_heads = self._splits(shape[0])
            split = by_rows if shape[1] < mesh.shape["model"] else by_heads
            shape = NamedSharding(mesh, split).shard_shape(shape)
        return 2**31 < math.prod(shape) <= 2**32

    def _decode(self, queries: Queries, kv: KeyValues) -> Array:
        run = functools.partial(self.kernels().decode, window=queries.window, cap=queries.cap)
        shards = self.target.shards("model")
        batch, kv_heads, _, head_dim = kv.keys.shape
        # With fewer heads than devices, each device holds them all and reads the one that it needs.
        copied = kv_heads < shards
        parts = np.arange(shards, dtype=np.int32) * kv_heads // shards * copied
        vectors = queries.vectors.reshape(batch, max(kv_heads, shards), -1, head_dim)
        positions = jnp.where(queries.positions == NO_POSITION, -1, queries.positions)[:, 0]
        keys, key_scales = portable.codes_and_scales(kv.keys)
        values, value_scales = portable.codes_and_scales(kv.values)
        scales = (key_scales, value_scales) if isinstance(kv.keys, Int8) else ()
        by_rows, by_heads = self._splits(batch)
        cache_spec = by_rows if copied else by_heads
        splits = by_heads, by_rows, PartitionSpec("model"), cache_spec, cache_spec, cache_spec
        arrays = vectors.astype(kv.keys.dtype), positions, parts, keys, values, scales
        gathered = on_each_device(run, self.target.mesh, splits, by_heads)(*arrays)
        return gathered.reshape(queries.vectors.shape)

    def _splits(self, batch: int) -> tuple[PartitionSpec, PartitionSpec]:
        """The split by rows alone, and the split by rows and heads."""
        data = axis_dividing(self.target.mesh, "data", batch)
        return PartitionSpec(data), PartitionSpec(data, "model")

    def _prefill(self, queries: Queries, kv: KeyValues, rows: CacheRows | None) -> Array:
        kernels, mesh = self.kernels(), self.target.mesh
        kv = kv.take(rows.index) if rows else kv
        keys, values = _dequantized(kv.keys), _dequantized(kv.values)
        # Tied to the queries, or a TPU makes every layer's mask first: 0.6 GB for Gemma 2 2B.
        vectors, positions = jax.lax.optimization_barrier((queries.vectors, queries.positions))
        run = functools.partial(kernels.prefill, window=queries.window, cap=queries.cap)
        if mesh is not None:
            # Each device needs the keys of its own query heads.
            copies = math.lcm(keys.shape[1], mesh.shape["model"]) // keys.shape[1]
            keys, values = keys.repeat(copies, 1), values.repeat(copies, 1)
        real = positions != NO_POSITION
        by_rows, by_heads = self._splits(len(vectors))
        splits = by_heads, by_rows, by_heads, by_heads, by_rows
        gathered = on_each_device(run, mesh, splits, by_heads)(
            _pad(vectors.swapaxes(1, 2).astype(keys.dtype), 2, kernels.QUERY_BLOCK, 0),
            _pad(jnp.where(real, positions, -1), 1, kernels.QUERY_BLOCK, -1),
            _pad(keys, 2, kernels.KEY_BLOCK, 0),
            _pad(values, 2, kernels.KEY_BLOCK, 0),
            _pad(kv.positions, 1, kernels.KEY_BLOCK, NO_POSITION),
        )
        gathered = gathered[:, :, : queries.time].swapaxes(1, 2).astype(jnp.float32)
        # Padding sees no key, so its blocks are skipped and its result is undefined.
        return jnp.where(real[:, :, None, None], gathered, 0)


def _dequantized(stored: Array | Int8) -> Array:
    return stored.dense().astype(stored.dtype) if isinstance(stored, Int8) else stored


def _pad(array: Array, axis: int, multiple: int, value: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, constant_values=value)
