"""`x @ weight.T` as one dot, into which an accelerator's compiler fuses any conversion."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gemma_jax.ops.weights import Int4, Int8, Quantized


def einsum(pattern: str, left: Array, right: Array, dtype: Any) -> Array:
    """Multiply in `dtype` and add in float32. float32 means full precision on accelerators too."""
    precision = "highest" if dtype == jnp.float32 else None
    left, right = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(pattern, left, right, precision=precision, preferred_element_type=jnp.float32)


def dot(x: Array, weight: Array | Quantized) -> Array:
    """The columns of `x` are in the weight's stored order."""
    if isinstance(weight, Int8):
        return einsum("...i,oi->...o", x, weight.codes, weight.dtype) * weight.scales[:, 0]
    if isinstance(weight, Int4):
        weight = weight.grouped(weight.dtype).reshape(weight.shape)
    return einsum("...i,oi->...o", x, weight, weight.dtype)
