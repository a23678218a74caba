"""A request's tokens as text, while they come."""

import dataclasses
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal

from gemma_jax.engine.request import Sequence
from gemma_jax.text.messages import Json
from gemma_jax.text.stream import Detokenizer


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

    def __init__(self, request: Sequence, stream: Detokenizer) -> None:
        self.request, self._stream, self._calls = request, stream, stream.calls
        self._count = 0
        self.tool_calls: list[Json] = []  # All that have been read.
        self.ended = False  # All has been read, however the request ended.

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """Once it has ended. The text that was held back can complete a stop string."""
        stopped = self.request.finish_reason == "stop" or self._stream.stopped
        return "stop" if stopped else "length"

    def read(self) -> list[Delta]:
        """What has come since the last call. It never waits."""
        request, deltas = self.request, []
        ending = request.finish_reason  # Read first: the engine may be adding tokens.
        for token in request.tokens[self._count :]:
            is_ending = token in request.sampling.stop_ids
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
