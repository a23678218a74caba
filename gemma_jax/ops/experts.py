"""Runs each token through its own few experts, and reads no other expert's weights.

The experts of a layer are stored as one matrix, each a run of its rows, so they are read, quantised
and written like any other. Tokens are sorted into tiles that have one expert each. On a mesh each
device has some whole experts, and runs only the tokens that chose them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from gemma_jax.ops.target import Target, axis_dividing, on_each_device
from gemma_jax.ops.weights import Weight


@dataclass(frozen=True)
class Owners:
    """Each tile's expert, among `count`. An empty tile has `count` itself."""

    index: Int[Array, "tiles"]
    count: int


Product: TypeAlias = Callable[[Array, Weight], Array]
TileProduct: TypeAlias = Callable[[Array, Weight, Owners], Array]
Expert: TypeAlias = Callable[..., Array]  # From a `Product`, some tokens, and its weights.


class Routed(NamedTuple):
    x: Float[Array, "batch time width"]
    chosen: Int[Array, "batch time chosen"]
    shares: Float[Array, "batch time chosen"]


def mix(
    expert: Expert,
    weights: Sequence[Weight],
    count: int,
    tokens: Routed,
    product: TileProduct,
    min_tile: int,
    target: Target,
) -> Float[Array, "batch time width"]:
    """The outputs of each token's experts, weighted by the router's shares and added."""
    data = axis_dividing(target.mesh, "data", len(tokens.x))
    parts = target.shards("model") if count % target.shards("model") == 0 else 1
    model = "model" if parts > 1 else None
    local_count = count // parts

    def on_device(weights: Sequence[Weight], tokens: Routed, first: Int[Array, "1"]) -> Array:
        x, chosen, shares = tokens
        local = chosen - first[0]
        is_local = (local >= 0) & (local < local_count)
        size = tile_size(chosen.size, count, min_tile)
        places, owners = _tiles(jnp.where(is_local, local, local_count).ravel(), local_count, size)

        sources = jnp.zeros(len(owners.index) * size, jnp.int32)
        sources = sources.at[places].set(jnp.arange(chosen.size) // chosen.shape[-1], mode="drop")
        tiles = x.reshape(-1, x.shape[-1])[sources.reshape(-1, size)]
        outputs = expert(lambda x, weight: product(x, weight, owners), tiles, *weights)
        found = outputs.reshape(len(sources), -1)[places.reshape(chosen.shape)]
        return (shares[..., None] * jnp.where(is_local[..., None], found, 0)).sum(-2)[None]

    splits = PartitionSpec(model), PartitionSpec(data), PartitionSpec(model)
    run = on_each_device(on_device, target.mesh, splits, PartitionSpec(model, data))
    return run(weights, tokens, jnp.arange(parts) * local_count).sum(0)


def tile_size(choices: int, count: int, min_tile: int) -> int:
    """About the tokens that an expert gets on average. If that is under one, a tile has one."""
    share = choices // count
    return max(min_tile, 1 << (share.bit_length() - 1)) if share else 1


def max_tiles(choices: int, count: int, size: int) -> int:
    return min(choices, (choices + count * (size - 1)) // size)


def _tiles(
    experts: Int[Array, "choices"], count: int, size: int
) -> tuple[Int[Array, "choices"], Owners]:
    """Each choice's place in tiles of `size`. The index `count` is no expert, and gets none."""
    if size == 1:
        return jnp.arange(len(experts)), Owners(experts, count)
    tiles = max_tiles(len(experts), count, size)
    running_counts = jnp.cumsum(experts[:, None] == jnp.arange(count), 0)
    needed = -(-running_counts[-1] // size)
    ends = jnp.cumsum(needed)
    earlier = running_counts[jnp.arange(len(experts)), experts] - 1
    places = jnp.where(experts < count, (ends - needed)[experts] * size + earlier, tiles * size)
    return places, Owners((jnp.arange(tiles)[:, None] >= ends).sum(1), count)


def sliced(leaf: Array, expert: Int[Array, ""], count: int) -> Array:
    """An expert's rows of one leaf of a weight. Past the last expert, it gives the last."""
    rows = len(leaf) // count
    return lax.dynamic_slice_in_dim(leaf, expert * rows, rows)


def in_turn(
    product: Product,
    tiles: Float[Array, "tiles size inputs"],
    weight: Weight,
    owners: Owners,
    *,
    branches: bool,
    cut: Callable[[Array, Array, int], Array] = sliced,
) -> Float[Array, "tiles size out"]:
    """A `TileProduct` as a loop.

    The branch skips empty tiles. On a CPU it also keeps XLA from converting all the experts to
    float32 before the loop: 8 ms in place of 340, with 32 of the 26B's.
    """

    def multiply(x: Array, owner: Array) -> Array:
        return product(x, jax.tree.map(lambda leaf: cut(leaf, owner, owners.count), weight))

    def skip(x: Array, _: Array) -> Array:
        return jnp.zeros((len(x), weight.shape[0] // owners.count), jnp.float32)

    # Or a gradient would keep a copy of the weights for every tile.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_tile(tile: tuple[Array, Array]) -> Array:
        x, owner = tile
        if not branches:
            return multiply(x, owner)
        return lax.cond(owner < owners.count, multiply, skip, x, owner)

    return lax.map(of_tile, (tiles, owners.index))
