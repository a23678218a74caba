"""The fields of one row, with a record of which were used, so that none is dropped unseen."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from gemma_jax.data import names
from gemma_jax.errors import GemmaJaxError

_MAX_NAMED = 20
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")


class Fields:
    """Names are in the form of `names.key`. A table can't tell empty from absent, so nor do we."""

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
            name = names.key(spelling)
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
        """The value, or None."""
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
    """The names that the rows of a file left unused, each given out once."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def new_in(self, fields: Fields) -> list[str]:
        new = [
            name
            for name in fields.unused()
            if name not in self._named and not names.is_bookkeeping(name)
        ]
        # Rows that each have names of their own must not fill the memory, or the screen.
        room = _MAX_NAMED - len(self._named)
        meaningful = [name for name in new if name in names.MEANINGFUL]
        others = [name for name in new if name not in names.MEANINGFUL]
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
    """Whether `value` is a list of messages, or text that sets out to be one."""
    if isinstance(value, str):
        return bool(_TURNS_AS_TEXT.match(value) and _ROLE_KEY.search(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
