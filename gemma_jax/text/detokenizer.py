"""Turns generated tokens into text as they come, and watches for stop strings."""

from collections.abc import Sequence

from gemma_jax.text.thinking import ThoughtReader
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.text.tool_parser import ToolCallParser


class Detokenizer:
    """Gives out text once it is whole characters and can't be the start of a stop string.

    The text continues `prompt_ids`, so a leading space is kept. `text` is all that was given out.
    With `calls`, tool calls go there: they are no part of the text, and no stop string cuts one.
    The same goes for `thoughts`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] = (),
        stop: tuple[str, ...] = (),
        calls: ToolCallParser | None = None,
        thoughts: ThoughtReader | None = None,
    ):
        decode = tokenizer.decoder(continuing=len(prompt_ids) > 0)
        self._decode = calls.outside_calls(decode) if calls else decode
        self.calls, self.thoughts = calls, thoughts
        self._stop = stop
        self._pending = ""
        self.text = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is safe to show now that `token` has come."""
        return self._advance(token)

    def finish(self) -> str:
        """The text that was held back. A character that was cut off becomes U+FFFD."""
        return self._advance(None)

    def _advance(self, token: int | None) -> str:
        if self.stopped or (self.thoughts and self.thoughts.takes(token)):
            return ""
        pending = self._pending + self._decode(token)
        if matches := [pending.index(stop) for stop in self._stop if stop in pending]:
            self.stopped = True
            end = min(matches)
        else:
            end = len(pending) if token is None else self._possible_stop(pending)
        self._pending = pending[end:]
        self.text += pending[:end]
        return pending[:end]

    def _possible_stop(self, text: str) -> int:
        """The first index from which more text could complete a stop string."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
