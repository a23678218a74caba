"""`EngineCore`: the engine with no thread of its own. Add sequences, and then step it."""

import collections
import dataclasses
from collections.abc import Callable, Iterator

from gemma_jax.engine.beam_search import BeamGroup, search_beams
from gemma_jax.engine.buckets import power_of_two
from gemma_jax.engine.runner import Runner, Weights
from gemma_jax.engine.scheduler import Scheduler
from gemma_jax.engine.sequence import Sequence
from gemma_jax.errors import GemmaJaxError, Option, counted

_MAX_BEAM_ROWS = 16  # A step copies every row, so more gain nothing.


class EngineCore:
    def __init__(
        self,
        weights: Weights,
        batch_size: int | None = None,
        *,
        longest: int = 1,
        fixed_shapes: bool = False,
        cache_prompts: bool = False,
        reserved_tokens: int = 0,
    ) -> None:
        """A `batch_size` must fit with rows of `longest` tokens. Longer ones get fewer rows."""
        self.weights = weights
        # An engine that keeps prompts serves clients, who may ask for a prompt's top logprobs.
        self.limits = weights.limits(batch_size, fixed_shapes, scores_top=cache_prompts)
        if reserved_tokens:
            self.limits = self.limits.with_reserved_shape(reserved_tokens)
        fitting = max(1, self.limits.fitting_rows(longest))
        if batch_size is not None and batch_size > fitting:
            raise GemmaJaxError(
                Option("batch_size", batch_size),
                f" doesn't fit with rows of {self.limits.cache_length(longest):,} tokens. Pass ",
                Option("batch_size", fitting),
                " or fewer, or leave it out.",
            )
        self.scheduler = Scheduler(Runner(weights), self.limits, cache_prompts=cache_prompts)
        self._waiting_groups: collections.deque[BeamGroup] = collections.deque()
        self._running_groups: list[BeamGroup] = []
        self._search: Iterator[None] = iter(())

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._waiting_groups or self._running_groups)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._waiting_groups)

    def stats(self) -> dict[str, int]:
        running = len(self.scheduler.cache.running) + len(self._running_groups)
        counters = dataclasses.asdict(self.scheduler.counters)
        return counters | {"running": running, "waiting": self.waiting}

    def check_room(self, tokens: int, rows: int = 1) -> None:
        """Refuse a sequence whose rows couldn't fit even with the device to themselves."""
        size = rows * self.limits.row_bytes(self.limits.cache_length(tokens))
        if size > self.limits.memory:
            raise GemmaJaxError(
                f"The cache for {counted(rows, 'row')} of {tokens:,} tokens needs "
                f"{size / 2**30:.2f} GiB, but the device has {self.limits.memory / 2**30:.2f} GiB "
                "free. Shorten the prompt, lower ",
                Option("max_new_tokens"),
                ", or load the model with ",
                Option("cache_dtype", "int8"),
                ".",
            )

    def add(self, sequence: Sequence) -> None:
        self.scheduler.submit(sequence)

    def add_beams(self, group: BeamGroup) -> None:
        if group.unfinished:
            self._waiting_groups.append(group)

    def step(self) -> None:
        """Start one call for the scheduler's sequences, and run one for any beam search."""
        self.scheduler.step()
        if not self._running_groups and self._waiting_groups:
            self._start_search()
        try:
            next(self._search)
        except StopIteration:
            self._running_groups = []

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Step on the caller's thread until `condition` holds."""
        while not condition():
            self.step()

    def close(self) -> None:
        """Free the KV cache and the prefix cache."""
        self.scheduler = Scheduler(Runner(self.weights), self.limits)
        self._search = iter(())

    def _start_search(self) -> None:
        queue, groups = self._waiting_groups, [self._waiting_groups.popleft()]
        width = len(groups[0].sequences)
        while queue and queue[0].settings == groups[0].settings:
            longest = max(group.sequences[0].final_length for group in [*groups, queue[0]])
            max_rows = min(_MAX_BEAM_ROWS, self.limits.running_rows(longest))
            if width * power_of_two(len(groups) + 1) > max_rows:
                break
            groups.append(queue.popleft())
        self._running_groups = [group for group in groups if group.unfinished]
        if self._running_groups:
            runner, counters = Runner(self.weights), self.scheduler.counters
            self._search = search_beams(runner, self.limits, self._running_groups, counters)
