"""One request to an `Engine`: what was asked, and the handle on its result."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from gemma_jax.api.checks import check_length, check_options
from gemma_jax.api.jobs import Generation, Job
from gemma_jax.api.lineup import Lineup
from gemma_jax.api.loaded import prompt_ids, tokenizer_of
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.reader import Delta, ReplyStream
from gemma_jax.api.thinking import check_thinking
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.request import SamplingParams, Sequence
from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.chat_template import ChatIds
from gemma_jax.text.turn_end import TurnEnd

Result = TypeVar("Result")


@dataclass(frozen=True)
class Order:
    """It has been checked, and is all that another process needs to run the same request."""

    prompt: list[int]
    options: GenerationOptions
    adapter: str | None = None
    scores_prompt: bool = False  # Whether the prompt's own log-probabilities are wanted.
    first_sample: int = 0  # From `Repeats`.
    cache_salt: str | None = None

    @classmethod
    def of(
        cls, lineup: Lineup, prompt: object, options: GenerationOptions, adapter: str | None
    ) -> Self:
        _, model = lineup.find(adapter)
        ids = prompt_ids(model, prompt, options.tools, options.thinking)
        check_options(model, options)
        check_thinking(model, ids, options)
        check_length(model, ids, options)
        return cls(ids, options, adapter)

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {"options": self.options.keywords(), "chat": None}
        if isinstance(self.prompt, ChatIds):
            fields["chat"] = vars(self.prompt) | {"end": vars(self.prompt.end)}
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields = fields | {"options": GenerationOptions(**fields["options"])}
        if chat := fields.pop("chat"):
            fields["prompt"] = ChatIds(fields["prompt"], **chat | {"end": TurnEnd(**chat["end"])})
        return cls(**fields)


class Submitted(Generic[Result]):
    """A request that an `Engine` has taken. Iterating gives its text, piece by piece."""

    def __init__(self, lineup: Lineup, order: Order, seed: int) -> None:
        """`seed` serves if the options have none."""
        adapter, self._model = lineup.find(order.adapter)
        self.order, self.seed = order, seed
        self.scored_prompt = _scoring(order, adapter) if order.scores_prompt else None
        self.job = Generation(
            self._model,
            order.prompt,
            order.options,
            iter([seed]),
            streamed=True,
            adapter=adapter,
            after=self.scored_prompt,
            first_sample=order.first_sample,
        )
        self._jobs = [Job([self.scored_prompt]), self.job] if self.scored_prompt else [self.job]
        for job in self._jobs:
            for request in job.requests:
                request.cache_salt = order.cache_salt
        self._changed = threading.Condition()
        self._tokens = 0  # Of all its sequences, when readers were last woken.
        self.ended = False
        self.stopped_by: GemmaJaxError | None = None  # A cancellation, or the engine's end.
        self.on_change: Callable[[], object] = lambda: None  # Is called on the engine's thread.

    def result(self, timeout: float | None = None) -> Result:
        """What `generate` would give or raise. `TimeoutError` leaves the request running."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.ended, timeout):
                raise TimeoutError(f"The request isn't done after {timeout} seconds.")
        if self.error:
            raise self.error
        completions: Any = self.job.completions()
        return completions if self.job.options.num_return is not None else completions[0]

    def cancel(self) -> None:
        """Free its row. Its pieces end, and `result` raises, unless it was done already."""
        self.end(_Cancelled("The request was cancelled."))

    def __iter__(self) -> Iterator[str]:
        return self._pieces()

    def deltas(self) -> Iterator[Delta]:
        """The thought, the text and the tool calls, as they come."""
        return self._pieces().deltas()

    def _pieces(self) -> ReplyStream:
        tokenizer_of(self._model, "Streaming")
        if self.job.options.num_beams > 1 or self.job.options.num_return is not None:
            raise GemmaJaxError("Only one sequence can be streamed. Use the request's result().")
        return ReplyStream(self._deltas())

    @property
    def error(self) -> GemmaJaxError | None:
        return self.stopped_by or next((job.error for job in self._jobs if job.error), None)

    @property
    def done(self) -> bool:
        """Whether the engine has nothing more to do for it."""
        return all(job.done for job in self._jobs)

    def start(self, core: EngineCore) -> None:
        for job in self._jobs:
            job.start(core)

    def withdraw(self) -> None:
        """On the engine's thread, at the same step in every process."""
        for job in self._jobs:
            job.cancel()

    def advance(self) -> None:
        tokens = sum(len(request.tokens) for request in self.job.requests)
        if tokens > self._tokens:
            with self._changed:
                self._tokens = tokens
                self._changed.notify_all()
            self.on_change()

    def end(self, stopped_by: GemmaJaxError | None = None) -> None:
        with self._changed:
            if self.ended:
                return
            self.stopped_by, self.ended = stopped_by, True
            self._changed.notify_all()
        self.on_change()

    def _deltas(self) -> Generator[Delta, None, None]:
        seen = 0

        def wait() -> None:
            nonlocal seen
            with self._changed:
                self._changed.wait_for(lambda: self.ended or self._tokens > seen)
                seen = self._tokens
            if self.stopped_by:
                raise self.stopped_by

        try:
            yield from self.job.deltas(wait)
        except _Cancelled:
            return
        if self.stopped_by and not isinstance(self.stopped_by, _Cancelled):
            raise self.stopped_by


class _Cancelled(GemmaJaxError):
    pass


def _scoring(order: Order, adapter: int) -> Sequence:
    """Its row ends up holding just what the first new token needs."""
    first, rest = order.prompt[:1], order.prompt[1:]
    sampling = SamplingParams(top_logprobs=order.options.top_logprobs)
    return Sequence(first, len(rest), sampling, forced=rest, adapter=adapter)
