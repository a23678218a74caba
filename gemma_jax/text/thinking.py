"""Gemma 4's thoughts, which it writes between two control tokens, apart from its answer."""

from collections.abc import Sequence
from typing import NamedTuple

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.tokenizer import Tokenizer

THINK = "<|think|>"  # In a prompt, it asks for a thought.
THOUGHT_KEYS = ("reasoning_content", "reasoning")  # Of a message. We write the first.
_LABEL = "thought\n"


class Channel(NamedTuple):
    opening: int
    closing: int


def channel_of(tokenizer: Tokenizer | None) -> Channel | None:
    if tokenizer is None:
        return None
    opening, closing = tokenizer.token_id("<|channel>"), tokenizer.token_id("<channel|>")
    return None if opening is None or closing is None else Channel(opening, closing)


def needed_channel(tokenizer: Tokenizer) -> Channel:
    if channel := channel_of(tokenizer):
        return channel
    raise GemmaJaxError(
        Option("thinking"),
        " needs a model like Gemma 4, whose vocabulary has a <|channel> to think in. Leave it out.",
    )


def open_thought(tokenizer: Tokenizer, channel: Channel, prompt: Sequence[int]) -> Sequence[int]:
    """The end of `prompt`, from the start of a thought that it leaves open. Else nothing."""
    for start in reversed(range(len(prompt))):
        if prompt[start] in tokenizer.control_ids:
            return prompt[start:] if prompt[start] == channel.opening else ()
    return ()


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
        """Whether `token` is no part of the answer. None ends the reply."""
        if token is None or token in self._channel:
            self._end()
            self._is_open = self._at_label = token == self._channel.opening
            return token is not None
        if self._is_open:
            self._add(self._decode(token))
        return self._is_open

    def read(self) -> str:
        """What has come since the last call."""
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
