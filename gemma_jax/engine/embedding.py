"""Runs an embedding model on packed rows: ids in, vectors out, with no KV cache or scheduler."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gemma_jax import ops, sharding
from gemma_jax.config import ModelConfig
from gemma_jax.engine.runner import launching
from gemma_jax.model.decoder import Inputs, decoder
from gemma_jax.model.layers import rms_norm
from gemma_jax.model.params import Params
from gemma_jax.ops.target import Program, Target

# Each length is a program to compile.
LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 3072, 4096, 6144, 8192)
ONE_ROW = 2048  # A job of so many tokens or fewer takes the shortest row that holds it all.
_USUAL = 1024  # The shortest row of a larger job.
_FULL_ENOUGH = 0.85  # A longer row is preferred only to one that is less full than this.

_READS_A_CALL = 32  # A call has so many times the tokens that reading the weights costs.


class Packed(NamedTuple):
    """Texts one after another. Padding comes last in its row."""

    tokens: Int[Array, "rows time"]
    positions: Int[Array, "rows time"]  # From 0 in each text.
    texts: Int[Array, "rows time"]  # Which of its row's texts a token is in; -1 for padding.


class PackedRow(NamedTuple):
    length: int
    texts: list[int]  # Their indices in the job.


def max_texts(length: int) -> int:
    """The most texts that a row can hold. The shortest is three tokens: BOS, a word and EOS."""
    return min(length, LENGTHS[-1]) // 3


def packed_rows(counts: Sequence[int]) -> Iterator[PackedRow]:
    """Rows that hold each text once, the longest first, given how many tokens each has."""
    waiting = _Waiting(counts)
    min_length = _holding(sum(counts)) if sum(counts) <= ONE_ROW else _USUAL
    while waiting.lengths:
        shortest = max(min_length, _holding(waiting.lengths[-1]))
        # Texts of 600 tokens would leave much of a row of 1,024 empty, so try a longer one.
        longer = [length for length in LENGTHS if shortest < length <= 2 * shortest]
        tried = {length: waiting.filling(length) for length in (shortest, *longer)}
        length = max(tried, key=lambda length: min(sum(tried[length]) / length, _FULL_ENOUGH))
        yield PackedRow(length, [waiting.take(count) for count in tried[length]])


def _holding(tokens: int) -> int:
    beyond_the_list = tokens + -tokens % LENGTHS[-1]
    return next((length for length in LENGTHS if length >= tokens), beyond_the_list)


class _Waiting:
    """The texts that have no row yet, by their count of tokens."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._texts: dict[int, list[int]] = {}
        for index, count in enumerate(counts):
            self._texts.setdefault(count, []).append(index)
        self.lengths = sorted(self._texts)

    def filling(self, length: int) -> list[int]:
        """The lengths of the texts for a row, chosen greedily: always the longest that fits."""
        chosen: list[int] = []
        room, end = length, len(self.lengths)
        while end := bisect.bisect(self.lengths, room, hi=end):
            end -= 1
            count = self.lengths[end]
            copies = min(len(self._texts[count]), room // count)
            chosen += [count] * copies
            room -= count * copies
        return chosen[: max_texts(length)]

    def take(self, count: int) -> int:
        index = self._texts[count].pop()
        if not self._texts[count]:
            self.lengths.remove(count)
        return index


def vectors(
    config: ModelConfig, params: Params, target: Target, texts: Sequence[Sequence[int]]
) -> Iterator[tuple[list[int], np.ndarray]]:
    """For each row as it is done: the indices of its texts, and their vectors."""
    program = compiled(config, target)

    def run(call: list[PackedRow]) -> list[tuple[list[int], np.ndarray]]:
        with launching(target.mesh):
            result = program(params, _packed(call, texts))
        pairs = zip(call, np.asarray(result), strict=True)
        return [(row.texts, found[: len(row.texts)]) for row, found in pairs]

    rows = list(packed_rows([len(ids) for ids in texts]))
    for length in dict.fromkeys(row.length for row in rows):
        first, *rest = _calls(target, [row for row in rows if row.length == length])
        yield from run(first)  # Alone, since it may compile.
        # For about a sixth of a call, a CPU has work for only one core. A second call fills that.
        # Long rows would take too much memory, and a mesh needs its calls in order.
        at_once = 2 if length <= ONE_ROW and target.mesh is None else 1
        threads = ThreadPoolExecutor(at_once)
        try:
            for results in threads.map(run, rest):
                yield from results
        finally:
            threads.shutdown(cancel_futures=True)


@functools.lru_cache(maxsize=16)
def compiled(config: ModelConfig, target: Target) -> Program:
    def embed(params: Params, packed: Packed) -> Float[Array, "rows texts embedding"]:
        """The mean of each text's tokens, projected. It isn't normalised."""
        real = packed.texts >= 0
        inputs = Inputs(packed.tokens, real, packed.positions, segment_ids=packed.texts)
        x, _ = decoder(config, params, inputs)
        count = max_texts(packed.tokens.shape[1])
        sum_by_text = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=count))
        sums = sum_by_text(rms_norm(config, x, params.final_norm), packed.texts)
        counts = sum_by_text(real.astype(jnp.float32), packed.texts)
        assert params.head is not None
        # The projection is linear, so it may follow the mean.
        found = ops.current().matmul(sums / jnp.maximum(counts, 1)[..., None], params.head)
        return sharding.constrain(found, target.mesh)

    return Program(embed, target)


def _calls(target: Target, rows: list[PackedRow]) -> list[list[PackedRow]]:
    """Group rows of one length: enough to outweigh reading the weights, or one for each device."""
    length = rows[0].length
    min_rows = target.shards("data")
    tokens = _READS_A_CALL * ops.backend_for(target).sizes.call_tokens
    max_rows = min_rows * max(1, tokens // length)
    size = max_rows if len(rows) >= max_rows else min_rows
    rows = rows + [PackedRow(length, [])] * (-len(rows) % size)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _packed(call: list[PackedRow], texts: Sequence[Sequence[int]]) -> Packed:
    shape = len(call), call[0].length
    arrays: list[Any] = [np.full(shape, fill, np.int32) for fill in (0, 0, -1)]
    tokens, positions, numbers = arrays
    for index, row in enumerate(call):
        start = 0
        for number, text in enumerate(row.texts):
            ids = texts[text]
            place = index, slice(start, start + len(ids))
            tokens[place], positions[place], numbers[place] = ids, np.arange(len(ids)), number
            start += len(ids)
    return Packed(tokens, positions, numbers)
