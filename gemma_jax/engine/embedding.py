"""Runs an embedding model: ids in, vectors out. It needs no cache and no scheduler."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Array

from gemma_jax import ops, sharding
from gemma_jax.config import ModelConfig
from gemma_jax.engine.packing import ONE_ROW, PackedRow, max_texts, packed_rows
from gemma_jax.engine.runner import launching
from gemma_jax.model.params import Params
from gemma_jax.model.pooling import Packed, pooled
from gemma_jax.ops.target import Program, Target

_READS_A_CALL = 32  # A call has so many times the tokens that reading the weights costs.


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
    def embed(params: Params, packed: Packed) -> Array:
        found = pooled(config, params, packed, max_texts(packed.tokens.shape[1]))
        return sharding.constrain(found, target.mesh)

    return Program(embed, target)


def _calls(target: Target, rows: list[PackedRow]) -> list[list[PackedRow]]:
    """Rows of one length together: as many as pay, or else one for each device."""
    length = rows[0].length
    fewest = target.mesh.shape["data"] if target.mesh else 1
    tokens = _READS_A_CALL * ops.backend_for(target).sizes.call_tokens
    most = fewest * max(1, tokens // length)
    size = most if len(rows) >= most else fewest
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
