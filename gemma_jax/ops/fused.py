"""Prefill attention by an accelerator's fused kernel, which never holds all the scores."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from gemma_jax.ops import target
from gemma_jax.ops.attention import NOWHERE, KeyValues
from gemma_jax.ops.weights import Int8

SHORTEST = 128  # Shorter chunks, such as decode steps, are bound by memory and gain nothing.


def obstacle(platform: str, head_dim: int, cache_dtype: str) -> str | None:
    """Why no kernel can be used, if none can."""
    if platform not in ("tpu", "gpu"):
        return f"there is no fused kernel for a {platform}"
    if cache_dtype == "float32":
        return "the kernels multiply in bfloat16, and the cache is float32"
    if head_dim not in (128, 256):
        return f"the kernels take heads of size 128 or 256, not {head_dim}"
    return None


def gpu_obstacle() -> str | None:
    """JAX has deprecated Pallas's Triton backend, which also knows only some cards."""
    try:
        from jax.experimental.pallas import triton

        getattr(triton, "get_gpu_info", lambda: None)()
    except (ImportError, ValueError) as error:
        return f"this JAX has no Triton kernels for the card ({error})"
    return None


def chosen(time: int) -> bool:
    return target.current().attention == "fused" and time >= SHORTEST


def attend(
    queries: Array, positions: Array, seen: KeyValues, window: int | None, cap: float | None
) -> Array:
    """The same as `attention.attend`."""
    where = target.current()
    kernel = _kernel(where.platform)
    time = queries.shape[1]
    keys, values = (
        part.dense().astype(part.dtype) if isinstance(part, Int8) else part
        for part in (seen.keys, seen.values)
    )
    # Tied to the queries, or a TPU makes every layer's mask first: 0.6 GB for Gemma 2 2B.
    queries, positions = jax.lax.optimization_barrier((queries, positions))
    run = functools.partial(kernel.attend, window=window, cap=cap)
    if where.mesh is not None:
        # The compiler can't split a kernel, so each device gets its query heads and their keys.
        copies = math.lcm(keys.shape[1], where.mesh.shape["model"]) // keys.shape[1]
        keys, values = keys.repeat(copies, 1), values.repeat(copies, 1)
        rows = "data" if len(queries) % where.mesh.shape["data"] == 0 else None
        split, whole = PartitionSpec(rows, "model"), PartitionSpec(rows)
        specs = (split, whole, split, split, whole)
        run = jax.shard_map(run, mesh=where.mesh, in_specs=specs, out_specs=split, check_vma=False)
    gathered = run(
        _pad(queries.swapaxes(1, 2).astype(keys.dtype), 2, kernel.QUERY_BLOCK, 0),
        _pad(jnp.where(positions == NOWHERE, -1, positions), 1, kernel.QUERY_BLOCK, -1),
        _pad(keys, 2, kernel.KEY_BLOCK, 0),
        _pad(values, 2, kernel.KEY_BLOCK, 0),
        _pad(seen.positions, 1, kernel.KEY_BLOCK, NOWHERE),
    )
    # Padding sees no key, so its blocks are skipped and its result is undefined.
    real = (positions != NOWHERE)[:, :, None, None]
    return jnp.where(real, gathered[:, :, :time].swapaxes(1, 2).astype(jnp.float32), 0)


def _kernel(platform: str) -> Any:
    """Imported late: Pallas takes a second to load."""
    if platform == "tpu":
        from gemma_jax.ops import splash

        return splash
    from gemma_jax.ops import flash

    return flash


def _pad(array: Array, axis: int, multiple: int, value: int) -> Array:
    widths = [(0, -size % multiple * (index == axis)) for index, size in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=value)
