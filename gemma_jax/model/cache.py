"""The key/value cache: a pytree of fixed shape, with a ring in each local layer.

A token's position here is the number of real tokens before it in its row. It goes in slot
`position % slots`, and each slot records the position that it holds, from which masks are made.
"""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gemma_jax import sharding
from gemma_jax.config import LayerKind, ModelConfig
from gemma_jax.errors import whole_number
from gemma_jax.model.params import float_dtype
from gemma_jax.ops import target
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

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        return f"<Cache of {len(self.layers)} layers for {self.max_length:,} tokens a row>"


def init_cache(
    config: ModelConfig,
    batch_size: int,
    max_length: int,
    dtype: Any = jnp.float32,
    *,
    mesh: Any = None,
) -> Cache:
    """An empty cache for `max_length` real tokens a row, in float32, bfloat16 or int8.

    `mesh` is the one that the model was loaded with.
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    max_length = whole_number("max_length", max_length, 1)
    if mesh := sharding.resolve_mesh(mesh, config):
        make = functools.partial(init_cache, config, batch_size, max_length, dtype)
        return jax.jit(make, out_shardings=sharding.cache_sharding(jax.eval_shape(make), mesh))()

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

    if slot.size == 1 and target.current().platform == "cpu":
        # A CPU turns a scatter of one update into a slice update, and then copies the whole cache.
        slot = jnp.pad(slot, ((0, 0), (0, 1)), constant_values=slots)
        chunk = jax.tree.map(lambda leaf: leaf.repeat(2, _slot_axis(leaf)), chunk)

    def put(old: Array, new: Array) -> Array:
        # Rows and heads are indexed too: with a slice across them, a TPU copies the whole cache.
        rows = jnp.arange(len(old))[:, None]
        if old.ndim == 2:
            return old.at[rows, slot].set(new, mode="drop")
        heads = jnp.arange(old.shape[1])[:, None]
        return old.at[rows[:, None], heads, slot[:, None]].set(new, mode="drop")

    return jax.tree.map(put, held, chunk)
