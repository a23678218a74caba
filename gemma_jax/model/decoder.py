"""The decoder, top to bottom. Activations are float32, whatever the weights are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import ops
from gemma_jax.config import LayerKind, LayerSpec, ModelConfig
from gemma_jax.model.attention import AttentionMetadata, LayerKV, attention
from gemma_jax.model.cache import Cache
from gemma_jax.model.gemma4 import gated_input, layer_inputs, with_experts
from gemma_jax.model.hooks import NO_HOOKS, Hooks, LayerHooks, no_hook
from gemma_jax.model.layers import feed_forward, rms_norm, rotation, scaled_rows
from gemma_jax.model.params import LayerParams, Params
from gemma_jax.ops.attention import NOWHERE, CacheRows, soft_cap
from gemma_jax.sharding import by_rows

Hidden: TypeAlias = Float[Array, "batch time width"]
RunBlock: TypeAlias = Callable[
    [ModelConfig, LayerSpec, LayerParams, Hidden, AttentionMetadata, LayerKV, Array | None],
    tuple[Hidden, LayerKV],
]


class Inputs(NamedTuple):
    tokens: Int[Array, "batch time"]
    mask: Bool[Array, "batch time"]  # True for real tokens.
    positions: Int[Array, "batch time"] | None = None  # They move RoPE, never the masks.
    rows: CacheRows | None = None  # None: row i of the chunk continues row i of the cache.


def block(
    config: ModelConfig,
    spec: LayerSpec,
    layer: LayerParams,
    x: Hidden,
    metadata: AttentionMetadata,
    kv: LayerKV,
    layer_input: Float[Array, "batch time layer_input"] | None,
    hook: LayerHooks = NO_HOOKS,
) -> tuple[Hidden, LayerKV]:
    """Gemma 2's block. Each `if` is a part that only Gemma 4 has."""
    norm = functools.partial(rms_norm, config)
    normed = norm(x, layer.pre_attention_norm)
    attended, kv = attention(config, spec, layer.attention, normed, metadata, kv, hook)
    x += hook("attention.output", norm(by_rows(attended), layer.post_attention_norm))

    fed = by_rows(feed_forward(config, layer.mlp, norm(x, layer.pre_mlp_norm), hook))
    if layer.experts is not None:
        fed = with_experts(config, layer.experts, x, fed)
    x += hook("mlp.output", norm(fed, layer.post_mlp_norm))

    if layer.layer_input is not None and layer_input is not None:
        x += gated_input(config, layer.layer_input, x, layer_input)
    if layer.output_scale is not None:
        x *= layer.output_scale
    return hook("output", x), kv


jitted_block = jax.jit(block, static_argnums=(0, 1))  # Traced once for each kind, not each layer.


def decoder(
    config: ModelConfig,
    params: Params,
    inputs: Inputs,
    cache: Cache | None = None,
    *,
    run_block: RunBlock = jitted_block,
    hooks: Hooks | None = None,
) -> tuple[Hidden, Cache | None]:
    """The last block's output, for `unembed`. `run_block` runs each layer that has no tap."""
    metadata, cache = place_tokens(config, inputs, cache)
    entries = iter(cache.layers if cache else ())
    latest: dict[LayerKind, LayerKV] = {}
    written = []

    x = (hooks or no_hook)("embedding", by_rows(embed(config, params, inputs.tokens)))
    by_layer = None
    if params.layer_inputs is not None:
        by_layer = layer_inputs(config, params.layer_inputs, inputs.tokens, x)
    for index, (spec, layer) in enumerate(zip(config.layers, params.layers, strict=True)):
        kv = latest[spec.kind] if spec.shares_keys else LayerKV(next(entries, None))
        layer_input = None if by_layer is None else by_layer[:, :, index]
        hook = hooks.of_layer(index) if hooks else NO_HOOKS
        run = functools.partial(block, hook=hook) if hook.sites else run_block
        x, kv = run(config, spec, layer, x, metadata, kv, layer_input)
        if not spec.shares_keys:
            latest[spec.kind] = kv
            written.append(kv.entry)

    if cache is None:
        return x, None
    return x, dataclasses.replace(cache, layers=tuple(filter(None, written)))


def embed(config: ModelConfig, params: Params, tokens: Int[Array, "batch time"]) -> Hidden:
    return scaled_rows(params.embedding, tokens, config.width if config.scale_embedding else 1)


@jax.named_scope("head")
def unembed(
    config: ModelConfig, params: Params, x: Float[Array, "*batch width"], hooks: Hooks | None = None
) -> Float[Array, "*batch vocab"]:
    head = params.embedding if params.head is None else params.head
    hook = hooks or no_hook
    logits = ops.current().matmul(hook("final_norm", rms_norm(config, x, params.final_norm)), head)
    return hook("logits", by_rows(soft_cap(logits, config.logit_cap)))


def positions_of(inputs: Inputs, cache: Cache | None) -> Int[Array, "batch time"]:
    """RoPE's positions. Padding has -1."""
    positions = inputs.positions
    if positions is None:
        positions = jnp.cumsum(inputs.mask, axis=1, dtype=jnp.int32) - 1
        positions += 0 if cache is None else (cache.length + cache.offset)[:, None]
    return jnp.where(inputs.mask, positions, -1)


def place_tokens(
    config: ModelConfig, inputs: Inputs, cache: Cache | None
) -> tuple[AttentionMetadata, Cache | None]:
    """Count the real tokens on from the cache."""
    mask, positions = inputs.mask, inputs.positions
    counted = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
    if cache is not None:
        counted += cache.length[:, None]
        cache = dataclasses.replace(cache, length=counted[:, -1] + 1)
    if positions is None:
        positions = counted if cache is None else counted + cache.offset[:, None]
    elif cache is not None:
        ahead = last_real(positions - counted, mask)[:, 0]
        cache = dataclasses.replace(cache, offset=jnp.where(mask.any(1), ahead, cache.offset))
    kinds = {spec.kind: spec for spec in config.layers}
    rotations = {kind: rotation(spec, positions) for kind, spec in kinds.items()}
    longest = cache.max_length if cache else mask.shape[1]
    return AttentionMetadata(
        jnp.where(mask, counted, NOWHERE), rotations, inputs.rows, longest
    ), cache


def last_real(x: Array, mask: Bool[Array, "batch time"]) -> Array:
    """[batch, 1, ...] from [batch, time, ...], wherever the padding is."""
    last = jnp.where(mask, jnp.arange(mask.shape[1]), 0).max(1)
    return jax.vmap(lambda row, index: row[index])(x, last)[:, None]
