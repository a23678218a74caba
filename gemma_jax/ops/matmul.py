"""The one matmul, for every kind of weight and every backend."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from gemma_jax.ops import cpu, target
from gemma_jax.ops.dot import dot
from gemma_jax.ops.weights import Int4, LowRank, Weight


def matmul(x: Array, weight: Weight) -> Array:
    """`x @ weight.T` in float32: [..., in] times [out, in]."""
    if isinstance(weight, LowRank):
        return matmul(x, weight.base) + weight.scale * matmul(matmul(x, weight.a), weight.b)
    if isinstance(weight, Int4) and weight.order is not None:
        return matmul(x[..., weight.order], dataclasses.replace(weight, order=None))
    where = target.current()
    if where.platform == "cpu" and where.mesh is None:
        product = cpu.matmul(_rows(x), weight, where.tuned)
    elif where.platform == "tpu" and isinstance(weight, Int4) and weight.dtype == jnp.bfloat16:
        from gemma_jax.ops import tpu_int4

        product = tpu_int4.matmul(_rows(x), weight, where.mesh)
    else:
        return dot(x, weight)
    return product.reshape(*x.shape[:-1], -1)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).astype(jnp.float32)
