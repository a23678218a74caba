"""The attention half of a block."""

from dataclasses import dataclass

import jax
from jax import Array

from gemma_jax.config import LayerKind, ModelConfig
from gemma_jax.model.cache import extend
from gemma_jax.model.layers import rms_norm, rotate
from gemma_jax.model.params import AttentionParams
from gemma_jax.ops import fused, tiled
from gemma_jax.ops.attention import KeyValues, attend
from gemma_jax.ops.matmul import matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span:
    """Where a chunk's tokens stand."""

    positions: Array  # int32 [batch, time]: the real tokens before each, or NOWHERE for padding.
    rotations: dict[LayerKind, tuple[Array, Array]]  # RoPE's cosines and sines.


def project(
    config: ModelConfig, kind: LayerKind, params: AttentionParams, x: Array, span: Span
) -> tuple[Array, KeyValues]:
    """Scaled queries [batch, time, heads, head_dim], and the chunk's own keys and values."""
    queries, keys, values = (
        matmul(x, weight).reshape(*x.shape[:2], -1, config.head_dim)
        for weight in (params.query, params.key, params.value)
    )
    queries = rotate(rms_norm(config, queries, params.query_norm), *span.rotations[kind])
    keys = rotate(rms_norm(config, keys, params.key_norm), *span.rotations[kind])
    own = KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2), span.positions)
    return queries * config.query_scalar**-0.5, own


@jax.named_scope("attention")
def attention(
    config: ModelConfig,
    kind: LayerKind,
    params: AttentionParams,
    x: Array,
    span: Span,
    cache: KeyValues | None,
) -> tuple[Array, KeyValues | None]:
    window = config.window_of(kind)
    queries, seen = project(config, kind, params, x, span)
    if cache is None:
        kernel = tiled.attend if tiled.chosen(x.shape[1]) else attend
    else:
        seen, cache = extend(cache, seen, window)
        if x.shape[1] >= fused.SHORTEST:  # Bound by arithmetic, so multiply as the weights do.
            queries = queries.astype(params.query.dtype)
        kernel = fused.attend if fused.chosen(x.shape[1]) else attend
    gathered = kernel(queries, span.positions, seen, window, config.attention_cap)
    return matmul(gathered.reshape(*x.shape[:2], -1), params.output), cache
