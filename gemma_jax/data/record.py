"""A row of a file before its fields have a meaning, and the usual names of those fields."""

import re
from collections.abc import Iterable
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
MEANINGFUL = COLUMNS.union(
    CONTEXTS, SYSTEMS, PREFERENCES, MEDIA, ("history", "tools", "label", "labels", "weight")
)

_BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uuid|hash)|source|split|url|meta|metadata|timestamp|created_at"
    r"|unnamed:_\d+|column_1|__index_level_\d+__"
)

MAX_CHARACTERS = 4_000_000  # In one record. The longest context holds about 500,000.

_UNDECODED = re.compile("[\udc80-\udcff]")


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


def is_bookkeeping(name: str) -> bool:
    """Whether a field says which row this is, so that leaving it unused needs no mention."""
    return bool(_BOOKKEEPING.fullmatch(name))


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
