"""The KV cache: a pytree of fixed shape. A sliding-window layer's is a ring buffer.

A token's position here is the number of real tokens before it in its row. It goes in slot
`position % slots`, and each slot records the position that it holds, from which masks are made.
So a row goes back, or starts again, just by being given a smaller length: what it held beyond that
lies in the future, and is overwritten before any query gets there.
"""

import dataclasses
import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from gemma_jax import ops, sharding
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.errors import whole_number
from gemma_jax.model.params import float_dtype
from gemma_jax.ops.attention import NO_POSITION, CacheRows, KeyValues, slot_axis
from gemma_jax.ops.weights import Int8

# The fewest slots beyond a sliding window: how far a row can roll back with no prefill.
SPARE_SLOTS = 16
_ALIGNMENT = 128  # The kernels take whole blocks, and a GPU copies a ring of 4,112 to pad it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Cache:
    """The keys and values of a batch, as a pytree. `init_cache` and `sample` make one.

    Attributes:
        length: The number of real tokens that each row holds.
        max_length: The number of tokens that a row has room for.

    Example:
        >>> cache = gj.init_cache(model.config, batch_size=1, max_length=16)
        >>> _, cache = gj.forward(model.config, model.params, [model.encode("one")], cache=cache)
        >>> cache.length.tolist()
        [2]
    """

    layers: tuple[KeyValues, ...]  # One for each of `config.cached_layers`.
    length: Int[Array, "batch"]  # The real tokens seen so far.
    offset: Int[Array, "batch"]  # How far explicit RoPE positions are ahead of `length`.
    max_length: int = field(metadata={"static": True})
    grows: bool = field(default=False, metadata={"static": True})  # Whether `sample` made it.

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        return f"<Cache of {len(self.layers)} layers for {self.max_length:,} tokens a row>"


def init_cache(
    config: ModelConfig,
    batch_size: int,
    max_length: int,
    dtype: DTypeLike = jnp.float32,
    *,
    mesh: Mesh | str | None = None,
) -> Cache:
    """Make an empty KV cache of fixed shape, for `forward`, `trace` or `sample`.

    Args:
        config: The model's config.
        batch_size: The number of rows.
        max_length: The number of real tokens that a row can hold. Padding takes no room.
        dtype: float32, bfloat16 or int8.
        mesh: The mesh that the model was loaded with, if any.

    Example:
        >>> gj.init_cache(model.config, batch_size=2, max_length=64, dtype="bfloat16")
        <Cache of 3 layers for 64 tokens a row>
    """
    config.check_generates("A cache")
    batch_size = whole_number("batch_size", batch_size, 1)
    max_length = whole_number("max_length", max_length, 1)
    if devices := sharding.resolve_mesh(mesh, config):
        make = functools.partial(init_cache, config, batch_size, max_length, dtype)
        with jax.set_mesh(devices):  # The caller's own may have explicit axes.
            shardings = sharding.cache_sharding(jax.eval_shape(make), devices)
            return jax.jit(make, out_shardings=shardings)()

    layers = tuple(
        empty_entry(spec, batch_size, max_length, dtype) for spec in config.cached_layers
    )
    length, offset = (jnp.zeros(batch_size, jnp.int32) for _ in range(2))
    return Cache(layers, length, offset, max_length)


def empty_entry(spec: LayerSpec, batch_size: int, max_length: int, dtype: DTypeLike) -> KeyValues:
    """One layer's part of a cache."""
    shape = entry_shape(spec, batch_size, max_length)

    def store() -> Array | Int8:
        if dtype not in ("int8", jnp.int8):
            return jnp.zeros(shape, float_dtype(dtype))
        scales = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return Int8(jnp.zeros(shape, jnp.int8), scales, jnp.dtype(jnp.bfloat16))

    return KeyValues(store(), store(), jnp.full((batch_size, shape[2]), NO_POSITION, jnp.int32))


