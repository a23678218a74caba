"""The decoder, top to bottom. `x` is always float32 [batch, time, width]."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_jax.config import LayerKind, ModelConfig
from gemma_jax.model.attention import Span, attention
from gemma_jax.model.cache import Cache
from gemma_jax.model.layers import feed_forward, rms_norm, rotation
from gemma_jax.model.params import LayerParams, Params
from gemma_jax.ops.attention import NOWHERE, KeyValues, soft_cap
from gemma_jax.ops.matmul import matmul
from gemma_jax.ops.weights import take_rows
from gemma_jax.sharding import by_rows


def decoder(
    config: ModelConfig,
    params: Params,
    tokens: Array,
    mask: Array,
    cache: Cache | None = None,
    positions: Array | None = None,
) -> tuple[Array, Cache | None]:
    """The last block's output, for `unembed`."""
    span, cache = locate(config, mask, cache, positions)
    held: list[Any] = list(cache.layers) if cache else [None] * config.num_layers

    x = by_rows(embed(config, params, tokens))
    for index, (kind, layer) in enumerate(zip(config.layer_kinds, params.layers, strict=True)):
        x, held[index] = block(config, kind, layer, x, span, held[index])
    return x, cache and dataclasses.replace(cache, layers=tuple(held))


def embed(config: ModelConfig, params: Params, tokens: Array) -> Array:
    x = take_rows(params.embedding, tokens)
    if not config.scale_embedding:
        return x
    # Gemma rounds sqrt(width) to the model's dtype; the weights were trained that way.
    return x * float(np.asarray(math.sqrt(config.width), params.embedding.dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for each kind, not each layer.
def block(
    config: ModelConfig,
    kind: LayerKind,
    layer: LayerParams,
    x: Array,
    span: Span,
    cache: KeyValues | None,
) -> tuple[Array, KeyValues | None]:
    norm = functools.partial(rms_norm, config)
    normed = norm(x, layer.pre_attention_norm)
    attended, cache = attention(config, kind, layer.attention, normed, span, cache)
    x += norm(by_rows(attended), layer.post_attention_norm)
    fed = feed_forward(config, layer.mlp, norm(x, layer.pre_mlp_norm))
    return x + norm(by_rows(fed), layer.post_mlp_norm), cache


@jax.named_scope("head")
def unembed(config: ModelConfig, params: Params, x: Array) -> Array:
    """Logits for any [..., width]."""
    head = params.embedding if params.head is None else params.head
    logits = matmul(rms_norm(config, x, params.final_norm), head)
    return by_rows(soft_cap(logits, config.logit_cap))


def locate(
    config: ModelConfig, mask: Array, cache: Cache | None = None, positions: Array | None = None
) -> tuple[Span, Cache | None]:
    """Count the real tokens on from the cache. Explicit `positions` move RoPE, never the masks."""
    counted = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
    if cache is not None:
        counted += cache.length[:, None]
        cache = dataclasses.replace(cache, length=counted[:, -1] + 1)
    if positions is None:
        positions = counted if cache is None else counted + cache.offset[:, None]
    elif cache is not None:
        offset = jnp.where(mask.any(1), last_real(positions - counted, mask)[:, 0], cache.offset)
        cache = dataclasses.replace(cache, offset=offset)
    rotations = {
        kind: rotation(config.rope_of(kind), config.head_dim, positions)
        for kind in sorted(set(config.layer_kinds))
    }
    return Span(jnp.where(mask, counted, NOWHERE), rotations), cache


def last_real(x: Array, mask: Array) -> Array:
    """[batch, 1, ...] from [batch, time, ...], wherever the padding is."""
    last = jnp.where(mask, jnp.arange(mask.shape[1]), 0).max(1)
    return jax.vmap(lambda row, index: row[index])(x, last)[:, None]
