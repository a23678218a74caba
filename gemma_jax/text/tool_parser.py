"""How a template writes tool calls, and taking those calls out of a reply as its tokens come.

In the texts here a control token is its id between two lone surrogates, which no model can write.
So its name, spelled out by other tokens, stays text.
"""

import contextlib
import functools
import hashlib
import json
import re
import string
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.text.messages import Json, Message
from gemma_jax.text.sandbox import TEMPLATE_ADVICE, schema_violation
from gemma_jax.text.template import PROBE_TOOLS, ChatTemplate, common_words, probe_call, tag
from gemma_jax.text.tokenizer import Tokenizer

CONTROL = re.compile("\ud800([0-9]+)\ud801")
CALL_ID, CALL_ID_PATTERN = "\ud802", "[A-Za-z0-9]{9}"  # Mistral's models write an id.
BARE_KEY = "[^,{}]+"  # It ends at its last colon, since only a quoted value can have one.

_MARKER = r"\ud800[0-9]+\ud801|<[^<>\s\ud800-\ud802]+>|\[[A-Z_/]+\]"
_WORD = re.compile(f"{_MARKER}|.", re.DOTALL)
_ARGUMENTS = {"a": tag(2), "b": [1, True, {"c": "é\n"}]}

_ID_CHARACTERS = string.ascii_letters + string.digits
_SPACES = " \n"


def _control(token: int) -> str:
    return f"\ud800{token}\ud801"


@dataclass(frozen=True)
class CallFormat:
    """The text that a template writes around calls. Two calls look like this:

    opening NAME middle ARGUMENTS closing separator NAME middle ARGUMENTS closing last
    """

    opening: str
    middle: str
    closing: str
    separator: str | None  # None if the template takes one call a turn.
    last: str
    quote: str | None  # It encloses a string in Gemma's notation. None for JSON.
    end_ids: tuple[int, ...]  # What ends a turn of calls, where that differs from an answer's end.

    @property
    def marker(self) -> str | None:
        """What opens a call amid text. With none, as in Llama 3.1, a call is the whole reply."""
        found = re.match(_MARKER, self.opening)
        return found[0] if found else None

    @property
    def trigger(self) -> str:
        """The text that shows that a call has begun."""
        return self.marker or self.opening

    def tokens(self) -> set[int]:
        """The control tokens within a call."""
        parts = (self.opening, self.middle, self.quote or "", self.closing)
        return {int(token) for token in CONTROL.findall("".join(parts))}


class ToolCallParser:
    """Separates a reply's tool calls from its text, token by token.

    `salt` sets the calls' ids apart from other replies'. With `alone`, no text precedes a call.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: CallFormat,
        schemas: Mapping[str, Json],
        alone: bool,
        salt: str,
    ) -> None:
        self._tokenizer, self._syntax, self._salt = tokenizer, syntax, salt
        self._schemas = schemas
        self._trigger = syntax.trigger
        self._alone = alone or syntax.marker is None
        self._head = f"({'|'.join(map(re.escape, schemas))}){_pattern(syntax.middle)}\\s*(?={{)"
        self._closing = re.compile(rf"\s*{_pattern(syntax.closing.lstrip())}")
        self._pending = ""
        self._is_text = self._in_calls = False  # Either lasts to the end of the reply.
        self._too_slow: set[str] = set()  # Functions whose check timed out. One wait is enough.
        self.calls: list[Json] = []
        self.cut_off = False  # Set it before the end, and what may be part of a call is dropped.

    def outside_calls(self, decode: Callable[[int | None], str]) -> Callable[[int | None], str]:
        """Like a tokenizer's `decode`, but it gives only the text."""

        def step(token: int | None) -> str:
            piece = decode(token)
            if token is None:
                text = self._finish(piece)
            else:
                text = self._push(
                    _control(token) if token in self._tokenizer.control_ids else piece
                )
            return CONTROL.sub(lambda found: self._tokenizer.decode([int(found[1])]), text)

        return step

    def checked(self, call: Json) -> Json:
        """A call that breaks its schema is kept, so that its caller can tell the model why."""
        name, violation = call["function"]["name"], None
        if name not in self._too_slow:
            try:
                violation = schema_violation(self._schemas[name], call["function"]["arguments"])
            except TimeoutError:
                self._too_slow.add(name)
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
        self._pending += piece
        text = "" if self._in_calls else self._take_text()
        last_character = ("}" + self._syntax.closing)[-1]
        if self._in_calls and last_character in piece:  # Not at each token, which is quadratic.
            self._take_calls()
        return text

    def _finish(self, piece: str) -> str:
        pending = self._pending + piece
        if not self._in_calls:
            return "" if self.cut_off and not self._is_text and pending.strip() else pending
        self._take_calls()
        # Where a call is bare JSON, an answer to a schema can begin just as one does.
        return "" if self.calls or self.cut_off else pending

    def _take_text(self) -> str:
        """Take the pending text, but for what may start a call and the space before that."""
        pending, trigger = self._pending, self._trigger
        if self._alone:
            start = pending.lstrip(_SPACES)[: len(trigger)]
            self._is_text = self._is_text or not trigger.startswith(start)
            self._in_calls = not self._is_text and start == trigger
            end = len(pending) if self._is_text else 0
        else:
            self._in_calls = trigger in pending
            end = pending.index(trigger) if self._in_calls else possible_start(pending, [trigger])
            end = len(pending[:end].rstrip(_SPACES))
        self._pending = pending[end:]
        return pending[:end]

    def _take_calls(self) -> None:
        syntax = self._syntax
        while (lead := syntax.separator if self.calls else syntax.opening) is not None:
            head = re.match(rf"\s*{_pattern(lead.lstrip())}{self._head}", self._pending)
            if not head or not (found := _read_arguments(self._pending, head.end(), syntax.quote)):
                return
            arguments, end = found
            if not (closing := self._closing.match(self._pending, end)):
                return
            function = {"name": head[1], "arguments": arguments}
            self.calls.append({"id": self._id(function), "type": "function", "function": function})
            self._pending = self._pending[closing.end() :]

    def _id(self, function: Json) -> str:
        """Nine letters and digits, as Mistral's templates demand. The same reply gets the same."""
        digest = hashlib.sha256(ascii([self._salt, len(self.calls), function]).encode()).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])


