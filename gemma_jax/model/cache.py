"""The key/value cache: a pytree of fixed shape, with a ring in each local layer.

A token's position here is the number of real tokens before it in its row. It goes in slot
`position % slots`, and each slot records the position that it holds, from which masks are made.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gemma_jax.config import LayerKind, ModelConfig
from gemma_jax.errors import whole_number
from gemma_jax.model.params import float_dtype
from gemma_jax.ops.attention import NOWHERE, KeyValues
from gemma_jax.ops.weights import Int8

# Slots that a ring has beyond its window: how far a row can go back without a new prefill.
SPARE_SLOTS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Cache:
    layers: tuple[KeyValues, ...]
    length: Array  # int32 [batch]: the real tokens seen so far.
    offset: Array  # int32 [batch]: how far explicit RoPE positions are ahead of `length`.
    max_length: int = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"<Cache of {len(self.layers)} layers for {self.max_length:,} tokens a row>"


def init_cache(
    config: ModelConfig, batch_size: int, max_length: int, dtype: Any = jnp.float32
) -> Cache:
    """An empty cache for `max_length` real tokens a row, in float32, bfloat16 or int8."""
    batch_size = whole_number("batch_size", batch_size, 1)
    max_length = whole_number("max_length", max_length, 1)

    def store(slots: int) -> Array | Int8:
        shape = (batch_size, config.num_kv_heads, slots, config.head_dim)
        if dtype not in ("int8", jnp.int8):
            return jnp.zeros(shape, float_dtype(dtype))
        scales = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return Int8(jnp.zeros(shape, jnp.int8), scales, jnp.dtype(jnp.bfloat16))

    def layer(kind: LayerKind) -> KeyValues:
        slots = slot_count(config.window_of(kind), max_length)
        positions = jnp.full((batch_size, slots), NOWHERE, jnp.int32)
        return KeyValues(store(slots), store(slots), positions)

    length, offset = (jnp.zeros(batch_size, jnp.int32) for _ in range(2))
    return Cache(tuple(map(layer, config.layer_kinds)), length, offset, max_length)


def slot_count(window: int | None, max_length: int) -> int:
    return max_length if window is None else min(max_length, window + SPARE_SLOTS)


def extend(held: KeyValues, chunk: KeyValues, window: int | None) -> tuple[KeyValues, KeyValues]:
    """What the chunk's queries attend to, and the layer's cache with the chunk written in."""
    chunk = KeyValues(
        _like(held.keys, chunk.keys), _like(held.values, chunk.values), chunk.positions
    )
    written = _write(held, chunk)
    slots, time = held.positions.shape[1], chunk.positions.shape[1]
    if window is None or slots < window + SPARE_SLOTS or time <= SPARE_SLOTS + 1:
        return written, written
    # The write destroys keys that the chunk's first queries need, so they see the old ring.
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new], _slot_axis(old)), held, chunk)
    return both, written


def rewind(cache: Cache, length: Array) -> Cache:
    """Forget each row's tokens from `length` on. A ring that has wrapped allows `SPARE_SLOTS`."""

    def forget(layer: KeyValues) -> KeyValues:
        positions = jnp.where(layer.positions < length[:, None], layer.positions, NOWHERE)
        return dataclasses.replace(layer, positions=positions)

    return dataclasses.replace(cache, layers=tuple(map(forget, cache.layers)), length=length)


def resize(config: ModelConfig, cache: Cache, max_length: int) -> Cache:
    """The same tokens, which must fit, in another size. Only a full-sized ring wraps: none move."""

    def fit(kind: LayerKind, layer: KeyValues) -> KeyValues:
        extra = slot_count(config.window_of(kind), max_length) - layer.positions.shape[1]

        def pad(leaf: Array) -> Array:
            widths = [(0, extra * (axis == _slot_axis(leaf)), 0) for axis in range(leaf.ndim)]
            return jax.lax.pad(
                leaf, jnp.array(NOWHERE if leaf.ndim == 2 else 0, leaf.dtype), widths
            )

        return jax.tree.map(pad, layer)

    layers = tuple(map(fit, config.layer_kinds, cache.layers))
    return dataclasses.replace(cache, layers=layers, max_length=max_length)


def _slot_axis(leaf: Array) -> int:
    return 1 if leaf.ndim == 2 else 2


def _like(stored: Array | Int8, new: Any) -> Array | Int8:
    if not isinstance(stored, Int8):
        return new.astype(stored.dtype)
    scales = (jnp.abs(new).max(-1, keepdims=True) / 127).astype(stored.scales.dtype)
    codes = jnp.round(new / jnp.where(scales == 0, 1, scales)).clip(-127, 127)
    return Int8(codes.astype(jnp.int8), scales, stored.dtype)


def _write(held: KeyValues, chunk: KeyValues) -> KeyValues:
    slots = held.positions.shape[1]
    real = chunk.positions != NOWHERE
    newest = jnp.where(real, chunk.positions, -1).max(1, keepdims=True)
    # Padding, and tokens that later ones in the chunk would overwrite, go out of range.
    slot = jnp.where(real & (chunk.positions > newest - slots), chunk.positions % slots, slots)

    def put(old: Array, new: Array, slot: Array) -> Array:
        return old.at[slot].set(new, mode="drop")

    # Mapped over rows and heads: with a slice across the heads, a TPU copies the whole cache.
    each_row, each_head = jax.vmap(put), jax.vmap(jax.vmap(put, (0, 0, None)))
    return jax.tree.map(
        lambda old, new: (each_row if old.ndim == 2 else each_head)(old, new, slot), held, chunk
    )
