"""`Runner` owns the pool on the devices, and turns the scheduler's decisions into compiled calls.

All padding is done here in NumPy, so that only whole calls are ever compiled.
"""

import contextlib
import functools
import threading
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from gemma_jax import ops, sharding
from gemma_jax.config import ModelConfig
from gemma_jax.engine import programs
from gemma_jax.engine.buckets import BLOCK, Chunk, SchedulerConfig, Segment, Shape, power_of_two
from gemma_jax.engine.edits import HeldEdits, for_call
from gemma_jax.engine.memory import Temporaries, row_bytes
from gemma_jax.engine.programs import (
    CacheLength,
    Fixed,
    KVCache,
    ModelInput,
    Progress,
    SamplerOutput,
)
from gemma_jax.engine.sampler import SamplingFlags, SamplingTensors, stack_penalties, stack_sampling
from gemma_jax.engine.scheduler import Decode, Result
from gemma_jax.engine.sequence import NO_TOKEN, SampledToken, Sequence
from gemma_jax.model.cache import SPARE_SLOTS, ring_slots
from gemma_jax.model.params import Params
from gemma_jax.ops.attention import CacheRows
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import stored_mode

Found = TypeVar("Found")

_MIN_TOP = 32  # Likeliest tokens that a program records, if it records any.
_mesh_lock = threading.Lock()  # Devices that were given two calls in different orders would hang.


@dataclass(frozen=True, eq=False)
class Weights:
    """A model as the engine sees it."""

    config: ModelConfig
    params: Params
    target: Target
    cache_dtype: str
    memory: float  # Bytes that are free on each device.
    stacked: bool = False  # Whether it has several adapters, as `adapters.stacked` joins them.
    edits: HeldEdits = field(default_factory=dict)

    def limits(
        self, max_rows: int | None = None, fixed_shapes: bool = False, scores_top: bool = False
    ) -> SchedulerConfig:
        config, backend = self.config, ops.backend_for(self.target)
        mesh = self.target.mesh.shape if self.target.mesh else {"data": 1, "model": 1}
        sizes, window = backend.sizes, config.window if "local" in config.layer_kinds else None
        matrix = self.params.layers[0].mlp.gate
        dtypes = matrix.dtype.name, stored_mode(matrix), self.cache_dtype
        temporaries = Temporaries(config, backend, *dtypes, mesh["data"], mesh["model"], scores_top)
        return SchedulerConfig(
            max_rows=max_rows or sizes.max_rows * mesh["data"],
            context_length=config.context_length,
            window=window,
            spare_slots=ring_slots(window) - window if window else SPARE_SLOTS,
            memory=self.memory,
            row_bytes=functools.cache(
                functools.partial(row_bytes, config, self.cache_dtype, mesh["model"])
            ),
            temporary_bytes=functools.cache(temporaries.largest),
            row_shards=mesh["data"],
            in_place=backend.reads_in_place,
            single_chunks=(Shape(1, sizes.short_chunk), Shape(1, sizes.long_chunk)),
            packed_prefill=Shape(*sizes.packed_prefill),
            packed_scoring=Shape(*sizes.packed_scoring),
            call_tokens=sizes.call_tokens,
            step_rows=sizes.step_rows,
            fixed_shapes=fixed_shapes,
        )


@functools.lru_cache(maxsize=256)
def compiled(
    function: Callable[..., tuple[KVCache, Any]], config: ModelConfig, target: Target, **static: Any
) -> Program:
    """One of `programs`, with the pool donated and kept in place."""
    mesh = target.mesh

    def run(params: Params, pool: KVCache | None, *args: object) -> tuple[KVCache, object]:
        pool, result = function(config, params, pool, *args, **static)
        stays_split = function is programs.read_block
        place = sharding.keep_cache if stays_split else sharding.constrain
        return sharding.keep_cache(pool, mesh), place(result, mesh)

    run.__name__ = function.__name__
    return Program(run, target, donate_argnums=1)


@contextlib.contextmanager
def launching(mesh: sharding.AnyMesh | None) -> Iterator[None]:
    """For starting a program on our mesh, even if the caller has set another."""
    with (
        _mesh_lock if mesh else contextlib.nullcontext(),
        jax.set_mesh(cast(Mesh, mesh or sharding.NO_MESH)),
    ):
        yield