def call_format(tokenizer: Tokenizer, template: ChatTemplate) -> CallFormat:
    """Learn how `template` writes calls, by comparing its renderings of an answer and of calls."""

    def marked(text: str) -> str:
        parts = tokenizer.control_pattern.split(text)
        parts[1::2] = [_control(tokenizer.token_id(name) or 0) for name in parts[1::2]]
        return "".join(parts)

    answer, one, two = map(marked, _renderings(template))
    before, _, after = answer.partition(tag(1))
    start = len(common_words(before, one, _WORD))
    quoted = re.search(f"{{a:({_MARKER}){tag(2)}", one)
    quote = quoted[1] if quoted else None
    parts = _around_calls(one[start:], quote)
    if len(parts) != 3 or not parts[0].strip():
        written = CONTROL.sub(lambda found: tokenizer.piece(int(found[1])), one[start:])
        raise GemmaJaxError(
            Option("tools"),
            " can't be used with this chat template, which doesn't write a call as a name and then "
            f"arguments in JSON or in Gemma's notation: {written!r:.200}. Leave them out.",
            TEMPLATE_ADVICE,
        )
    opening, middle, tail = parts
    end_ids: tuple[int, ...] = ()
    if tail.endswith(after):
        tail = tail.removesuffix(after)
    elif ending := re.search(rf"{CONTROL.pattern}\s*\Z", tail):
        tail, end_ids = tail[: ending.start()], (int(ending[1]),)
    closing = tail = tail.rstrip()
    separator = None
    match _around_calls(two[start:], quote):
        case [_, _, between, second_middle, _] if second_middle == middle:
            closing = common_words(between, tail, _WORD).rstrip()
            separator = between.removeprefix(closing)
    last = tail.removeprefix(closing)
    return CallFormat(opening.lstrip(), middle, closing, separator, last, quote, end_ids)


@functools.lru_cache(maxsize=8)
def _renderings(template: ChatTemplate) -> tuple[str, str, str]:
    """An answer, one call and two calls. The last is empty if the template refuses it."""

    def render(answer: Message) -> str:
        text = template.render([Message("user", tag(0)), answer], False, PROBE_TOOLS)
        return re.sub("probecal[01]", CALL_ID, text)

    calls = tuple(probe_call(_ARGUMENTS) | {"id": f"probecal{i}"} for i in range(2))
    two = ""
    with contextlib.suppress(GemmaJaxError):
        two = render(Message("assistant", tool_calls=calls))
    one = render(Message("assistant", tool_calls=calls[:1]))
    return render(Message("assistant", tag(1))), one, two


def _around_calls(text: str, quote: str | None) -> list[str]:
    """The text before, between and after the probe's names and arguments, if it has those."""
    first, *rests = text.split(PROBE_TOOLS[0]["function"]["name"])
    parts = [first]
    for rest in rests:
        start = rest.rfind("{", 0, rest.find(tag(2)))
        found = _read_arguments(rest, start, quote) if start >= 0 else None
        if found is None or found[0] != _ARGUMENTS:
            return []
        parts += [rest[:start], rest[found[1] :]]
    return parts


def _read_arguments(text: str, start: int, quote: str | None) -> tuple[Json, int] | None:
    """The object that opens at `start`, and where it ends. None if no whole one is there."""
    mark = re.escape(quote or '"')
    string = f"{mark}.*?{mark}" if quote else r'"(?:[^"\\]|\\.)*+"'
    depth = 0
    for part in re.compile(f"{string}|{mark}|[{{}}]", re.DOTALL).finditer(text, start):
        if part[0] == (quote or '"'):  # A string that is still open.
            return None
        depth += {"{": 1, "}": -1}.get(part[0], 0)
        if depth == 0:
            written = text[start : part.end()]
            with contextlib.suppress(ValueError, RecursionError):
                source = _as_json(written, quote) if quote else written
                return json.loads(source, parse_float=_finite), part.end()
            return None
    return None


def _as_json(written: str, quote: str) -> str:
    parts = written.split(quote)
    key = re.compile(f"(?<=[{{,])({BARE_KEY}):")
    parts[::2] = [key.sub(lambda found: json.dumps(found[1]) + ":", part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return "".join(parts)


def _finite(number: str) -> float:
    """1e999 is JSON, but infinity can't be written as JSON again."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _pattern(literal: str) -> str:
    return re.escape(literal).replace(CALL_ID, CALL_ID_PATTERN)


def possible_start(text: str, strings: Sequence[str]) -> int:
    """The first index from which more text could complete one of `strings`, or else the end."""
    longest = max(map(len, strings), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(each.startswith(text[start:]) for each in strings):
            return start
    return len(text)