def lengthened(config: ModelConfig, cache: Cache, max_length: int) -> Cache:
    """Make room for more tokens. An entry that gains slots hasn't wrapped, so no key moves."""

    def lengthen(spec: LayerSpec, entry: KeyValues) -> KeyValues:
        added = entry_shape(spec, 1, max_length)[2] - entry.slots

        def padded(leaf: Array) -> Array:
            widths = [(0, added if axis == slot_axis(leaf) else 0) for axis in range(leaf.ndim)]
            return jnp.pad(leaf, widths, constant_values=NO_POSITION if leaf.ndim == 2 else 0)

        return jax.tree.map(padded, entry)

    layers = tuple(map(lengthen, config.cached_layers, cache.layers))
    return dataclasses.replace(cache, layers=layers, max_length=max_length)


def ring_slots(window: int) -> int:
    slots = window + SPARE_SLOTS
    return slots if window < _ALIGNMENT else slots + -slots % _ALIGNMENT


def entry_shape(spec: LayerSpec, batch_size: int, max_length: int) -> tuple[int, int, int, int]:
    """The shape of one layer's keys, and of its values."""
    slots = max_length if spec.window is None else min(max_length, ring_slots(spec.window))
    return batch_size, spec.num_kv_heads, slots, spec.head_dim


def extend(
    held: KeyValues, chunk: KeyValues, window: int | None, rows: CacheRows | None
) -> tuple[KeyValues, KeyValues, CacheRows | None]:
    """Write a chunk. Returns the new entry, what the chunk attends to, and its rows in that."""
    chunk = _as_stored(held, chunk)
    written = _write(held, chunk, rows)
    if window is None or held.slots < ring_slots(window) or chunk.slots <= held.slots - window + 1:
        return written, written, rows

    # The write destroys keys that the chunk's first queries need, so they see the old ring.
    old = held.take(rows.index) if rows else held
    earlier = old.positions < chunk.positions.min(1, keepdims=True)
    old = dataclasses.replace(old, positions=jnp.where(earlier, old.positions, NO_POSITION))
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, slot_axis(parts[0])), old, chunk)
    return written, both, None


def in_order(held: KeyValues, length: int) -> KeyValues:
    """Unwrap a ring buffer, so that the key of position p is in slot p."""

    def row_in_order(row: KeyValues) -> KeyValues:
        absent = jnp.full(length, held.slots)
        slots = absent.at[row.positions].set(jnp.arange(held.slots), mode="drop")
        keys, values = jax.tree.map(
            lambda leaf: leaf.take(slots, 1, mode="fill", fill_value=0), (row.keys, row.values)
        )
        return KeyValues(keys, values, jnp.where(slots == absent, NO_POSITION, jnp.arange(length)))

    return jax.vmap(row_in_order)(held)


def _as_stored(held: KeyValues, chunk: KeyValues) -> KeyValues:
    def stored(like: Array | Int8, new: Array) -> Array | Int8:
        if not isinstance(like, Int8):
            return new.astype(like.dtype)
        scales = (jnp.abs(new).max(-1, keepdims=True) / 127).astype(like.scales.dtype)
        codes = jnp.round(new / jnp.where(scales == 0, 1, scales)).clip(-127, 127)
        return Int8(codes.astype(jnp.int8), scales, like.dtype)

    # A weight of 0 doesn't hide a value of NaN, which would then harm the row's next user. Its key
    # takes the NaN over, for the queries that really see it.
    assert not isinstance(chunk.keys, Int8) and not isinstance(chunk.values, Int8)
    finite = jnp.isfinite(chunk.values)
    keys, values = jnp.where(finite, chunk.keys, jnp.nan), jnp.where(finite, chunk.values, 0)
    return KeyValues(stored(held.keys, keys), stored(held.values, values), chunk.positions)


def _write(held: KeyValues, chunk: KeyValues, rows: CacheRows | None) -> KeyValues:
    real = chunk.positions != NO_POSITION
    newest = jnp.where(real, chunk.positions, -1).max(1, keepdims=True)
    # Padding, and tokens that later ones in the chunk would overwrite, go out of range.
    kept = real & (chunk.positions > newest - held.slots)
    slots = jnp.where(kept, chunk.positions % held.slots, held.slots)
    index = rows.index if rows else jnp.arange(len(slots))
    return ops.current().write(held, chunk, index, slots)
