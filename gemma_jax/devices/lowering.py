"""The engine's own programs for a `Plan`, lowered from shapes alone, for a compiler to judge."""

import math
from collections.abc import Iterator

from jax.stages import Lowered

from gemma_jax.devices.plan import Plan
from gemma_jax.engine import programs
from gemma_jax.engine.buckets import Chunk, Segment
from gemma_jax.engine.runner import Runner, Weights, compiled
from gemma_jax.engine.scheduler import Decode
from gemma_jax.engine.sequence import MAX_STEPS, SamplingParams, Sequence
from gemma_jax.ops.target import AnyMesh, Target

_FILTERED = SamplingParams(temperature=1, top_p=0.9)  # Greedy decoding takes less memory.


def lower_decode(plan: Plan, mesh: AnyMesh, target: Target) -> Lowered:
    runner = _runner(plan, mesh, target)
    call = Decode(
        {0: Sequence([0], 1, _FILTERED)},
        plan.batch,
        MAX_STEPS,
        min_live=0,
        shared=0,
        top_logprobs=0,
    )
    program = compiled(programs.decode, plan.config, target, **runner.decode_form(call)).jitted
    return program.lower(runner.weights.params, plan.cache(mesh), *runner.decode_arguments(call))


def lower_prefills(plan: Plan, mesh: AnyMesh, target: Target) -> Iterator[Lowered]:
    """The long chunk, and for a batch the packed one too. The short one needs less than either."""
    runner = _runner(plan, mesh, target)
    _, *shapes = runner.weights.limits().chunk_shapes(runner.shape, scoring=False)
    program = compiled(programs.prefill, plan.config, target).jitted
    feeds = [runner.feed(Chunk(shape, [Segment(0, 0, [0])])) for shape in shapes]
    return (program.lower(runner.weights.params, plan.cache(mesh), feed) for feed in feeds)


def lower_scorings(plan: Plan, mesh: AnyMesh, target: Target, top: int = 0) -> Iterator[Lowered]:
    """As `lower_prefills`. Each records the `top` likeliest tokens too."""
    runner = _runner(plan, mesh, target)
    _, *shapes = runner.weights.limits().chunk_shapes(runner.shape, scoring=True)
    program = compiled(programs.score, plan.config, target, top=top).jitted
    for shape in shapes:
        feed = runner.feed(Chunk(shape, [Segment(0, 0, [0])]))
        yield program.lower(runner.weights.params, plan.cache(mesh), feed, feed.tokens)


def _runner(plan: Plan, mesh: AnyMesh, target: Target) -> Runner:
    runner = Runner(Weights(plan.config, plan.params(mesh), target, plan.cache_dtype, math.inf))
    runner.shape = plan.pool
    return runner
