"""The kinds of matrix: dense, quantised, or either with a low-rank update. All are [out, in]."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

# What a tensor is for: a norm's gain, other factors, a projection, a row for each token, the choice
# of experts, or the projections of all of them.
Role: TypeAlias = Literal["norm", "scale", "matrix", "table", "router", "experts"]

Tree = TypeVar("Tree")

PRODUCT = "product"  # The name by which a `jax.checkpoint` policy can keep a matmul's result.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    """`codes * scales`, with one scale for each row."""

    codes: Int[Array, "*rows inputs"]
    scales: Float[Array, "*rows 1"]
    dtype: jnp.dtype = field(metadata={"static": True})  # The dtype that products are computed in.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def dense(self) -> Array:
        return self.codes.astype(jnp.float32) * self.scales.astype(jnp.float32)

    def map_rows(self, select: Callable[[Array], object]) -> Self:
        return jax.tree.map(select, self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4:
    """`(codes - zeros) * scales`, with codes from -8 to 7 and one scale for each group of columns.

    Codes are packed two to a byte, in two's complement, with the even column in the low half.
    """

    codes: UInt8[Array, "out groups group/2"]  # Or as `Backend.laid_out` has them.
    scales: Float[Array, "out groups"]
    zeros: Int[Array, "out groups"] | None  # None is 0.
    order: Int[Array, "inputs"] | None  # Stored column j is the matrix's column order[j].
    dtype: jnp.dtype = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.scales.shape[:-1]
        return (*rows, 2 * math.prod(self.codes.shape[len(rows) :]))

    def grouped(self, dtype: DTypeLike) -> Array:
        """The values as [out, groups, group], with columns in stored order."""
        signed = self.codes.view(jnp.int8)
        codes = jnp.stack([(signed << 4) >> 4, signed >> 4], -1)
        values = codes.reshape(*self.scales.shape, -1).astype(jnp.float32)
        if self.zeros is not None:
            values -= self.zeros[..., None].astype(jnp.float32)
        return (values * self.scales[..., None].astype(jnp.float32)).astype(dtype)

    def dense(self) -> Array:
        values = self.grouped(jnp.float32).reshape(self.shape)
        return values if self.order is None else values[..., jnp.argsort(self.order)]

    def map_rows(self, select: Callable[[Array], object]) -> Self:
        rows = jax.tree.map(select, dataclasses.replace(self, order=None))
        return dataclasses.replace(rows, order=self.order)


Quantized: TypeAlias = Int8 | Int4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    key: Array
    rate: float = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """`base + scale * b @ a`: a LoRA adapter that isn't merged."""

    base: Array | Quantized
    a: Float[Array, "rank inputs"]
    b: Float[Array, "out rank"]
    scale: Float[Array, ""] | float  # A leaf, so adapters of one rank share compiled programs.
    dropout: Dropout | None = None  # Only inside a training step.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.base.dtype

    def dropped(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch inputs"]:
        """The input of `a`. As in PEFT, the base always gets all of `x`."""
        if self.dropout is None:
            return x
        share = 1 - self.dropout.rate
        return jnp.where(jax.random.bernoulli(self.dropout.key, share, x.shape), x / share, 0)


Weight: TypeAlias = Array | Quantized | LowRank


def is_weight(node: object) -> bool:
    """An `is_leaf` for `jax.tree` functions that keeps each weight whole."""
    return isinstance(node, Int8 | Int4 | LowRank)


def base_of(weight: Weight) -> Array | Quantized:
    """The weight without any unmerged adapter."""
    return weight.base if isinstance(weight, LowRank) else weight


def stored_mode(weight: Weight) -> str | None:
    """The value of `quantize` that gives this kind of weight."""
    return {Int8: "int8", Int4: "int4"}.get(type(base_of(weight)))


def stack_adapters(models: Sequence[Tree]) -> Tree:
    """Join models that differ only in their LoRA adapters, so that each row can choose one.

    The factors are joined along the rank into one `LowRank`, so ranks may differ and nothing is
    padded. Its scale is a table, with a row for each model that is 0 outside that model's share.
    """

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


def select_adapters(params: Tree, adapters: Int[Array, "rows"] | None) -> Tree:
    """Stacked weights, with each table of scales replaced by these rows' own."""
    if adapters is None:
        return params

    def choose(weight: Weight) -> Weight:
        if not isinstance(weight, LowRank):
            return weight
        return dataclasses.replace(weight, scale=jnp.asarray(weight.scale)[adapters, None])

    return jax.tree.map(choose, params, is_leaf=is_weight)
