"""Matrix products for XLA's CPU backend, where a plain dot copies the weights to float32.

Timings are for a [9216, 2304] matrix on two cores, with AVX-512 unless they name AVX2.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gemma_jax.ops.portable import dot, einsum, rounded, summed_dot
from gemma_jax.ops.weights import Int4, Int8, Quantized

# Up to this many the weight goes on the left, which isn't repacked: 3 ms in place of 6 for 16 rows.
_SOME_ROWS = 32
# From this many on, a CPU that emulates bfloat16 does better to convert the weights first.
_MANY_ROWS = 128
# A longer row slows `_loop` by half in float32. At 6,144, bfloat16 wins back a good part of that.
_LONG_ROW = 4096
# A quantised weight is expanded this many values at a time, so the result stays in the CPU's cache.
_BLOCK = 1 << 21


@functools.cache
def _cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def emulates_bfloat16() -> bool:
    """Whether this is an x86 with no bfloat16 product. With AVX2, 512 rows take 210 ms, not 140."""
    return "avx2" in _cpu_info() and "bf16" not in _cpu_info()


def _max_loop_rows() -> int:
    """Up to so many rows, a loop over the weights beats the library, which repacks them."""
    return 4 if "avx512f" in _cpu_info() else 3


def matmul(x: Array, weight: Array | Quantized, tuned: bool) -> Array:
    """[rows, in] times [out, in]."""
    if isinstance(weight, Int8 | Int4) or weight.dtype != jnp.float32:
        return _narrow_matmul(x, weight, tuned)
    return _product(x, weight, tuned) if tuned else dot(x, weight)


def _product(x: Array, weight: Array | Quantized, tuned: bool) -> Array:
    if tuned and len(x) <= _max_loop_rows():
        return _loop(x, weight)
    if len(x) == 1:  # One row takes a path that converts the weights: 40 ms; two rows take 5.
        return _product(jnp.pad(x, ((0, 1), (0, 0))), weight, tuned)[:1]
    if isinstance(weight, Int8 | Int4):
        return _expanded_product(x, weight, tuned)
    if _weight_goes_left(len(x), weight):
        # Without the first barrier, the transpose of the product before this one is folded into
        # it, and that dot converts the weights: five times as slow in bfloat16.
        x = lax.optimization_barrier(narrowed(x, weight.dtype))
        return lax.optimization_barrier(einsum("oi,ri->or", weight, x, weight.dtype)).T
    if tuned and weight.dtype != jnp.float32 and len(x) >= _MANY_ROWS and emulates_bfloat16():
        return _widened_product(x, weight)
    return dot(narrowed(x, weight.dtype), weight)


def _weight_goes_left(rows: int, weight: Array) -> bool:
    narrow = weight.dtype != jnp.float32
    costly_to_repack = weight.size >= 1 << 16
    if emulates_bfloat16():
        # In float32 it saves a fifth at 128 rows, unless the matrix is too small for that to count.
        return rows <= (_MANY_ROWS if costly_to_repack and not narrow else _SOME_ROWS)
    # For a matrix as tall as a vocabulary, transposing the result costs more than it saves.
    return rows <= _SOME_ROWS and (narrow or costly_to_repack) and len(weight) < 1 << 16


def _expanded_product(x: Array, weight: Quantized, tuned: bool) -> Array:
    count, size = _blocks(weight, _BLOCK)
    dtype = jnp.float32 if emulates_bfloat16() else weight.dtype
    x = rounded(x, weight.dtype) if dtype == jnp.float32 else narrowed(x, dtype)
    # Without the barrier, all of a model's matrices of one block are expanded before the first use.
    x, weight = lax.optimization_barrier((x, weight))

    def fill(index: Array, out: Array) -> Array:
        block = _block(weight, index * size, size)
        if isinstance(block, Int8):
            part = _product(x, narrowed(block.codes, dtype), tuned) * block.scales[:, 0]
        else:
            part = _product(x, narrowed(block.dense(), dtype), tuned)
        return lax.dynamic_update_slice_in_dim(out, part, index * size, 1)

    return lax.fori_loop(0, count, fill, jnp.zeros((len(x), weight.shape[0]), jnp.float32))


def _widened_product(x: Array, weight: Array) -> Array:
    """Unrolled, in large blocks: for a slice in a loop, XLA converts the whole matrix."""
    _, size = _blocks(weight, 8 * _BLOCK)
    x = rounded(x, weight.dtype)
    parts: list[Array] = []
    for start in range(0, len(weight), size):
        # The barrier holds each conversion back until its turn, so they share one buffer.
        x, parts, weight = lax.optimization_barrier((x, parts, weight))
        block = lax.optimization_barrier(weight[start : start + size].astype(jnp.float32))
        parts.append(dot(x, block))
    return jnp.concatenate(parts, 1)


def _loop(x: Array, weight: Array | Quantized) -> Array:
    """Multiply and sum, which `Program`'s options fuse into one pass over the weights.

    The barriers keep the neighbouring operations out of that pass.
    """
    x = rounded(x, weight.dtype)
    if isinstance(weight, Int4):
        sums = _int4_sums(x, weight)
    else:
        sums = summed_dot(x.astype(weight.dtype) if x.shape[1] > _LONG_ROW else x, weight)
    return lax.optimization_barrier(sums).T


def _int4_sums(x: Array, weight: Int4) -> Array:
    """[out, rows]. One sum along a whole row vectorises: 1.8 ms on an AVX2 core, by groups 7."""

    def for_each_byte(of_groups: Array) -> Array:
        return of_groups.astype(jnp.float32).repeat(weight.codes.shape[-1], 1)[:, None]

    even, odd = lax.optimization_barrier((x[:, 0::2], x[:, 1::2]))
    # x86 has no vector shift of bytes: in 8 bits it takes 3 ms.
    codes = weight.codes.view(jnp.int8).astype(jnp.int32).reshape(len(weight.codes), 1, -1)
    low, high = (codes << 28) >> 28, codes >> 4
    zeros = 0 if weight.zeros is None else for_each_byte(weight.zeros)
    products = (low - zeros) * even + (high - zeros) * odd
    return (products * for_each_byte(weight.scales)).sum(-1)


def narrowed(values: Array, dtype: DTypeLike) -> Array:
    """`astype`, to float32 or bfloat16. XLA's own conversion takes three times as long."""
    if dtype == jnp.float32 or values.dtype == dtype:
        return values.astype(dtype)
    exact = values.astype(jnp.float32) if values.dtype == jnp.int8 else rounded(values, dtype)
    return (exact.view(jnp.uint32) >> 16).astype(jnp.uint16).view(dtype)


