"""The TPU backend: its kernels, and layouts that keep the compiler from copying weights."""

import dataclasses
import importlib
from dataclasses import dataclass
from types import ModuleType

import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array

from gemma_jax.ops import experts
from gemma_jax.ops.backend import Stored
from gemma_jax.ops.fused import FusedBackend
from gemma_jax.ops.weights import Int4, Int8, Quantized, Weight

_LANES = 128


@dataclass(frozen=True)
class TpuBackend(FusedBackend):
    def kernels(self) -> ModuleType:
        return importlib.import_module("gemma_jax.ops.tpu.kernels")

    def product(self, x: Array, weight: Array | Quantized) -> Array:
        narrow_int4 = isinstance(weight, Int4) and weight.dtype == jnp.bfloat16
        if not (narrow_int4 and self.target.product_kernels):
            return super().product(x, weight)
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        return self.kernels().int4_matmul(rows, weight, self.target.mesh).reshape(*x.shape[:-1], -1)

    def tile_product(self, tiles: Array, weight: Weight, owners: experts.Owners) -> Array:
        return experts.in_turn(self.matmul, tiles, weight, owners, branches=True, cut=_in_place)

    def copies_for_one_row(self, table: Weight) -> bool:
        return isinstance(table, Int8 | Int4)

    def laid_out(self, rows: Stored) -> Stored:
        if not isinstance(rows, Int4):
            return rows
        # A TPU lays out only long rows as rows, so the groups become one axis.
        return dataclasses.replace(rows, codes=rows.codes.reshape(len(rows.codes), -1))


def _in_place(leaf: Array, expert: Array, count: int) -> Array:
    """An expert's rows. For a plain slice, the compiler first copies all the experts."""
    if leaf.shape[1] % _LANES == 0:
        return leaf.reshape(count, -1, *leaf.shape[1:])[expert]
    # A tall matrix whose rows don't fill the lanes is stored column by column.
    by_column = Layout(major_to_minor=(1, 0))
    return with_layout_constraint(experts.sliced(leaf, expert, count), by_column)
