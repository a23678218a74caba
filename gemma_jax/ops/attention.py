"""The inputs of attention on every backend: queries, keys and values, with their positions."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gemma_jax.ops.weights import Int8

# The position of padding and of an empty slot. It lies in every query's future, so none sees it.
NO_POSITION = 1 << 30
# The score of a masked key. It is finite, so a query with every key masked doesn't give NaN.
MASK_VALUE = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Queries:
    vectors: Float[Array, "batch time heads head_dim"]  # Already scaled.
    positions: Int[Array, "batch time"]
    window: int | None = field(metadata={"static": True})
    cap: float | None = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})  # That of the model's other products.
    bidirectional: bool = field(default=False, metadata={"static": True})

    @property
    def time(self) -> int:
        return self.vectors.shape[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyValues:
    """What queries attend to, in any order: a chunk's own keys, or one layer of the cache."""

    keys: Float[Array, "batch kv_heads slots head_dim"] | Int8
    values: Float[Array, "batch kv_heads slots head_dim"] | Int8
    positions: Int[Array, "batch slots"]

    @property
    def slots(self) -> int:
        return self.positions.shape[1]

    def take(self, rows: Int[Array, "chosen"]) -> "KeyValues":
        return jax.tree.map(lambda leaf: leaf[rows], self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CacheRows:
    """The rows of a larger cache that a chunk continues."""

    index: Int[Array, "batch"]
    shared: Int[Array, ""]  # The length of the prefix that they all share.


def slot_axis(leaf: Array) -> int:
    """Where the slots are, in any leaf of a `KeyValues`."""
    return 1 if leaf.ndim == 2 else 2


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def visible(
    query_positions: Int[Array, "batch time"],
    key_positions: Int[Array, "batch slots"],
    window: int | None,
    bidirectional: bool = False,
) -> Bool[Array, "batch time slots"]:
    distance = query_positions[:, :, None] - key_positions[:, None, :]
    if bidirectional:
        distance = jnp.where(key_positions[:, None, :] == NO_POSITION, -1, jnp.abs(distance))
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)
