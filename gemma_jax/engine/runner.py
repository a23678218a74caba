"""`Runner` owns the pool on the devices, and turns the scheduler's decisions into compiled calls.

All padding is done here in NumPy, so that only whole calls are ever compiled.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from gemma_jax import ops, sharding
from gemma_jax.config import ModelConfig
from gemma_jax.engine import programs
from gemma_jax.engine.chunks import Chunk, Segment
from gemma_jax.engine.edits import HeldEdits, for_call
from gemma_jax.engine.limits import BLOCK, Limits, Shape, power_of_two
from gemma_jax.engine.memory import Temporaries, row_bytes
from gemma_jax.engine.penalties import stack_penalties
from gemma_jax.engine.programs import Feed, Fixed, Layers, Picks, PoolLength, Progress
from gemma_jax.engine.request import NO_TOKEN, Pick, Request
from gemma_jax.engine.sampling import Needs, Sampling, stack_sampling
from gemma_jax.engine.scheduler import Decode, Result
from gemma_jax.model.cache import SPARE_SLOTS, ring_slots
from gemma_jax.model.params import Params
from gemma_jax.ops.attention import PoolRows
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import stored_mode

Found = TypeVar("Found")

_LEAST_TOP = 32  # Likeliest tokens that a program records, if it records any.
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
        self, most_rows: int | None = None, steady: bool = False, scores_top: bool = False
    ) -> Limits:
        config, backend = self.config, ops.backend_for(self.target)
        mesh = self.target.mesh.shape if self.target.mesh else {"data": 1, "model": 1}
        sizes, window = backend.sizes, config.window if "local" in config.layer_kinds else None
        matrix = self.params.layers[0].mlp.gate
        dtypes = matrix.dtype.name, stored_mode(matrix), self.cache_dtype
        temporaries = Temporaries(config, backend, *dtypes, mesh["data"], mesh["model"], scores_top)
        return Limits(
            most_rows=most_rows or sizes.most_rows * mesh["data"],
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
            steady=steady,
        )


@functools.lru_cache(maxsize=256)
def compiled(
    function: Callable[..., tuple[Layers, Any]], config: ModelConfig, target: Target, **static: Any
) -> Program:
    """One of `programs`, with the pool donated and kept in place."""
    mesh = target.mesh

    def run(params: Params, pool: Layers | None, *args: object) -> tuple[Layers, object]:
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
        self._pool: Layers | None = None
        self.shape = Shape(0, 0)

    def call(
        self, function: Callable[..., tuple[Layers, Found]], *args: object, **static: object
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

    def read(self, row: int, length: int) -> Iterator[Layers]:
        """The blocks that hold a row's first `length` tokens. A ring's aren't kept twice."""
        last: Layers = ()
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

        def wait() -> list[list[Pick]]:
            jax.block_until_ready(self._pool)  # Calls that were queued couldn't be interrupted.
            return []

        return wait

    def score(self, chunk: Chunk, top_logprobs: int) -> Result:
        targets = _padded([segment.targets for segment in chunk.segments], chunk.shape, NO_TOKEN)
        found = self.call(programs.score, self.feed(chunk), targets, top=self._top(top_logprobs))

        def wait() -> list[list[Pick]]:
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

        def wait() -> list[list[Pick]]:
            by_place = jax.tree.map(lambda leaf: np.asarray(leaf).swapaxes(0, 1), picks)
            return [
                _as_picks(by_place, order if self._in_place else row)
                for order, row in enumerate(call.requests)
            ]

        return wait

    def decode_form(self, call: Decode) -> dict[str, object]:
        """The static arguments, each value of which compiles the model again."""
        steps, fixed = self._fixed_steps, None
        if steps is not None:
            requests = list(call.requests.values())
            one_by_one = any(request.guesser or request.constraint for request in requests)
            fixed = Fixed(1 if one_by_one else steps, _fixed_needs(requests))
        return {"top": self._top(call.top_logprobs), "fixed": fixed}

    def decode_arguments(self, call: Decode) -> tuple[Feed, Progress, Sampling, Array, Array]:
        rows = call.requests if self._in_place else range(self.shape.rows)
        requests = [call.requests.get(row) for row in rows]
        segments = [
            Segment(row, request.length - 1, [request.last_token], request.adapter)
            if request
            else Segment(row, 0, [])
            for row, request in zip(rows, requests, strict=True)
        ]
        requests += [None] * (call.width - len(requests))
        feed = self.feed(Chunk(Shape(call.width, 1), segments, call.shared))
        progress, sampling = self.progress(requests), stack_sampling(requests)
        return feed, progress, sampling, _ints(call.steps), _ints(call.fewest)

    def check(self, row: int, request: Request, guesses: list[int]) -> list[Pick]:
        """What the request draws after each number of `guesses`, from none to all."""
        assert request.guesser
        size = request.guesser.most + 1
        futures: list[Request | None] = [
            request.continued(guesses[:count]) for count in range(len(guesses) + 1)
        ]
        futures += [None] * (size - len(futures))
        segment = Segment(row, request.length - 1, [request.last_token, *guesses], request.adapter)
        picks = self.call(
            programs.check_guesses,
            self.feed(Chunk(Shape(1, size), [segment])),
            self.progress(futures),
            stack_sampling(futures),
            top=self._top(request.sampling.top_logprobs),
            needs=_fixed_needs([request]) if self._fixed_steps else None,
        )
        one_row = jax.tree.map(lambda leaf: np.asarray(leaf)[None], picks)
        return _as_picks(one_row, 0)[: len(guesses) + 1]

    def feed(self, chunk: Chunk) -> Feed:
        weights, whole = self.weights, self.weights.params.final_norm.sharding
        padding = chunk.shape.rows - len(chunk.segments)
        rows = [segment.row for segment in chunk.segments]
        # Where naming rows means copying them, a call for all of them names none.
        whole_pool = self.shape.rows == 1 or chunk.shape.length == 1
        index = _ints(rows + rows[:1] * padding)
        adapters = _ints([segment.adapter for segment in chunk.segments] + [0] * padding)
        return Feed(
            _padded([segment.tokens for segment in chunk.segments], chunk.shape, NO_TOKEN),
            _ints([segment.start for segment in chunk.segments] + [0] * padding),
            None if whole_pool and not self._in_place else PoolRows(index, _ints(chunk.shared)),
            adapters if weights.stacked else None,
            for_call(weights.config, weights.edits, *chunk.shape, self.shape.length, whole),
            PoolLength(self.shape.length),
        )

    def progress(self, requests: Sequence[Request | None]) -> Progress:
        return Progress(
            _ints([len(request.tokens) if request else 0 for request in requests]),
            _ints([request.max_new_tokens if request else 0 for request in requests]),
            stack_penalties(requests, self.shape.length, self.weights.config.vocab_size),
        )

    def _top(self, count: int) -> int:
        """Few values, since each compiles the model again."""
        return count and min(max(_LEAST_TOP, power_of_two(count)), self.weights.config.vocab_size)


def _fixed_needs(requests: Sequence[Request]) -> Needs:
    """For a device that can't branch. Top-k and top-p share one form, so fewer are compiled."""
    needs = Needs.of(stack_sampling(requests))
    filters = bool(needs.top_k or needs.top_p)
    return Needs(bool(needs.samples), filters, filters, bool(needs.penalties))


def _as_picks(picks: Picks, place: int) -> list[Pick]:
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
        found.append(Pick(token, logprobs[step], best))
    return found


def _ints(values: int | list[int]) -> Array:
    """A compiled call takes NumPy's arrays wherever it takes JAX's."""
    return cast(Array, np.array(values, np.int32))


def _padded(rows: Sequence[Sequence[int]], shape: Shape, fill: int) -> Array:
    array = np.full(shape, fill, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return cast(Array, array)
