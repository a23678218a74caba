"""A row of a file before its fields have a meaning, and the limits on its text."""

import re
from dataclasses import dataclass
from typing import Any

MAX_CHARACTERS = 4_000_000  # In one record. The longest context holds about 500,000.

_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Record:
    line: int  # Where it starts, from 1. In a source with no lines, its number.
    fields: dict[str, Any] | None = None
    error: str | None = None
    plain: bool = False  # A line of a text file. Its one field is "text".
    tabular: bool = False  # A row of CSV, TSV or Parquet.


def fault_in(source: str) -> str | None:
    """Why the text of a record can't be used, if it can't."""
    if len(source) >= MAX_CHARACTERS:
        return f"It is longer than the limit of {MAX_CHARACTERS:,} characters."
    if _UNDECODED.search(source):
        return "It isn't valid UTF-8. Save the file as UTF-8."
    return None
