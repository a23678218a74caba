"""What generating and scoring return: whole results, and a reply's text as it is generated."""

import dataclasses
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from gemma_jax.engine.sequence import Sequence
from gemma_jax.text.detokenizer import Detokenizer
from gemma_jax.text.messages import Json

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """One generated sequence, as `Model.generate` and `Chat.send` return it.

    Attributes:
        text: The new text, without the end-of-sequence token, the stop string, the thought or the
            tool calls. It is None if the model has no tokenizer.
        tokens: The new token ids, including the one that ended the sequence.
        logprobs: Each token's log-probability under the model, before penalties and temperature.
        finish_reason: "length" if `max_new_tokens` cut the reply short, and otherwise "stop".
        top_logprobs: With that option, each step's likeliest tokens as `{id: logprob}`.
        score: With beam search, the summed log-probability / length ** length_penalty.
        prompt_tokens: The length of the prompt.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        tool_calls: The calls that the model made, as in OpenAI's messages. A call that doesn't
            fit its schema has an "error" key.
        thought: What a thinking model wrote before its answer, or None.

    Example:
        >>> out = model.generate("one two three", max_new_tokens=2)
        >>> out.text, len(out.tokens), out.finish_reason
        (' four five', 2, 'length')
    """

    text: str | None
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    top_logprobs: list[dict[int, float]] | None = None
    score: float | None = None
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    tool_calls: list[Json] = field(default_factory=list)
    thought: str | None = None


@dataclass(frozen=True)
class Score:
    """How likely a continuation is, as `Model.score` returns it.

    Attributes:
        tokens: The continuation's token ids.
        logprobs: The log-probability of each.
        is_greedy: Whether greedy decoding would generate this continuation.

    Example:
        >>> score = model.score("one two three", " four five")
        >>> len(score.logprobs), score.is_greedy, score.logprob > -1
        (2, True, True)
    """

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool

    @property
    def logprob(self) -> float:
        """The sum of `logprobs`."""
        return math.fsum(self.logprobs)


@dataclass(frozen=True)
class Delta:
    """What one token adds to a streamed reply, as `ReplyStream.deltas` yields it.

    Text that may be part of a stop string or of a character is held back until that is known.

    Attributes:
        index: The token's index among the new tokens. It is None for a last delta, which has the
            text that was held back.
        text: The new text of the answer.
        tool_calls: The tool calls that this token completes.
        thought: The new text of the thought.
        finish_reason: Set only if `index` is None. Read the stream's own `finish_reason` instead.

    Example:
        >>> stream = model.stream("one two three", max_new_tokens=2)
        >>> [(delta.index, delta.text) for delta in stream.deltas()]
        [(0, ' four'), (1, ' five')]
    """

    index: int | None
    text: str
    tool_calls: tuple[Json, ...] = ()
    thought: str = ""
    finish_reason: FinishReason | None = None


class ReplyStream(Iterator[str]):
    """An iterator over a reply's text, as `Model.stream` and `Chat.stream` return it.

    Its pieces are whole characters, and join to the text that `generate` would return.

    Attributes:
        thought: The thought that has been read so far, or None.
        tool_calls: The tool calls that have been read so far.
        finish_reason: "stop" or "length" once the stream has been read to its end, and else None.

    Example:
        >>> stream = model.stream("one two three", max_new_tokens=2)
        >>> "".join(stream), stream.finish_reason
        (' four five', 'length')
    """

    def __init__(self, deltas: Generator[Delta, None, None]) -> None:
        self._deltas = deltas
        self.thought: str | None = None
        self.finish_reason: FinishReason | None = None
        self.tool_calls: list[Json] = []

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.text)

    def deltas(self) -> Iterator[Delta]:
        """Yield each `Delta`, which has the thought and the tool calls as well as the text.

        Example:
            >>> next(model.stream("one two three", max_new_tokens=2).deltas()).text
            ' four'
        """
        for delta in self._deltas:
            if delta.thought:
                self.thought = (self.thought or "") + delta.thought
            self.tool_calls += delta.tool_calls
            self.finish_reason = delta.finish_reason
            if delta.text or delta.thought or delta.tool_calls:
                yield delta

    def close(self) -> None:
        """Stop generating, and end the stream.

        Example:
            >>> stream = model.stream("one two three")
            >>> stream.close()
            >>> list(stream)
            []
        """
        self._deltas.close()


class ReplyReader:
    """Turns a sequence's tokens into deltas. It may run on another thread than the engine."""

    def __init__(self, sequence: Sequence, detokenizer: Detokenizer) -> None:
        self.sequence = sequence
        self._detokenizer = detokenizer
        self._calls = detokenizer.calls
        self._tokens_read = 0
        self.tool_calls: list[Json] = []  # All that have been read.
        self.ended = False  # All has been read, however the request ended.

    @property
    def finish_reason(self) -> FinishReason:
        """Valid once it has ended. The text that was held back can complete a stop string."""
        stopped = self.sequence.finish_reason == "stop" or self._detokenizer.stopped
        return "stop" if stopped else "length"

    def has_more(self) -> bool:
        """Whether `read` would give something."""
        return (
            len(self.sequence.tokens) > self._tokens_read or self.sequence.finish_reason is not None
        )

    def read(self) -> list[Delta]:
        """The deltas of the tokens that have arrived since the last call. It never waits."""
        sequence, deltas = self.sequence, []
        reason = sequence.finish_reason  # Read first: the engine may be adding tokens.
        for token in sequence.tokens[self._tokens_read :]:
            text = "" if token in sequence.sampling.stop_ids else self._detokenizer.push(token)
            deltas.append(self._delta(self._tokens_read, text))
            self._tokens_read += 1
        if reason in ("stop", "length") and not self.ended:
            if self._calls:
                self._calls.cut_off = reason == "length"
            last = self._delta(None, self._detokenizer.finish())
            deltas.append(dataclasses.replace(last, finish_reason=self.finish_reason))
        self.ended = reason is not None
        return deltas

    def _delta(self, index: int | None, text: str) -> Delta:
        new = []
        if self._calls:
            new = list(map(self._calls.checked, self._calls.calls[len(self.tool_calls) :]))
        self.tool_calls += new
        thoughts = self._detokenizer.thoughts
        return Delta(index, text, tuple(new), thoughts.read() if thoughts else "")
