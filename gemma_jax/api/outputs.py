"""What generating and scoring return: whole results, and a reply's text as it is generated."""

import dataclasses
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from gemma_jax.engine.sequence import Sequence
from gemma_jax.text.detokenizer import Detokenizer
from gemma_jax.text.messages import Json


@dataclass(frozen=True)
class Completion:
    text: str | None  # None where the model has no tokenizer.
    tokens: list[int]  # The new tokens, with the ending token if there was one.
    logprobs: list[float]  # The model's own, before penalties and temperature.
    finish_reason: Literal["stop", "length"]
    top_logprobs: list[dict[int, float]] | None = None
    score: float | None = None  # A beam's summed log-probability / length ** length_penalty.
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)  # Of the prompt: reused, not computed.
    tool_calls: list[Json] = field(default_factory=list)  # As a message has them; not in `text`.
    thought: str | None = None  # What it wrote before its answer, which is `text`.


@dataclass(frozen=True)
class Score:
    tokens: list[int]  # The continuation's.
    logprobs: list[float]
    is_greedy: bool  # Whether greedy decoding would write it.

    @property
    def logprob(self) -> float:
        return math.fsum(self.logprobs)


@dataclass(frozen=True)
class Delta:
    """What can be shown once a token has come. The last, with no token, is what was held back."""

    index: int | None  # Of the token, among the request's new ones.
    text: str
    tool_calls: tuple[Json, ...] = ()  # Those that it completes, as a `Message` has them.
    thought: str = ""
    finish_reason: Literal["stop", "length"] | None = None  # Only the last has one.


class ReplyReader:
    """It may be on another thread than the engine."""

    def __init__(self, sequence: Sequence, stream: Detokenizer) -> None:
        self.sequence, self._stream, self._calls = sequence, stream, stream.calls
        self._count = 0
        self.tool_calls: list[Json] = []  # All that have been read.
        self.ended = False  # All has been read, however the request ended.

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """Once it has ended. The text that was held back can complete a stop string."""
        stopped = self.sequence.finish_reason == "stop" or self._stream.stopped
        return "stop" if stopped else "length"

    def has_more(self) -> bool:
        """Whether `read` would give something."""
        return len(self.sequence.tokens) > self._count or self.sequence.finish_reason is not None

    def read(self) -> list[Delta]:
        """What has come since the last call. It never waits."""
        sequence, deltas = self.sequence, []
        ending = sequence.finish_reason  # Read first: the engine may be adding tokens.
        for token in sequence.tokens[self._count :]:
            is_ending = token in sequence.sampling.stop_ids
            deltas.append(self._delta(self._count, "" if is_ending else self._stream.push(token)))
            self._count += 1
        if ending in ("stop", "length") and not self.ended:
            if self._calls:
                self._calls.cut_off = ending == "length"
            last = self._delta(None, self._stream.finish())
            deltas.append(dataclasses.replace(last, finish_reason=self.finish_reason))
        self.ended = ending is not None
        return deltas

    def _delta(self, index: int | None, text: str) -> Delta:
        new = []
        if self._calls:
            new = list(map(self._calls.checked, self._calls.calls[len(self.tool_calls) :]))
        self.tool_calls += new
        thoughts = self._stream.thoughts
        return Delta(index, text, tuple(new), thoughts.read() if thoughts else "")


class ReplyStream(Iterator[str]):
    """An answer's text, piece by piece. `thought` and `tool_calls` have what has come so far."""

    def __init__(self, deltas: Generator[Delta, None, None]) -> None:
        self._deltas = deltas
        self.thought: str | None = None
        self.finish_reason: Literal["stop", "length"] | None = None  # Once all has been read.
        self.tool_calls: list[Json] = []

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.text)

    def deltas(self) -> Iterator[Delta]:
        """In place of the text alone: the thought, the text and the tool calls, as they come."""
        for delta in self._deltas:
            if delta.thought:
                self.thought = (self.thought or "") + delta.thought
            self.tool_calls += delta.tool_calls
            self.finish_reason = delta.finish_reason
            if delta.text or delta.thought or delta.tool_calls:
                yield delta

    def close(self) -> None:
        self._deltas.close()
