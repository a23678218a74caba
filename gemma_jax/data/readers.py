"""Reads text lines, JSON Lines, JSON, CSV and Parquet, a record at a time, as people save them."""

import base64
import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, TextIO

from gemma_jax.data import record
from gemma_jax.data.record import MAX_CHARACTERS, Record, fault_in
from gemma_jax.data.tables import has_header, looks_like_header, read_table
from gemma_jax.errors import GemmaJaxError

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20

_KINDS = {".txt": "text", ".csv": "table", ".tsv": "table"}


def read_parquet(file: BinaryIO, name: str) -> Iterator[Record]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise GemmaJaxError(
            f"{name} is a Parquet file, which needs pyarrow: pip install 'gemma-jax[parquet]'."
        ) from None
    if not file.seekable():
        raise GemmaJaxError("Parquet can't be read from a pipe. Name the file.")
    try:
        table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        check_columns(table.schema_arrow.names, name)
        kind = pa.struct(table.schema_arrow)
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, plain(unpadded_row(row, kind, json_as_text=True)))
    except (pa.ArrowException, ValueError) as error:
        raise GemmaJaxError(f"{name} isn't a whole, valid Parquet file: {error}") from error


def check_columns(columns: list[Any], name: str) -> None:
    seen = set()
    for column in columns:
        if column in seen:
            raise GemmaJaxError(f"{name} has two columns named {column!r}. Rename one.")
        seen.add(column)


def unpadded_row(
    row: Mapping[str, Any], kind: "pa.StructType", json_as_text: bool
) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all, as nulls. A template would show them."""

    def unpadded(value: Any, kind: "pa.DataType") -> Any:
        if getattr(kind, "extension_name", None) == "arrow.json":
            return json.loads(value) if json_as_text and value is not None else value
        if isinstance(value, list) and hasattr(kind, "item_type"):  # A map, as pairs.
            return {name: unpadded(item, kind.item_type) for name, item in value}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [unpadded(item, kind.value_type) for item in value]
        if isinstance(value, dict) and hasattr(kind, "fields"):
            return {name: item for name, item in members(value, kind).items() if item is not None}
        return value

    def members(value: Mapping[str, Any], kind: "pa.StructType") -> dict[str, Any]:
        kinds = {field.name: field.type for field in kind}
        return {name: unpadded(item, kinds.get(name)) for name, item in value.items()}

    return members(row, kind)


def plain(value: Any, padded: bool = False) -> Any:
    """`value` with lists for arrays, None for pandas' missing values, and text for dates."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        kept = ((name, item) for name, item in value.items() if item is not None or not padded)
        return {str(name): plain(item, padded) for name, item in kept}
    if isinstance(value, list | tuple):
        return [plain(item, padded) for item in value]
    if hasattr(value, "tolist"):  # Objects come in an array where pandas took them from Arrow.
        return plain(value.tolist(), padded=True)
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Decimal", "UUID", "timedelta", "Timedelta"):
        return str(value)
    return value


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
    """A bad record has an `error` in place of `fields`, and reading goes on. Blanks are skipped.

    `columns` are names, beside the usual ones, by which a table's header can be told from a title.
    `legacy` is for work that 0.1.0 or 0.2.0 began: it accepts the doubtful files that they did.
    """
    with _open_bytes(path) as raw:
        yield from _records(raw, str(path), Path(path).suffix.lower(), columns, legacy)


def read_open_file(file: IO[Any], legacy: bool = False) -> Iterator[Record]:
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
            and is_header(first, record.COLUMNS)
        ):
            suffix = ".csv"
        raw: io.BufferedReader = io.BufferedReader(io.BytesIO(content))
        yield from _records(raw, name, suffix, frozenset(), legacy)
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
    try:
        source = os.dup(sys.stdin.fileno()) if path == "-" else Path(path).expanduser()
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
        yield from (replace(row, tabular=True) for row in read_parquet(raw, name))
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
            rows = read_table(lines, start, name, columns, legacy)
            yield from (replace(row, tabular=True) for row in rows)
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
    if fault := fault_in(line):
        return Record(number, error=fault)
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
            number, error=fault_in(line) or f"It isn't valid JSON ({_cause(error)}{where})."
        )


def _json_record(number: int, value: Any, source: str) -> Record:
    if fault := fault_in(source):
        return Record(number, error=fault)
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
            held = len(text) - at
            if held < MAX_CHARACTERS and (more := file.read(max(held, _READ_CHARACTERS))):
                text = text[at:] + more
                at = 0
                continue
            if held or in_array:
                cause = _cause(error) if held else "the array isn't closed"
                near = line + text.count("\n", at, getattr(error, "pos", at))
                limit = ", or is over the size limit" if held >= MAX_CHARACTERS else ""
                fault = f"It isn't valid JSON ({cause}, line {near}){limit}. The rest was not read."
                yield Record(line, error=fault)
            return
        yield _json_record(line, value, text[at:end])
        line += text.count("\n", at, end)
        at = end
