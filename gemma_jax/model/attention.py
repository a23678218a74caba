"""The attention half of a block."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gemma_jax import ops
from gemma_jax.config import LayerKind, LayerSpec, ModelConfig
from gemma_jax.model.cache import extend, in_order
from gemma_jax.model.hooks import LayerHooks
from gemma_jax.model.layers import Rotation, normalized, rms_norm, rotate
from gemma_jax.model.params import AttentionParams
from gemma_jax.ops import portable
from gemma_jax.ops.attention import CacheRows, KeyValues, Queries, visible
from gemma_jax.ops.weights import Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """The positions of a chunk's tokens, for the masks and for RoPE."""

    positions: Int[Array, "batch time"]  # The real tokens before each, or NO_POSITION for padding.
    rotations: dict[LayerKind, Rotation]
    rows: CacheRows | None
    max_length: int = field(metadata={"static": True})  # The most tokens that a row can have.
    max_window: int | None = field(metadata={"static": True})  # It keeps packed texts apart.


class LayerKV(NamedTuple):
    """A layer's keys and values. A layer that shares keys gets what their source layer returned."""

    entry: KeyValues | None = None  # The layer's part of the cache, if there is a cache.
    seen: KeyValues | None = None  # What the chunk attends to. `entry` may have lost part of it.
    rows: CacheRows | None = None  # Which rows of `seen` are the chunk's.


@jax.named_scope("attention")
def attention(
    config: ModelConfig,
    spec: LayerSpec,
    params: AttentionParams,
    x: Float[Array, "batch time width"],
    metadata: AttentionMetadata,
    kv: LayerKV,
    hook: LayerHooks,
) -> tuple[Float[Array, "batch time width"], LayerKV]:
    queries = _queries(config, spec, params, x, metadata)
    if not spec.shares_keys:
        own = _keys_and_values(config, spec, params, x, metadata)
        if kv.entry is None:
            kv = LayerKV(seen=own)
        else:
            kv = LayerKV(*extend(kv.entry, own, spec.window, metadata.rows))
    if "attention.weights" in hook.sites:
        gathered = _attend_with_weights(queries, kv, metadata.max_length, hook)
    else:
        gathered = _attend(queries, kv)
    gathered = hook("attention.heads", gathered)
    return ops.current().matmul(gathered.reshape(*x.shape[:2], -1), params.output), kv


def _queries(
    config: ModelConfig,
    spec: LayerSpec,
    params: AttentionParams,
    x: Float[Array, "batch time width"],
    metadata: AttentionMetadata,
) -> Queries:
    queries = rms_norm(config, _heads(spec, x, params.query), params.query_norm)
    queries = rotate(queries, metadata.rotations[spec.kind]) * config.query_scalar**-0.5
    bidirectional = config.embedding_size is not None
    cap, dtype = config.attention_cap, params.query.dtype
    window = min(filter(None, (spec.window, metadata.max_window)), default=None)
    return Queries(queries, metadata.positions, window, cap, dtype, bidirectional)


def _keys_and_values(
    config: ModelConfig,
    spec: LayerSpec,
    params: AttentionParams,
    x: Float[Array, "batch time width"],
    metadata: AttentionMetadata,
) -> KeyValues:
    assert params.key is not None
    keys = _heads(spec, x, params.key)
    values = keys if params.value is None else _heads(spec, x, params.value)
    keys = rotate(rms_norm(config, keys, params.key_norm), metadata.rotations[spec.kind])
    if config.value_norms:
        values = normalized(config, values)
    return KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2), metadata.positions)


def _heads(spec: LayerSpec, x: Array, weight: Weight) -> Float[Array, "batch time heads head_dim"]:
    return ops.current().matmul(x, weight).reshape(*x.shape[:2], -1, spec.head_dim)


def _attend(queries: Queries, kv: LayerKV) -> Float[Array, "batch time heads head_dim"]:
    assert kv.seen is not None
    if kv.entry is not None:
        return ops.current().attend_cache(queries, kv.seen, kv.rows)
    if queries.bidirectional:
        return ops.current().attend_bidirectional(queries, kv.seen)
    return ops.current().attend(queries, kv.seen)


def _attend_with_weights(
    queries: Queries, kv: LayerKV, max_length: int, hook: LayerHooks
) -> Float[Array, "batch time heads head_dim"]:
    """Attention whose weights a hook can see. It uses no kernel, since those never hold them."""
    assert kv.seen is not None
    seen = kv.seen.take(kv.rows.index) if kv.rows else kv.seen
    if kv.entry is not None:
        seen = in_order(seen, max_length)
    weights = portable.attention_weights(queries, seen, jnp.float32)
    by_head = weights.reshape(len(weights), -1, queries.time, seen.slots)
    by_head = hook("attention.weights", by_head)
    if kv.entry is not None:  # No edit may reach what an earlier user of the row left there.
        in_sight = visible(queries.positions, seen.positions, queries.window)
        by_head = jnp.where(in_sight[:, None], by_head, 0)
    return portable.gather(by_head.reshape(weights.shape), queries, seen, jnp.float32)
