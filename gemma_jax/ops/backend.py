"""`Backend`: what the model and the engine need from a device. The defaults run anywhere."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from gemma_jax.ops import blockwise, experts, portable
from gemma_jax.ops.attention import CacheRows, KeyValues, Queries
from gemma_jax.ops.target import Target
from gemma_jax.ops.weights import PRODUCT, Int4, Int8, LowRank, Quantized, Weight

Tree = TypeVar("Tree")
Stored = TypeVar("Stored")

# KV cache slots to copy at a time. A chunk's 32 rows would take 2 GB for a layer of Gemma 2 9B.
COPIED_SLOTS = 8192


@dataclass(frozen=True)
class Sizes:
    """The sizes of call that suit a device."""

    short_chunk: int  # Tokens of prefill: about where memory stops being the limit.
    long_chunk: int
    packed_prefill: tuple[int, int]  # Rows and tokens, where several prompts go together.
    packed_scoring: tuple[int, int]  # Continuations are shorter than prompts.
    call_tokens: int  # What reading the weights once costs, as a count of tokens.
    step_rows: int  # The same for a decode step, as a count of rows.
    max_rows: int  # More rows in a decode step gain next to nothing.


@dataclass(frozen=True)
class Backend:
    target: Target

    sizes: ClassVar[Sizes] = Sizes(
        short_chunk=128,
        long_chunk=512,
        packed_prefill=(8, 64),
        packed_scoring=(32, 16),
        call_tokens=256,
        step_rows=128,
        max_rows=128,
    )

    # Steps in a decode call where a branch would stall the host; None lets a call end early.
    fixed_steps: ClassVar[int | None] = None
    cutoff_bits: ClassVar[int] = 2  # Bits of the top-k or top-p cutoff found in each pass.

    @property
    def reads_in_place(self) -> bool:
        """Whether a step costs only the rows and slots that it uses, however large the cache."""
        return False

    def matmul(
        self, x: Float[Array, "*batch inputs"], weight: Weight
    ) -> Float[Array, "*batch out"]:
        """`x @ weight.T` in float32, for every kind of weight."""
        if isinstance(weight, LowRank):
            narrow = weight.scale * self.matmul(weight.dropped(x), weight.a)
            result = self.matmul(x, weight.base) + self.matmul(narrow, weight.b)
        elif isinstance(weight, Int4) and weight.order is not None:
            result = self.product(x[..., weight.order], dataclasses.replace(weight, order=None))
        else:
            result = self.product(x, weight)
        return checkpoint_name(result, PRODUCT)

    def product(self, x: Array, weight: Array | Quantized) -> Array:
        return portable.dot(x, weight)

    def take_rows(self, table: Weight, ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        """Rows of any kind of weight, in float32."""
        if ids.size == 1 and self.copies_for_one_row(table):
            pair = jnp.pad(ids.ravel(), (0, 1))
            return self.take_rows(table, pair)[0].reshape(*ids.shape, -1)
        if isinstance(table, LowRank):
            update = jnp.matmul(table.b[ids], table.a, precision="highest")
            return self.take_rows(table.base, ids) + table.scale * update
        if isinstance(table, Int8 | Int4):
            return table.map_rows(lambda leaf: leaf[ids]).dense()
        return table[ids].astype(jnp.float32)

    def copies_for_one_row(self, table: Weight) -> bool:
        """Whether the compiler copies the whole table to look up one id. For two it never does."""
        return False

    def mix_experts(
        self, expert: experts.Expert, weights: Sequence[Weight], count: int, tokens: experts.Routed
    ) -> Float[Array, "batch time width"]:
        alone = dataclasses.replace(self, target=dataclasses.replace(self.target, mesh=None))
        min_tile = self.min_tile(weights, count)
        return experts.mix(
            expert, weights, count, tokens, alone.tile_product, min_tile, self.target
        )

    def min_tile(self, weights: Sequence[Weight], count: int) -> int:
        """The number of tokens that cost an expert no more than one token does."""
        return 16

    def tile_product(
        self, tiles: Float[Array, "tiles size inputs"], weight: Weight, owners: experts.Owners
    ) -> Float[Array, "tiles size out"]:
        return experts.in_turn(self.matmul, tiles, weight, owners, branches=True)

    def attend_bidirectional(
        self, queries: Queries, kv: KeyValues
    ) -> Float[Array, "batch time heads head_dim"]:
        """Bidirectional attention, for an embedding model."""
        return blockwise.attend_banded(queries, kv, queries.dtype)

    def attend(self, queries: Queries, kv: KeyValues) -> Float[Array, "batch time heads head_dim"]:
        """Attention with no cache. It has a gradient."""
        return blockwise.attend_causal(queries, kv, kv.keys.dtype)

    def attend_cache(
        self, queries: Queries, kv: KeyValues, rows: CacheRows | None
    ) -> Float[Array, "batch time heads head_dim"]:
        """With `rows`, the key of position p is in slot `p % slots` of those rows of `kv`."""
        if rows is None:
            return self.attend_slots(queries, kv)
        rows_are_split = self.target.shards("data") > 1
        at_once = len(rows.index) if rows_are_split else max(1, COPIED_SLOTS // kv.slots)
        return portable.attend_rows(self.attend_slots, queries, kv, rows.index, at_once)

    def attend_slots(
        self, queries: Queries, kv: KeyValues
    ) -> Float[Array, "batch time heads head_dim"]:
        """Each row of `queries` attends to the same row of `kv`, with no fused kernel."""
        return portable.attend(queries, kv, kv.keys.dtype)

    def write(
        self,
        kv: KeyValues,
        chunk: KeyValues,
        rows: Int[Array, "batch"],
        slots: Int[Array, "batch time"],
    ) -> KeyValues:
        return portable.write(kv, chunk, rows, slots)

    def top_ids(self, scores: Float[Array, "*rows vocab"], count: int) -> Int[Array, "*rows count"]:
        """The ids of each row's highest scores, in descending order."""
        return jax.lax.top_k(scores, count)[1]

    def computed_once(self, values: Tree) -> Tree:
        """Without this, XLA computes RoPE's sines again for every head of every layer."""
        return jax.lax.optimization_barrier(values)

    def laid_out(self, rows: Stored) -> Stored:
        """Rows of a weight, on the host, in the layout that this device keeps them in."""
        return rows

    def kernel_obstacle(self, head_dim: int, cache_dtype: str) -> str | None:
        """Why attention can't use the fused kernels, if it can't."""
        return f"there is no fused kernel for a {self.target.platform}"
