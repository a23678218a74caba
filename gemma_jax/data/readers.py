"""Reads text lines, JSON Lines, JSON, CSV and Parquet, a record at a time, as people save them."""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from typing import IO, TextIO

from gemma_jax import gcs
from gemma_jax.data import record
from gemma_jax.data.arrow import read_parquet
from gemma_jax.data.record import MAX_CHARACTERS, Record, text_error
from gemma_jax.data.tables import has_header, looks_like_header, read_table
from gemma_jax.errors import GemmaJaxError

_KINDS = {".txt": "text", ".csv": "table", ".tsv": "table"}
_KINDS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
SUFFIXES = frozenset({*_KINDS, ".parquet", ".arrow", ".gz", ".xlsx"})  # Of files of data.

_PARQUET = b"PAR1"
_ARROW = "an Arrow file. Save it as Parquet, with dataset.to_parquet"
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip file. Save it as CSV or JSON Lines",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "a gzip file. Unpack it first",
    b"\x28\xb5\x2f\xfd": "a Zstandard file. Unpack it first",
    b"ARROW1": _ARROW,
    b"\xff\xff\xff\xff": _ARROW,
    _PARQUET: "a Parquet file, not text",
}
_JSON_START = re.compile(r'\s*(\[|\[?\s*\{)\s*($|"[^"]*"\s*[:,])')
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*"[^"]+"\s*:')
_READ_CHARACTERS = 2**16
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_records(
    path: str | os.PathLike[str], columns: Set[str] = frozenset(), legacy: bool = False
) -> Iterator[Record]:
    """The records of a file. A bad one has an `error` in place of `fields`, and reading goes on.

    `columns` are further names by which a table's header can be told from a title.

    `legacy` is only for finishing work that 0.1.0 or 0.2.0 began. It accepts two kinds of ambiguous
    file that those releases did: text lines that look like a table or JSON, and a quoted CSV cell
    that looks like several rows.
    """
    with _open_bytes(path) as raw:
        yield from _records(raw, str(path), Path(path).suffix.lower(), columns, legacy)


