"""Turns generated tokens into text as they come, apart from thoughts, calls and stop strings."""

from collections.abc import Sequence

from gemma_jax.text.template import Channel, open_thought
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.text.tool_parser import ToolCallParser, possible_start

_LABEL = "thought\n"  # A thought begins with this.


class ThoughtReader:
    """Takes a reply's thoughts out of its tokens, without their label and their last line end."""

    def __init__(self, tokenizer: Tokenizer, channel: Channel, prompt: Sequence[int]) -> None:
        self._channel, self._decode = channel, tokenizer.decoder(continuing=True)
        self._is_open = self._at_label = self._has_text = False
        self._pending = self._unread = self._gap = ""
        for token in open_thought(tokenizer, channel, prompt):  # As after a tool's result.
            self.takes(token)
        self._unread = ""

    def takes(self, token: int | None) -> bool:
        """Read `token`, and return whether it belongs to a thought. None ends the reply."""
        if token is None or token in self._channel:
            self._end()
            self._is_open = self._at_label = token == self._channel.opening
            return token is not None
        if self._is_open:
            self._add(self._decode(token))
        return self._is_open

    def read(self) -> str:
        """The text of thoughts that has come since the last call."""
        text, self._unread = self._unread, ""
        return text

    def _add(self, piece: str) -> None:
        text = self._pending + piece
        if self._at_label and _LABEL.startswith(text):
            self._pending = text
            return
        if self._at_label:
            text, self._at_label = text.removeprefix(_LABEL), False
        shown = text.removesuffix("\n")
        self._pending = text[len(shown) :]
        self._show(shown)

    def _end(self) -> None:
        self._show(self._decode(None))
        self._pending, self._gap = "", "\n" if self._has_text else ""

    def _show(self, text: str) -> None:
        if text:
            self._unread += self._gap + text
            self._gap, self._has_text = "", True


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

    def push(self, token: int | None) -> str:
        """The text that is safe to show now that `token` has come. None ends the reply."""
        if self.stopped or (self.thoughts and self.thoughts.takes(token)):
            return ""
        pending = self._pending + self._decode(token)
        if matches := [pending.index(stop) for stop in self._stop if stop in pending]:
            self.stopped = True
            end = min(matches)
        else:
            end = len(pending) if token is None else possible_start(pending, self._stop)
        self._pending = pending[end:]
        self.text += pending[:end]
        return pending[:end]

    def finish(self) -> str:
        """The text that was held back. A character that was cut off becomes U+FFFD."""
        return self.push(None)
