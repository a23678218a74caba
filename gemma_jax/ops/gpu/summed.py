"""Products as a multiply and a sum, which XLA fuses with any conversion. For a few rows only.

For a dot it writes out int4 weights first, and on a card with no bfloat16 all narrow ones.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from gemma_jax.ops import portable
from gemma_jax.ops.attention import NO_POSITION, KeyValues, Queries
from gemma_jax.ops.target import AnyMesh, axis_dividing, on_each_device
from gemma_jax.ops.weights import Int4, Quantized


def product(
    x: Float[Array, "rows inputs"], weight: Array | Quantized, mesh: AnyMesh | None = None
) -> Float[Array, "rows out"]:
    x = portable.rounded(x, weight.dtype)
    if not isinstance(weight, Int4):
        return portable.summed_dot(x, weight).T
    if mesh is not None:
        # Split by columns, it would be broadcast to the weight's shape and then exchanged.
        whole_rows = NamedSharding(mesh, PartitionSpec(axis_dividing(mesh, "data", len(x))))
        x = lax.with_sharding_constraint(x, whole_rows)
    x = x.reshape(len(x), weight.scales.shape[1], -1, 2)
    even, odd = lax.optimization_barrier((x[..., 0], x[..., 1]))
    codes = weight.codes.view(jnp.int8)[:, None]
    zeros = 0 if weight.zeros is None else weight.zeros[:, None, :, None]
    products = (((codes << 4) >> 4) - zeros) * even + ((codes >> 4) - zeros) * odd
    return (products * weight.scales[:, None, :, None].astype(jnp.float32)).sum((2, 3)).T


def attend(
    queries: Queries, kv: KeyValues, mesh: AnyMesh | None
) -> Float[Array, "batch 1 heads head_dim"]:
    """Each device takes its own part: JAX 0.7 would gather the values to constrain their layout."""
    batch, kv_heads, _, _ = kv.keys.shape
    data, kv_axis = axis_dividing(mesh, "data", batch), axis_dividing(mesh, "model", kv_heads)
    # A single key/value head is copied to each device, and serves any of the query heads.
    by_heads = PartitionSpec(data, None, "model" if kv_heads == 1 else kv_axis)
    by_rows, by_kv_heads = PartitionSpec(data), PartitionSpec(data, kv_axis)
    splits = (
        jax.tree.map(lambda leaf: by_heads if leaf.ndim == 4 else by_rows, queries),
        jax.tree.map(lambda leaf: by_kv_heads if leaf.ndim == 4 else by_rows, kv),
    )
    return on_each_device(_attend, mesh, splits, by_heads)(queries, kv)


def _attend(queries: Queries, kv: KeyValues) -> Float[Array, "batch 1 heads head_dim"]:
    keys, key_scales = portable.codes_and_scales(kv.keys)
    values, value_scales = portable.codes_and_scales(kv.values)
    keys, values = _filled_slots(keys, queries), _filled_slots(values, queries)
    vectors = portable.grouped(queries, kv)
    scores = (vectors[:, :, :, None] * keys[:, :, None].astype(jnp.float32)).sum(-1) * key_scales
    weights = jax.nn.softmax(portable.masked(scores, queries, kv.positions)) * value_scales
    # Left to itself, XLA transposes every layer's values around the loop, for the sake of this sum.
    values = with_layout_constraint(values, Layout(major_to_minor=(0, 1, 2, 3)))
    sums = [(each[..., None] * values).sum(2) for each in jnp.unstack(weights, axis=2)]
    return portable.ungrouped(jnp.stack(sums, 2), queries)


def _filled_slots(stored: Float[Array, "batch kv_heads slots head_dim"], queries: Queries) -> Array:
    """The first slot stands in for each empty one, so those cost no trip to the card's memory."""
    slot = jnp.arange(stored.shape[2])
    filled = (slot <= queries.positions) & (queries.positions != NO_POSITION)
    index = jnp.broadcast_to(jnp.where(filled, slot, 0)[:, None], stored.shape[:3])
    return jnp.take_along_axis(stored, index[..., None], 2, mode="promise_in_bounds")