class Runner:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._in_place = ops.backend_for(weights.target).reads_in_place
        self._fixed_steps = ops.backend_for(weights.target).fixed_steps
        self._pool: KVCache | None = None
        self.shape = Shape(0, 0)

    def call(
        self, function: Callable[..., tuple[KVCache, Found]], *args: object, **static: object
    ) -> Found:
        """Start a program on the pool. Its result is ready when it has been read."""
        weights, mesh = self.weights, self.weights.target.mesh
        program = compiled(function, weights.config, weights.target, **static)
        with launching(mesh):
            self._pool, result = program(weights.params, self._pool, *args)
        return result

    def allocate(self, pool: Shape) -> None:
        jax.block_until_ready(self._pool)
        self._pool, self.shape = None, pool  # The old one goes before the new one comes.
        dtype = self.weights.cache_dtype
        self.call(programs.allocate, rows=pool.rows, length=pool.length, dtype=dtype)
        if self.weights.target.mesh is None:  # Tied to no device, it would compile all twice.
            self._pool = jax.device_put(self._pool, self.weights.params.final_norm.sharding)

    def read(self, row: int, length: int) -> Iterator[KVCache]:
        """The blocks that hold a row's first `length` tokens. A ring's aren't kept twice."""
        last: KVCache = ()
        for start in range(0, length, BLOCK):
            block = self.call(programs.read_block, np.int32(row), np.int32(start))
            assert self._pool
            last = tuple(
                last[index] if start >= layer.slots else block[index]
                for index, layer in enumerate(self._pool)
            )
            yield last

    def write(self, row: int, blocks: Iterable[object]) -> None:
        for number, block in enumerate(blocks):
            self.call(programs.write_block, np.int32(row), np.int32(number * BLOCK), block)

    def prefill(self, chunk: Chunk) -> Result:
        self.call(programs.prefill, self.feed(chunk))

        def wait() -> list[list[SampledToken]]:
            jax.block_until_ready(self._pool)  # Calls that were queued couldn't be interrupted.
            return []

        return wait

    def score(self, chunk: Chunk, top_logprobs: int) -> Result:
        targets = _padded([segment.targets for segment in chunk.segments], chunk.shape, NO_TOKEN)
        found = self.call(programs.score, self.feed(chunk), targets, top=self._top(top_logprobs))

        def wait() -> list[list[SampledToken]]:
            picks, is_greedy = jax.tree.map(np.asarray, found)
            return [
                [
                    pick._replace(is_greedy=bool(is_greedy[place, at]))
                    for at, pick in enumerate(_as_picks(picks, place))
                ]
                for place in range(len(chunk.segments))
            ]

        return wait

    def decode(self, call: Decode) -> Result:
        picks = self.call(programs.decode, *self.decode_arguments(call), **self.decode_form(call))

        def wait() -> list[list[SampledToken]]:
            by_place = jax.tree.map(lambda leaf: np.asarray(leaf).swapaxes(0, 1), picks)
            return [
                _as_picks(by_place, order if self._in_place else row)
                for order, row in enumerate(call.sequences)
            ]

        return wait

    def decode_form(self, call: Decode) -> dict[str, object]:
        """The static arguments, each value of which compiles the model again."""
        steps, fixed = self._fixed_steps, None
        if steps is not None:
            sequences = list(call.sequences.values())
            one_by_one = any(sequence.proposer or sequence.constraint for sequence in sequences)
            fixed = Fixed(1 if one_by_one else steps, _fixed_needs(sequences))
        return {"top": self._top(call.top_logprobs), "fixed": fixed}

    def decode_arguments(
        self, call: Decode
    ) -> tuple[ModelInput, Progress, SamplingTensors, Array, Array]:
        rows = call.sequences if self._in_place else range(self.shape.rows)
        sequences = [call.sequences.get(row) for row in rows]
        segments = [
            Segment(row, sequence.length - 1, [sequence.last_token], sequence.adapter)
            if sequence
            else Segment(row, 0, [])
            for row, sequence in zip(rows, sequences, strict=True)
        ]
        sequences += [None] * (call.width - len(sequences))
        feed = self.feed(Chunk(Shape(call.width, 1), segments, call.shared))
        progress, sampling = self.progress(sequences), stack_sampling(sequences)
        return feed, progress, sampling, _ints(call.steps), _ints(call.min_live)

    def verify_draft(
        self, row: int, sequence: Sequence, draft_tokens: list[int]
    ) -> list[SampledToken]:
        """What the sequence draws after each number of `draft_tokens`, from none to all."""
        assert sequence.proposer
        size = sequence.proposer.max_tokens + 1
        futures: list[Sequence | None] = [
            sequence.continued(draft_tokens[:count]) for count in range(len(draft_tokens) + 1)
        ]
        futures += [None] * (size - len(futures))
        segment = Segment(
            row, sequence.length - 1, [sequence.last_token, *draft_tokens], sequence.adapter
        )
        picks = self.call(
            programs.verify_draft,
            self.feed(Chunk(Shape(1, size), [segment])),
            self.progress(futures),
            stack_sampling(futures),
            top=self._top(sequence.sampling.top_logprobs),
            needs=_fixed_needs([sequence]) if self._fixed_steps else None,
        )
        one_row = jax.tree.map(lambda leaf: np.asarray(leaf)[None], picks)
        return _as_picks(one_row, 0)[: len(draft_tokens) + 1]

    def feed(self, chunk: Chunk) -> ModelInput:
        weights, whole = self.weights, self.weights.params.final_norm.sharding
        padding = chunk.shape.rows - len(chunk.segments)
        rows = [segment.row for segment in chunk.segments]
        # Where naming rows means copying them, a call for all of them names none.
        whole_pool = self.shape.rows == 1 or chunk.shape.length == 1
        index = _ints(rows + rows[:1] * padding)
        adapters = _ints([segment.adapter for segment in chunk.segments] + [0] * padding)
        return ModelInput(
            _padded([segment.tokens for segment in chunk.segments], chunk.shape, NO_TOKEN),
            _ints([segment.start for segment in chunk.segments] + [0] * padding),
            None if whole_pool and not self._in_place else CacheRows(index, _ints(chunk.shared)),
            adapters if weights.stacked else None,
            for_call(weights.config, weights.edits, *chunk.shape, self.shape.length, whole),
            CacheLength(self.shape.length),
        )

    def progress(self, sequences: abc.Sequence[Sequence | None]) -> Progress:
        return Progress(
            _ints([len(sequence.tokens) if sequence else 0 for sequence in sequences]),
            _ints([sequence.max_new_tokens if sequence else 0 for sequence in sequences]),
            stack_penalties(sequences, self.shape.length, self.weights.config.vocab_size),
        )

    def _top(self, count: int) -> int:
        """Few values, since each compiles the model again."""
        return count and min(max(_MIN_TOP, power_of_two(count)), self.weights.config.vocab_size)


