"""The decoder, top to bottom. Activations are float32, whatever the weights are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import ops
from gemma_jax.config import LayerKind, LayerSpec, ModelConfig
from gemma_jax.model.attention import AttentionMetadata, LayerKV, attention
from gemma_jax.model.cache import Cache
from gemma_jax.model.gemma4 import gated_input, layer_inputs, with_experts
from gemma_jax.model.hooks import NO_HOOKS, Hooks, LayerHooks, no_hook
from gemma_jax.model.layers import feed_forward, rms_norm, rotation, scaled_rows
from gemma_jax.model.params import LayerParams, Params
from gemma_jax.ops.attention import NO_POSITION, CacheRows, KeyValues, soft_cap
from gemma_jax.ops.weights import PRODUCT
from gemma_jax.sharding import by_rows

Hidden: TypeAlias = Float[Array, "batch time width"]


class Inputs(NamedTuple):
    tokens: Int[Array, "batch time"]
    mask: Bool[Array, "batch time"]  # True for real tokens.
    positions: Int[Array, "batch time"] | None = None  # They move RoPE, never the masks.
    rows: CacheRows | None = None  # None: row i of the chunk continues row i of the cache.
    # For packing: each run of equal ids is a text of its own. It can't go with a cache.
    segment_ids: Int[Array, "batch time"] | None = None


class Embedded(NamedTuple):
    """All that the layers need to know of the tokens."""

    x: Hidden
    metadata: AttentionMetadata
    layer_inputs: tuple[Float[Array, "batch time layer_input"], ...]  # Gemma 4's, one a layer.


class BlockInputs(NamedTuple):
    """The arrays that `block` takes."""

    layer: LayerParams
    x: Hidden
    metadata: AttentionMetadata
    kv: LayerKV
    layer_input: Float[Array, "batch time layer_input"] | None


RunBlock: TypeAlias = Callable[[int, LayerSpec, BlockInputs], tuple[Hidden, LayerKV]]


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
_recomputed_block = jax.checkpoint(jitted_block, static_argnums=(0, 1))
_block_keeping_products = jax.checkpoint(
    jitted_block,
    static_argnums=(0, 1),
    policy=jax.checkpoint_policies.save_only_these_names(PRODUCT),
)


@jax.custom_jvp
def _gradients_together(arrays: BlockInputs) -> BlockInputs:
    """The identity, but a block's weights get their gradients before the next block's begin.

    A GPU's compiler would put those off, and hold the activations of many blocks meanwhile.
    """
    return arrays


@functools.partial(_gradients_together.defjvp, symbolic_zeros=True)
def _tangents_together(
    primals: tuple[BlockInputs], tangents: tuple[BlockInputs]
) -> tuple[BlockInputs, BlockInputs]:
    leaves, structure = jax.tree.flatten(tangents[0])
    # A frozen weight has no tangent. In the barrier it would get one, and so a gradient.
    trained = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    for index, leaf in lax.optimization_barrier(trained).items():
        leaves[index] = leaf
    return primals[0], jax.tree.unflatten(structure, leaves)


def decoder(
    config: ModelConfig,
    params: Params,
    inputs: Inputs,
    cache: Cache | None = None,
    *,
    remat: int = 0,
    keep_products: bool = False,
    hooks: Hooks | None = None,
    run_block: RunBlock | None = None,
) -> tuple[Hidden, Cache | None]:
    """The last block's output, for `unembed`, and the updated cache.

    The first `remat` blocks are recomputed for the gradient. With `keep_products`, the others keep
    only their matrix products for it. `run_block`, if given, runs each block that has no hook.
    """

    def run(index: int, spec: LayerSpec, arrays: BlockInputs) -> tuple[Hidden, LayerKV]:
        hook = hooks.of_layer(index) if hooks else NO_HOOKS
        if hook.sites:
            return block(config, spec, *arrays, hook)
        if run_block:
            return run_block(index, spec, arrays)
        if index < remat:
            return _recomputed_block(config, spec, *_gradients_together(arrays))
        if keep_products:
            return _block_keeping_products(config, spec, *_gradients_together(arrays))
        return jitted_block(config, spec, *arrays)

    embedded, cache = embed_inputs(config, params, inputs, cache, hooks)
    x, entries = run_layers(config, params.layers, embedded, cache.layers if cache else (), run)
    return x, dataclasses.replace(cache, layers=entries) if cache else None


def run_layers(
    config: ModelConfig,
    layers: tuple[LayerParams, ...],
    embedded: Embedded,
    entries: tuple[KeyValues, ...],
    run_block: RunBlock,
) -> tuple[Hidden, tuple[KeyValues, ...]]:
    """The one loop over layers. It computes nothing itself, so the engine runs it untraced."""
    x, metadata, layer_inputs = embedded
    latest: dict[LayerKind, LayerKV] = {}
    written = []
    for index, (spec, layer) in enumerate(zip(config.layers, layers, strict=False)):
        kv = latest[spec.kind] if spec.shares_keys else LayerKV(entries[index] if entries else None)
        layer_input = layer_inputs[index] if layer_inputs else None
        x, kv = run_block(index, spec, BlockInputs(layer, x, metadata, kv, layer_input))
        if not spec.shares_keys:
            latest[spec.kind] = kv
            written.append(kv.entry)
    return x, tuple(filter(None, written))


def embed_inputs(
    config: ModelConfig, params: Params, inputs: Inputs, cache: Cache | None, hooks: Hooks | None
) -> tuple[Embedded, Cache | None]:
    """What comes before the first layer, and the cache with its rows' new lengths."""
    metadata, cache = _place_tokens(config, inputs, cache)
    x = (hooks or no_hook)("embedding", by_rows(embed(config, params, inputs.tokens)))
    if params.layer_inputs is None:
        return Embedded(x, metadata, ()), cache
    by_layer = layer_inputs(config, params.layer_inputs, inputs.tokens, x)
    return Embedded(x, metadata, tuple(jnp.unstack(by_layer, axis=2))), cache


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
    """RoPE's positions. They start again in each segment, and padding has -1."""
    positions = inputs.positions
    if positions is None:
        positions = _tokens_before(inputs.mask)
        if inputs.segment_ids is not None:
            positions -= lax.cummax(jnp.where(segment_starts(inputs), positions, 0), axis=1)
        if cache is not None:
            positions += (cache.length + cache.offset)[:, None]
    return jnp.where(inputs.mask, positions, -1)


