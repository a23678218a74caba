"""Several LoRA adapters on one base, chosen row by row.

Their factors are joined along the rank into one `LowRank`, so ranks may differ and nothing is
padded. Its scale is a table, with a row for each adapter that is 0 outside that adapter's share.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gemma_jax.model.params import Params
from gemma_jax.ops.weights import LowRank, Weight, base_of, is_weight

Tree = TypeVar("Tree")


def stacked(models: Sequence[Params]) -> Params:
    """For models that differ only in their unmerged adapters. They are numbered from 0."""

    def stack(*weights: Weight) -> Weight:
        adapted = {n: weight for n, weight in enumerate(weights) if isinstance(weight, LowRank)}
        if not adapted:
            return weights[0]
        numbers = np.arange(len(weights))[:, None]
        shares = [
            (numbers == number) * jnp.full(len(weight.a), weight.scale, jnp.float32)
            for number, weight in adapted.items()
        ]
        return LowRank(
            base_of(weights[0]),
            jnp.concatenate([weight.a for weight in adapted.values()], 0),
            jnp.concatenate([weight.b for weight in adapted.values()], 1),
            jnp.concatenate(shares, 1),
        )

    return jax.tree.map(stack, *models, is_leaf=is_weight)


def for_rows(params: Tree, adapters: Int[Array, "rows"] | None) -> Tree:
    """Stacked weights, with each table of scales replaced by these rows' own."""
    if adapters is None:
        return params

    def choose(weight: Weight) -> Weight:
        if not isinstance(weight, LowRank):
            return weight
        return dataclasses.replace(weight, scale=jnp.asarray(weight.scale)[adapters, None])

    return jax.tree.map(choose, params, is_leaf=is_weight)
