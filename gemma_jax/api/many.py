"""Runs many jobs on the caller's thread, with a bounded number of them in the engine."""

import collections
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from gemma_jax import processes
from gemma_jax.api.jobs import Generation, Job, Repeats, fresh_seeds
from gemma_jax.api.loaded import LoadedModel, weights_of
from gemma_jax.api.options import GenerationOptions, ListOptions
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.limits import cache_length
from gemma_jax.engine.scheduler import LOOKAHEAD
from gemma_jax.errors import GemmaJaxError
from gemma_jax.progress import progress_bar

AnyJob = TypeVar("AnyJob", bound=Job)


def finished(
    core: EngineCore, jobs: Iterable[AnyJob], max_open: int = sys.maxsize
) -> Iterator[AnyJob]:
    """Each job once it is done, in their order. At most `max_open` are held at a time."""
    remaining: Iterator[AnyJob] = iter(jobs)
    taken: collections.deque[AnyJob] = collections.deque()
    while True:
        while len(taken) < max_open and core.waiting < LOOKAHEAD:
            if (job := next(remaining, None)) is None:
                break
            job.start(core)
            taken.append(job)
        if not taken:
            return
        if not taken[0].done:
            core.step()
        while taken and taken[0].done:
            yield taken.popleft()


def core_for(
    model: LoadedModel, jobs: Sequence[Job], batch_size: int | None, fixed_shapes: bool = False
) -> EngineCore:
    """An engine that has room for each job."""
    lengths = [request.final_length for job in jobs for request in job.requests]
    core = EngineCore(
        weights_of(model), batch_size, longest=max(lengths, default=1), fixed_shapes=fixed_shapes
    )
    for job in jobs:
        job.check_room(core)
    return core


def run_all(
    model: LoadedModel, jobs: Sequence[Job], options: ListOptions, fixed_shapes: bool = False
) -> None:
    """Finish every job, or raise the first error."""

    def longest_first_then_by_prompt(job: Job) -> tuple[int, list[int]]:
        """So the pool only shrinks, and prompts that start alike come together."""
        first = job.requests[0]
        return -cache_length(first.final_length, sys.maxsize), first.prompt

    core = core_for(model, jobs, options.batch_size, fixed_shapes)
    done: Iterable[Job] = finished(core, sorted(jobs, key=longest_first_then_by_prompt))
    if options.progress and processes.is_leader():
        done = _with_bar(done, len(jobs))
    for job in done:
        if job.error:
            which = f"Prompt {jobs.index(job)}: " if len(jobs) > 1 else ""
            raise GemmaJaxError(which, job.error)


def generations(
    model: LoadedModel,
    prompts: Sequence[list[int]],
    options: GenerationOptions,
    streamed: bool = False,
) -> list[Generation]:
    seeds, repeats = fresh_seeds(), Repeats()
    return [
        Generation(
            model,
            prompt,
            options,
            seeds,
            streamed=streamed,
            first_sample=repeats.first_sample(prompt, options),
        )
        for prompt in prompts
    ]


def default_rows(options: GenerationOptions, batch_size: int | None) -> int | None:
    """Guesses are checked a row at a time, so more rows would only take memory."""
    return 1 if batch_size is None and options.draft is not None else batch_size


def _with_bar(jobs: Iterable[Job], total: int) -> Iterator[Job]:
    with progress_bar(total=total, shown=True, unit="prompt") as bar:
        for job in jobs:
            bar.update()
            yield job
