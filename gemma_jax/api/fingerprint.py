"""A checksum of a model's weights, so that a stopped run resumes only with the same model."""

import functools
import hashlib
import math

import jax
import jax.numpy as jnp

from gemma_jax.api.model import Model
from gemma_jax.ops.target import Program, Target


def weights_digest(model: Model) -> str:
    checksum = _checksum_program(model.target)
    sums = [checksum(leaf) for leaf in jax.tree.leaves(model.params)]
    return hashlib.sha256(str([int(each) for each in sums]).encode()).hexdigest()


@functools.cache
def _checksum_program(target: Target) -> Program:
    return Program(_checksum, target)


def _checksum(leaf: jax.Array) -> jax.Array:
    """A wrapping sum is exact in any order, so it is the same on any devices.

    Each value is hashed with its index first. A plain sum of the bits would miss rows that were
    swapped, and a matrix that was doubled or negated.
    """
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        leaf = jax.lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    bits = leaf.astype(jnp.uint32)
    for axis in range(leaf.ndim):
        stride = math.prod(leaf.shape[axis + 1 :]) * 0x9E3779B1 % 2**32
        bits += jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, axis) * jnp.uint32(stride)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x45D9F3B)
    return bits.sum(dtype=jnp.uint32)
