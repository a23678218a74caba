"""An embedding model's pass: several texts in each row, and the mean of each one's tokens."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gemma_jax import ops
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.model.attention import AttentionMetadata, LayerKV
from gemma_jax.model.decoder import Hidden, Inputs, decoder, jitted_block
from gemma_jax.model.layers import rms_norm
from gemma_jax.model.params import LayerParams, Params
from gemma_jax.ops.attention import NOWHERE


class Packed(NamedTuple):
    """Texts one after another. Padding comes last in its row."""

    tokens: Int[Array, "rows time"]
    positions: Int[Array, "rows time"]  # From 0 in each text.
    texts: Int[Array, "rows time"]  # Which of its row's texts a token is in; -1 for padding.


def pooled(
    config: ModelConfig, params: Params, packed: Packed, max_texts: int
) -> Float[Array, "rows max_texts embedding"]:
    """Each text's vector, of no particular length."""
    real, time = packed.texts >= 0, packed.texts.shape[1]
    # For the masks, texts stand so far apart that a window as long as the row keeps them separate.
    apart = jnp.where(real, packed.texts * time + jnp.arange(time), NOWHERE)

    def run_block(
        config: ModelConfig,
        spec: LayerSpec,
        layer: LayerParams,
        x: Hidden,
        metadata: AttentionMetadata,
        kv: LayerKV,
        layer_input: Array | None,
    ) -> tuple[Hidden, LayerKV]:
        spec = dataclasses.replace(spec, window=min(spec.window or time, time))
        metadata = dataclasses.replace(metadata, positions=apart)
        return jitted_block(config, spec, layer, x, metadata, kv, layer_input)

    inputs = Inputs(packed.tokens, real, packed.positions)
    x, _ = decoder(config, params, inputs, run_block=run_block)
    sum_by_text = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=max_texts))
    sums = sum_by_text(rms_norm(config, x, params.final_norm), packed.texts)
    counts = sum_by_text(real.astype(jnp.float32), packed.texts)
    assert params.head is not None
    # The projection is linear, so it may follow the mean.
    return ops.current().matmul(sums / jnp.maximum(counts, 1)[..., None], params.head)