def _blocks(weight: Array | Quantized, values: int) -> tuple[int, int]:
    """How many blocks of how many rows. Slices are clamped, so the last may overlap another."""
    rows, columns = weight.shape
    count = -(-rows * columns // values)
    size = min(rows, -(-rows // (32 * count)) * 32)
    return -(-rows // size), size


def _block(weight: Quantized, start: Array, size: int) -> Quantized:
    return weight.map_rows(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size))


def _gradients(
    tuned: bool, saved: tuple[Array, Array | Quantized], out: Array
) -> tuple[Array, Array | None]:
    """JAX's own rule would multiply in float32, and keep every expanded block."""
    x, weight = saved
    if not isinstance(weight, Int8 | Int4):
        by_weight = einsum("ro,ri->oi", out, x, weight.dtype).astype(weight.dtype)
        return einsum("ro,oi->ri", out, weight, weight.dtype), by_weight
    count, size = _blocks(weight, _BLOCK)

    def add(index: Array, by_x: Array) -> Array:
        start = jnp.minimum(index * size, weight.shape[0] - size)
        fresh = start + jnp.arange(size) >= index * size
        part = jnp.where(fresh, lax.dynamic_slice_in_dim(out, start, size, 1), 0)
        return by_x + einsum("ro,oi->ri", part, _block(weight, start, size).dense(), weight.dtype)

    return lax.fori_loop(0, count, add, jnp.zeros_like(x)), None


_narrow_matmul = jax.custom_vjp(_product, nondiff_argnums=(2,))
_narrow_matmul.defvjp(
    lambda x, weight, tuned: (_product(x, weight, tuned), (x, weight)), _gradients
)
