"""Takes the tool calls out of a reply as its tokens come. A grammar has kept them well formed."""

import hashlib
import re
import string
from collections.abc import Callable, Mapping

from gemma_jax.errors import warn
from gemma_jax.text.call_format import (
    CALL_ID,
    CALL_ID_PATTERN,
    CONTROL,
    CallFormat,
    control,
    read_arguments,
)
from gemma_jax.text.messages import Json
from gemma_jax.text.sandbox import schema_violation
from gemma_jax.text.tokenizer import Tokenizer

_ID_CHARACTERS = string.ascii_letters + string.digits
_SPACES = " \n"


class ToolCallParser:
    """`salt` tells this reply's ids from any other's. With `alone`, no text can precede a call."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        form: CallFormat,
        schemas: Mapping[str, Json],
        alone: bool,
        salt: str,
    ) -> None:
        self._tokenizer, self._form, self._salt = tokenizer, form, salt
        self._schemas = schemas
        self._trigger = form.marker or form.opening
        self._alone = alone or form.marker is None
        self._head = f"({'|'.join(map(re.escape, schemas))}){_pattern(form.middle)}\\s*(?={{)"
        self._held = ""
        self._is_text = self._in_calls = False  # Either lasts to the end of the reply.
        self.calls: list[Json] = []
        self.cut_off = False  # Set it before the end, and what may be part of a call is dropped.

    def outside_calls(self, decode: Callable[[int | None], str]) -> Callable[[int | None], str]:
        """Like a tokenizer's `decode`, but it gives only the text."""

        def step(token: int | None) -> str:
            piece = decode(token)
            if token is None:
                text = self._finish(piece)
            else:
                text = self._push(control(token) if token in self._tokenizer.control_ids else piece)
            return CONTROL.sub(lambda found: self._tokenizer.decode([int(found[1])]), text)

        return step

    def checked(self, call: Json) -> Json:
        """A call that breaks its schema is kept, so that its caller can tell the model why."""
        function = call["function"]
        violation = schema_violation(self._schemas[function["name"]], function["arguments"])
        if violation is None:
            warn(
                "A tool's schema isn't valid JSON Schema, or took too long to evaluate, so its "
                "call was checked only by the grammar."
            )
        elif violation:
            warn(
                "A tool call breaks a part of its schema that no grammar can enforce. The call's "
                '"error" says how.'
            )
        return call | {"error": violation} if violation else call

    def _push(self, piece: str) -> str:
        self._held += piece
        text = "" if self._in_calls else self._take_text()
        last_character = ("}" + self._form.closing)[-1]
        if self._in_calls and last_character in piece:  # Not at each token, which is quadratic.
            self._take_calls()
        return text

    def _finish(self, piece: str) -> str:
        held = self._held + piece
        if not self._in_calls:
            return "" if self.cut_off and not self._is_text and held.strip() else held
        self._take_calls()
        # Where a call is bare JSON, an answer to a schema can begin just as one does.
        return "" if self.calls or self.cut_off else held

    def _take_text(self) -> str:
        """All that can't be the start of a call, or the space before one."""
        held, trigger = self._held, self._trigger
        if self._alone:
            start = held.lstrip(_SPACES)[: len(trigger)]
            self._is_text = self._is_text or not trigger.startswith(start)
            self._in_calls = not self._is_text and start == trigger
            end = len(held) if self._is_text else 0
        else:
            self._in_calls = trigger in held
            end = held.index(trigger) if self._in_calls else _possible_start(held, trigger)
            end = len(held[:end].rstrip(_SPACES))
        self._held = held[end:]
        return held[:end]

    def _take_calls(self) -> None:
        form = self._form
        while (lead := form.separator if self.calls else form.opening) is not None:
            head = re.match(rf"\s*{_pattern(lead.lstrip())}{self._head}", self._held)
            found = read_arguments(self._held, head.end(), form.quote) if head else None
            if head is None or found is None:
                return
            arguments, end = found
            closing = re.compile(rf"\s*{_pattern(form.closing.lstrip())}").match(self._held, end)
            if closing is None:
                return
            function = {"name": head[1], "arguments": arguments}
            self.calls.append({"id": self._id(function), "type": "function", "function": function})
            self._held = self._held[closing.end() :]

    def _id(self, function: Json) -> str:
        """Nine letters and digits, as Mistral's templates demand. The same reply gets the same."""
        digest = hashlib.sha256(ascii([self._salt, len(self.calls), function]).encode()).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])


def _pattern(literal: str) -> str:
    return re.escape(literal).replace(CALL_ID, CALL_ID_PATTERN)


def _possible_start(text: str, trigger: str) -> int:
    starts = range(max(0, len(text) - len(trigger)), len(text))
    return next((start for start in starts if trigger.startswith(text[start:])), len(text))