def _fixed_needs(sequences: abc.Sequence[Sequence]) -> SamplingFlags:
    """For a device that can't branch. Top-k and top-p share one form, so fewer are compiled."""
    needs = SamplingFlags.of(stack_sampling(sequences))
    filters = bool(needs.top_k or needs.top_p)
    return SamplingFlags(bool(needs.samples), filters, filters, bool(needs.penalties))


def _as_picks(picks: SamplerOutput, place: int) -> list[SampledToken]:
    """From NumPy arrays of [rows, steps]."""
    tokens, logprobs = picks.token[place].tolist(), picks.logprob[place].tolist()
    found = []
    for step, token in enumerate(tokens):
        if token == NO_TOKEN:
            break
        best = None
        if picks.top_tokens is not None and picks.top_logprobs is not None:
            ids, values = picks.top_tokens[place, step], picks.top_logprobs[place, step]
            best = dict(zip(ids.tolist(), values.tolist(), strict=True))
        found.append(SampledToken(token, logprobs[step], best))
    return found


def _ints(values: int | list[int]) -> Array:
    """A compiled call takes NumPy's arrays wherever it takes JAX's."""
    return cast(Array, np.array(values, np.int32))


def _padded(rows: abc.Sequence[abc.Sequence[int]], shape: Shape, fill: int) -> Array:
    array = np.full(shape, fill, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return cast(Array, array)