def read_open_file(file: IO[str] | IO[bytes], columns: Set[str], legacy: bool) -> Iterator[Record]:
    """The records in the rest of a file that the caller opened, and will close."""
    name = str(getattr(file, "name", "") or "the open file")
    try:
        content = file.read()
        if isinstance(content, str):
            content = content.encode(errors="surrogateescape")
        suffix = Path(name.removesuffix(".gz")).suffix.lower()
        first = content[:_READ_CHARACTERS].decode("utf-8-sig", "replace").partition("\n")[0]
        is_header = has_header if legacy else looks_like_header
        if (
            suffix not in _KINDS
            and not _JSON_START.match(first)
            and is_header(first, record.COLUMNS | columns)
        ):
            suffix = ".csv"
        raw: io.BufferedReader = io.BufferedReader(io.BytesIO(content))
        yield from _records(raw, name, suffix, columns, legacy)
    except (OSError, ValueError) as error:
        raise GemmaJaxError(f"Can't read {name}: {str(error).rstrip('.')}.") from error


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open UTF-8 or UTF-16, with or without a BOM; "-" is standard input.

    Every kind of line end reads as a newline.
    """
    with _open_bytes(path) as raw, _as_text(raw, str(path)) as file:
        yield file


@contextlib.contextmanager
def _open_bytes(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    local = gcs.local_file(path) if gcs.is_url(path) else Path(path).expanduser()
    try:
        source = os.dup(sys.stdin.fileno()) if path == "-" else local
        with open(source, "rb") as raw:  # noqa: PTH123 (it may be a descriptor)
            yield raw
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise GemmaJaxError(f"Can't read {path}: {cause}.") from error


def _as_text(raw: io.BufferedReader, name: str) -> TextIO:
    head = raw.peek(8)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise GemmaJaxError(f"{name} is {what}.")
    return io.TextIOWrapper(raw, json.detect_encoding(head[:4]), "surrogateescape")


def _records(
    raw: io.BufferedReader, name: str, suffix: str, columns: Set[str], legacy: bool
) -> Iterator[Record]:
    columns = record.COLUMNS | columns
    if suffix == ".parquet" or raw.peek(4).startswith(_PARQUET):
        yield from read_parquet(raw, name)
        return
    with _as_text(raw, name) as file:
        start = 1
        first = file.readline(_READ_CHARACTERS)
        while first.isspace():
            start += first.count("\n")
            first = file.readline(_READ_CHARACTERS)
        kind = _KINDS.get(suffix) or ("json" if _JSON_START.match(first) else "text")
        if kind == "text" and not legacy:
            _refuse_structure(first, name, columns)
        if kind != "text" and first.startswith("```"):
            raise GemmaJaxError(f"{name} is in a Markdown fence. Remove its two lines of ```.")
        is_array = kind == "json" and first.lstrip().startswith("[")
        if not is_array and not first.endswith("\n"):  # An array's one line can be the whole file.
            first += file.readline(max(0, MAX_CHARACTERS - len(first)))
        lines = _lines(first, file)
        if kind == "table":
            yield from read_table(lines, start, name, columns, legacy)
        elif is_array or (kind == "json" and _continues(first, suffix)):
            yield from _json_values(first, file, start)
        else:
            parse = _json_line if kind == "json" else _text_line
            yield from (parse(n, line) for n, line in enumerate(lines, start) if line.strip())


def _refuse_structure(first: str, name: str, columns: Set[str]) -> None:
    """Read as text lines, such a file would send its syntax and its other fields to the model."""
    if _JSON_OBJECT.match(first):
        kind, suffix = "JSON", ".jsonl"
    elif looks_like_header(first, columns):
        kind, suffix = "a table's header", ".csv or .tsv"
    else:
        return
    source = "Standard input" if name == "-" else name
    raise GemmaJaxError(
        f"{source} would be read as lines of text, but it starts like {kind}: {first.strip()!r:.60}"
        f". Give it as a file named {suffix}. If each line is a text, write them as strings in a "
        ".jsonl file."
    )


def _lines(line: str, file: TextIO) -> Iterator[str]:
    """Every line from `line` on. An overlong one is cut to the limit."""
    while line:
        rest = line
        while len(rest) >= MAX_CHARACTERS and not rest.endswith("\n"):
            rest = file.readline(MAX_CHARACTERS)
        yield line
        line = file.readline(MAX_CHARACTERS)


def _text_line(number: int, line: str) -> Record:
    if problem := text_error(line):
        return Record(number, error=problem)
    return Record(number, {"text": line.removesuffix("\n").removeprefix("\ufeff")}, plain=True)


def _continues(first: str, suffix: str) -> bool:
    """Whether the first line opens an object that is laid out over several."""
    return first.strip() == "{" or (suffix == ".json" and _json_line(0, first).fields is None)


def _json_line(number: int, line: str) -> Record:
    try:  # A BOM can be on any line, where files were joined.
        return _json_record(number, json.loads(line.strip("\ufeff \t\n").removesuffix(",")), line)
    except (ValueError, RecursionError) as error:
        where = f", at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        return Record(
            number, error=text_error(line) or f"It isn't valid JSON ({_cause(error)}{where})."
        )


def _json_record(number: int, value: object, source: str) -> Record:
    if problem := text_error(source):
        return Record(number, error=problem)
    if not isinstance(value, dict | str):
        return Record(
            number, error=f"It must be a JSON object or string, not {source.strip():.40}."
        )
    return Record(number, value if isinstance(value, dict) else {"text": value})


def _cause(error: Exception) -> str:
    return getattr(error, "msg", str(error)).removesuffix(" at")


def _json_values(text: str, file: TextIO, line: int) -> Iterator[Record]:
    """The items of an array, or objects one after another, without holding the whole file."""
    decode = json.JSONDecoder().raw_decode
    text = text.lstrip()
    in_array = text.startswith("[")
    at = 1 if in_array else 0
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        assert gap
        line += gap[0].count("\n")
        at = gap.end()
        if in_array and text.startswith("]", at):
            in_array = False
            at += 1
            continue
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            buffered = len(text) - at
            if buffered < MAX_CHARACTERS and (more := file.read(max(buffered, _READ_CHARACTERS))):
                text = text[at:] + more
                at = 0
                continue
            if buffered or in_array:
                cause = _cause(error) if buffered else "the array isn't closed"
                near = line + text.count("\n", at, getattr(error, "pos", at))
                limit = ", or is over the size limit" if buffered >= MAX_CHARACTERS else ""
                problem = f"It isn't valid JSON ({cause}, line {near}){limit}."
                yield Record(line, error=f"{problem} The rest was not read.")
            return
        yield _json_record(line, value, text[at:end])
        line += text.count("\n", at, end)
        at = end
