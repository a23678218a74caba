"""What a stopped run records of its weights and options, so that it resumes only with the same.

Release 0.1.0 recorded every option that it had. Any other counts only where it differs from its
default, so adding one leaves the records of earlier runs true.
"""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from gemma_jax.api.model import Model
from gemma_jax.ops.target import Program, Target

# By class name. These lists never change.
_FIELDS_OF_VERSION_1 = {
    "ModelConfig": """
        family vocab_size width mlp_width num_heads num_kv_heads head_dim layer_kinds context_length
        query_scalar window attention_cap logit_cap global_rope local_rope norm_epsilon norm_offset
        post_norms query_key_norms scale_embedding activation tied_head
    """,
    "Rope": "base factor ramp",
    "GenerationOptions": """
        max_new_tokens temperature top_k top_p min_p repetition_penalty stop ignore_eos seed
        num_beams length_penalty top_logprobs num_return draft
    """,
    "TrainingOptions": """
        steps epochs batch_size accumulate max_length chat seed full rank alpha modules
        learning_rate schedule warmup_steps weight_decay max_grad_norm remat eval_every
        eval_max_new_tokens save_every format resume overwrite progress
    """,
    "Prompter": "template chat system escapes",
}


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


def recorded(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that a run records, with those of any dataclass inside it."""
    always = _FIELDS_OF_VERSION_1.get(type(settings).__name__, "").split()
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name in always or value != _default(field):
            values[field.name] = recorded(value) if dataclasses.is_dataclass(value) else value
    return values


def _default(field: dataclasses.Field[Any]) -> object:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()
