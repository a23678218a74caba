"""The fields of one row, which remember whether they were used, and the parsing of their cells."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from gemma_jax.data import record
from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.messages import role_of

_MAX_NAMED = 20
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")

_ENDPOINTS = ("/completions", "/responses")

Turns = list[Any]


class Fields:
    """A row's values by normalised name (`record.key`). An empty one is absent, as in a table."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        self._clashes: dict[str, str] = {}
        self._used: set[str] = set()
        self.add(given)

    def add(self, given: Mapping[str, Any]) -> None:
        for spelling, value in given.items():
            if is_empty(value):
                continue
            name = record.key(spelling)
            if name not in self._values:
                self._values[name] = value
                self._spellings[name] = spelling
            elif value != self._values[name]:
                self._clashes[name] = spelling

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def peek(self, name: str) -> Any:
        """The value, or None. It still counts as unused."""
        return self._values.get(name)

    def take(self, name: str) -> Any:
        """The value, or None. It now counts as used."""
        if name in self._clashes:
            both = f"{self._spellings[name]!r} and {self._clashes[name]!r}"
            raise GemmaJaxError(f"It has both {both}. Keep one of them.")
        self._used.add(name)
        return self._values.get(name)

    def remove(self, name: str) -> Any:
        """The value, or None. The name is then free for another."""
        return self._values.pop(name, None)

    def text(self, name: str) -> str:
        value = self.take(name)
        if not is_text(value):
            raise GemmaJaxError(f"Its {name} should be text, not {value!r:.60}.")
        return value if isinstance(value, str) else json.dumps(value)

    def first_of(self, choices: Iterable[str]) -> str | None:
        return next((name for name in choices if name in self), None)

    def one_of(self, choices: Iterable[str]) -> str | None:
        found = [name for name in choices if name in self]
        if len(found) > 1:
            raise GemmaJaxError(f"It has both {found[0]} and {found[1]}. Keep one of them.")
        return found[0] if found else None

    def unused(self) -> list[str]:
        return [name for name in self._values if name not in self._used]

    def __str__(self) -> str:
        return ", ".join(repr(self._spellings[name]) for name in self._values)[:200] or "nothing"


class UnusedFields:
    """Reports each name that the rows of a file leave unused, once."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def new_in(self, fields: Fields) -> list[str]:
        new = [
            name
            for name in fields.unused()
            if name not in self._named and not record.is_bookkeeping(name)
        ]
        # Rows that each have names of their own must not fill the memory, or the screen.
        room = _MAX_NAMED - len(self._named)
        meaningful = [name for name in new if name in record.MEANINGFUL]
        others = [name for name in new if name not in record.MEANINGFUL]
        shown = meaningful + others[: max(room, 0)]
        self._named.update(shown)
        return shown


def is_empty(value: object) -> bool:
    if isinstance(value, str | list | dict):
        return not value
    return value is None or (isinstance(value, float) and value != value)  # pandas' empty cell.


def is_text(value: object) -> bool:
    return isinstance(value, str | int | float)


def decoded(value: Any) -> Any:
    """A list or an object that a table's cell holds as text. Anything else is left as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:  # pandas' to_csv writes Python's form. This reads literals and runs nothing.
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def looks_like_turns(value: object) -> bool:
    """Whether `value` is a list of messages, or text that starts like one."""
    if isinstance(value, str):
        return bool(_TURNS_AS_TEXT.match(value) and _ROLE_KEY.search(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def opened(given: Mapping[str, Any]) -> Fields:
    """The fields of a row. A request in OpenAI's or Anthropic's batch format is unwrapped."""
    fields = Fields(given)
    wrapper = next((name for name in ("body", "params") if _is_request(fields, name)), None)
    if wrapper:
        request = dict(fields.remove(wrapper))
        fields.remove("method")
        url = str(fields.remove("url") or "")
        if url and not url.rstrip("/").endswith(_ENDPOINTS):
            raise GemmaJaxError(
                f"It is a request to {url!r:.60}. Only completions, chat completions and "
                "responses are read."
            )
        fields.add(_with_our_names(request))
    elif _wraps_messages(fields.peek("input")):  # OpenAI's preference files.
        fields.add(fields.remove("input"))
    return fields


def _is_request(fields: Fields, name: str) -> bool:
    value = fields.peek(name)
    if not isinstance(value, dict) or "prompt" in fields or "messages" in fields:
        return False
    return not value.keys().isdisjoint(("messages", "prompt", "input"))


def _wraps_messages(value: object) -> bool:
    return isinstance(value, dict) and "messages" in value


def _with_our_names(request: dict[str, Any]) -> dict[str, Any]:
    if request.get("n") == 1:
        del request["n"]
    renamed = {"n": "num_return", "max_output_tokens": "max_new_tokens"}
    if "input" in request:  # The Responses API.
        renamed |= {"input": "messages", "instructions": "system", "text": "response_format"}
        if isinstance(request["input"], str):
            request["input"] = [{"role": "user", "content": request["input"]}]
    return {renamed.get(name, name): value for name, value in request.items()}


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def is_answer(message: object) -> bool:
    return role_of(message) == "assistant"


def is_system(message: object) -> bool:
    return role_of(message) in ("system", "developer")


def content_of(message: object) -> object:
    return message.get("content", message.get("value")) if isinstance(message, dict) else None


def read_turns(fields: Fields, name: str) -> Turns:
    value = decoded(fields.take(name))
    if not isinstance(value, list):
        raise GemmaJaxError(f"Its {name} must be a list of messages in JSON, not {value!r:.60}.")
    return value


def read_history(fields: Fields) -> Turns:
    """Earlier turns, as messages or as LLaMA-Factory's pairs of a question and its answer."""
    if not isinstance(decoded(fields.peek("history")), list):
        return []
    turns = []
    for item in decoded(fields.take("history")):
        if isinstance(item, dict):
            turns.append(item)
        elif isinstance(item, list) and len(item) == 2:
            turns += [turn("user", item[0]), turn("assistant", item[1])]
        else:
            raise GemmaJaxError('Its history must look like [["a question", "its answer"]].')
    return turns


def read_tools(fields: Fields) -> list[Any] | None:
    """The list in a row's cell. Like turns, tools stay plain values, for `text.tools` to read."""
    name = fields.one_of(("tools", "functions"))
    if name is None:
        return None
    tools = decoded(fields.take(name))
    if not isinstance(tools, list):
        raise GemmaJaxError(f"Its {name} must be a list of JSON schemas, not {tools!r:.60}.")
    return [decoded(tool) for tool in tools] or None