def segment_starts(inputs: Inputs) -> Bool[Array, "batch time"]:
    """True at the first real token of each text."""
    previous = previous_real(inputs.mask)
    is_first = previous < 0
    if inputs.segment_ids is not None:
        is_first |= inputs.segment_ids != jnp.take_along_axis(inputs.segment_ids, previous, 1)
    return inputs.mask & is_first


def previous_real(mask: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
    """The index of the last real token before each place, or -1."""
    latest = lax.cummax(jnp.where(mask, jnp.arange(mask.shape[1]), -1), axis=1)
    return jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)


def last_real(x: Array, mask: Bool[Array, "batch time"]) -> Array:
    """Each row's last real token: [batch, 1, ...] from [batch, time, ...]."""
    last = jnp.where(mask, jnp.arange(mask.shape[1]), 0).max(1)
    return jax.vmap(lambda row, index: row[index])(x, last)[:, None]


def _tokens_before(mask: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
    return jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1


def _place_tokens(
    config: ModelConfig, inputs: Inputs, cache: Cache | None
) -> tuple[AttentionMetadata, Cache | None]:
    """Give each real token its position, counting on from the cache, and update the lengths."""
    mask, time = inputs.mask, inputs.mask.shape[1]
    rope_positions = positions_of(inputs, cache)
    counted = _tokens_before(mask)
    if cache is not None:
        counted += cache.length[:, None]
        cache = dataclasses.replace(cache, length=counted[:, -1] + 1)
    if cache is not None and inputs.positions is not None:
        ahead = last_real(rope_positions - counted, mask)[:, 0]
        cache = dataclasses.replace(cache, offset=jnp.where(mask.any(1), ahead, cache.offset))
    max_window = None
    if inputs.segment_ids is not None:
        # For the masks, texts stand so far apart that a window as long as the row separates them.
        counted += time * (jnp.cumsum(segment_starts(inputs), axis=1, dtype=jnp.int32) - 1)
        max_window = time
    kinds = {spec.kind: spec for spec in config.layers}
    metadata = AttentionMetadata(
        positions=jnp.where(mask, counted, NO_POSITION),
        rotations={kind: rotation(spec, rope_positions) for kind, spec in kinds.items()},
        rows=inputs.rows,
        max_length=cache.max_length if cache else time,
        max_window=max_window,
    )
    return metadata, cache
