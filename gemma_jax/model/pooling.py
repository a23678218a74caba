"""An embedding model's pass: several texts in each row, and the mean of each one's tokens."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gemma_jax import ops
from gemma_jax.config import ModelConfig
from gemma_jax.model.decoder import Inputs, decoder
from gemma_jax.model.layers import rms_norm
from gemma_jax.model.params import Params


class Packed(NamedTuple):
    """Texts one after another. Padding comes last in its row."""

    tokens: Int[Array, "rows time"]
    positions: Int[Array, "rows time"]  # From 0 in each text.
    texts: Int[Array, "rows time"]  # Which of its row's texts a token is in; -1 for padding.


def pooled(
    config: ModelConfig, params: Params, packed: Packed, max_texts: int
) -> Float[Array, "rows max_texts embedding"]:
    """Each text's vector, of no particular length."""
    real = packed.texts >= 0
    inputs = Inputs(packed.tokens, real, packed.positions, segment_ids=packed.texts)
    x, _ = decoder(config, params, inputs)
    sum_by_text = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=max_texts))
    sums = sum_by_text(rms_norm(config, x, params.final_norm), packed.texts)
    counts = sum_by_text(real.astype(jnp.float32), packed.texts)
    assert params.head is not None
    # The projection is linear, so it may follow the mean.
    return ops.current().matmul(sums / jnp.maximum(counts, 1)[..., None], params.head)
