"""The engine's own programs for a `Plan`, lowered from shapes alone, for a compiler to judge."""

import math

from jax.stages import Lowered

from gemma_jax.devices.plan import Plan
from gemma_jax.engine.buckets import Chunk, Segment
from gemma_jax.engine.runner import DryRunner, Weights
from gemma_jax.engine.scheduler import Decode
from gemma_jax.engine.sequence import MAX_STEPS, SamplingParams, Sequence
from gemma_jax.ops.target import AnyMesh, Target

Stages = list[tuple[str, Lowered]]  # Each distinct program, by its stage's name.

_FILTERED = SamplingParams(temperature=1, top_p=0.9)  # Greedy decoding takes less memory.


def lower_decode(plan: Plan, mesh: AnyMesh, target: Target) -> Lowered:
    """The scan over steps."""
    runner = dry_runner(plan, mesh, target, compiles=False)
    sequences = {0: Sequence([0], 1, _FILTERED)}
    runner.decode(Decode(sequences, plan.batch, MAX_STEPS, 0, 0, top_logprobs=0, in_scan=True))
    ((_, scan),) = runner.lowered
    return scan


def lower_step(plan: Plan, mesh: AnyMesh, target: Target, compiles: bool = True) -> Stages:
    """One decode step, stage by stage."""
    runner = dry_runner(plan, mesh, target, compiles)
    runner.decode(Decode({0: Sequence([0], 1, _FILTERED)}, plan.batch, 1, 0, 0, top_logprobs=0))
    return runner.lowered


def lower_chunks(
    plan: Plan, mesh: AnyMesh, target: Target, scoring: bool = False, compiles: bool = True
) -> Stages:
    """For the long chunk, and for a batch the packed one too. The short one needs less memory."""
    runner = dry_runner(plan, mesh, target, compiles)
    _, *shapes = runner.weights.limits().chunk_shapes(runner.shape, scoring)
    for shape in shapes:
        chunk = Chunk(shape, [Segment(0, 0, [0])])
        if scoring:
            runner.score(chunk, top_logprobs=0)
        else:
            runner.prefill(chunk)
    return runner.lowered


def dry_runner(plan: Plan, mesh: AnyMesh, target: Target, compiles: bool = True) -> DryRunner:
    weights = Weights(plan.config, plan.params(mesh), target, plan.cache_dtype, math.inf)
    runner = DryRunner(weights, compiles)
    runner.shape, runner.kv_cache = plan.cache_shape, plan.cache(mesh)
    return runner
