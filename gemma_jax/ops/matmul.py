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
    if where.platform != "cpu" or where.mesh is not None:
        return dot(x, weight)
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return cpu.matmul(rows, weight, where.tuned).reshape(*x.shape[:-1], -1)
