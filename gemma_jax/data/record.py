"""A row of a file before it has a meaning: its fields, their usual names, and their cells."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gemma_jax.errors import GemmaJaxError

PROMPTS = ("prompt", "instruction", "question")
CONTEXTS = ("context", "input")
ANSWERS = ("completion", "output", "response", "answer")
CONVERSATIONS = ("messages", "conversations")
SYSTEMS = ("system", "system_prompt", "system_message")
IDS = ("input_ids", "prompt_token_ids")
# These often mean something else, so they count only in a row that has none of the above.
RARE_PROMPTS = ("problem", "query")
RARE_ANSWERS = ("generation", "solution")
RARE_CONVERSATIONS = ("conversation", "dialog", "dialogue", "chat")

PREFERENCES = ("chosen", "rejected", "preferred_output", "non_preferred_output")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

# A line of a table that has one of these is its header.
COLUMNS = frozenset(
    {*PROMPTS, *RARE_PROMPTS, *ANSWERS, *CONVERSATIONS, *IDS, "input", "text", "segments"}
)
# Where a file has too many unused fields to name them all, these still are.
_MEANINGFUL = COLUMNS.union(
    CONTEXTS, SYSTEMS, PREFERENCES, MEDIA, ("history", "tools", "label", "labels", "weight")
)

# These say which row it is, so leaving them unused needs no mention.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uuid|hash)|source|split|url|meta|metadata|timestamp|created_at"
    r"|unnamed:_\d+|column_1|__index_level_\d+__"
)

MAX_CHARACTERS = 4_000_000  # The limit for one record. The longest context holds about 500,000.

_UNDECODED = re.compile("[\udc80-\udcff]")

_MAX_NAMED = 20
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")

_ENDPOINTS = ("/completions", "/responses")

Turns = list[Any]


@dataclass(frozen=True)
class Record:
    line: int  # Where it starts, from 1. In a source with no lines, its number.
    fields: dict[str, Any] | None = None
    error: str | None = None
    plain: bool = False  # A line of a text file. Its one field is "text".
    tabular: bool = False  # A row of CSV, TSV or Parquet.


def key(name: object) -> str:
    """A field's normalised name, which is the same for "System Prompt" and "system_prompt"."""
    return "_".join(str(name).lower().replace("-", " ").split())


def text_error(source: str) -> str | None:
    """Why the text of a record can't be used, if it can't."""
    if len(source) >= MAX_CHARACTERS:
        return f"It is longer than the limit of {MAX_CHARACTERS:,} characters."
    if _UNDECODED.search(source):
        return "It isn't valid UTF-8. Save the file as UTF-8."
    return None


def check_columns(columns: Iterable[object], name: str) -> None:
    seen = set()
    for column in columns:
        if column in seen:
            raise GemmaJaxError(f"{name} has two columns named {column!r}. Rename one.")
        seen.add(column)


class Fields:
    """A row's values by normalised name (`key`). An empty one is absent, as in a table."""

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
            name = key(spelling)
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

    def take_list(self, name: str, items: str) -> list[Any]:
        """The list in a cell, which may hold it as text. `items` describes them for an error."""
        value = decoded(self.take(name))
        if not isinstance(value, list):
            raise GemmaJaxError(f"Its {name} must be a list of {items}, not {value!r:.60}.")
        return value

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
        unnamed = [name for name in fields.unused() if name not in self._named]
        new = [name for name in unnamed if not _BOOKKEEPING.fullmatch(name)]
        # Rows that each have names of their own must not fill the memory, or the screen.
        room = _MAX_NAMED - len(self._named)
        meaningful = [name for name in new if name in _MEANINGFUL]
        others = [name for name in new if name not in _MEANINGFUL]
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


def fields_of(given: Mapping[str, Any]) -> Fields:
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
    elif isinstance(inner := fields.peek("input"), dict) and "messages" in inner:
        fields.add(fields.remove("input"))  # As in OpenAI's preference files.
    return fields


def _is_request(fields: Fields, name: str) -> bool:
    value = fields.peek(name)
    if not isinstance(value, dict) or "prompt" in fields or "messages" in fields:
        return False
    return not value.keys().isdisjoint(("messages", "prompt", "input"))


def _with_our_names(request: dict[str, Any]) -> dict[str, Any]:
    if request.get("n") == 1:
        del request["n"]
    renamed = {"n": "num_return", "max_output_tokens": "max_new_tokens"}
    if "input" in request:  # The Responses API.
        renamed |= {"input": "messages", "instructions": "system", "text": "response_format"}
        if isinstance(request["input"], str):
            request["input"] = [{"role": "user", "content": request["input"]}]
    return {renamed.get(name, name): value for name, value in request.items()}


def read_turns(fields: Fields, name: str) -> Turns:
    return fields.take_list(name, "messages in JSON")
