"""Reads records one at a time: from text lines, JSON, CSV and Parquet, or from rows in memory."""

import base64
import contextlib
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, TextIO

from gemma_jax import gcs
from gemma_jax.data.record import COLUMNS, MAX_CHARACTERS, Record, check_columns, text_error
from gemma_jax.data.tables import has_header, looks_like_header, read_table
from gemma_jax.errors import GemmaJaxError

if TYPE_CHECKING:
    import pyarrow as pa

_KINDS = {".txt": "text", ".csv": "table", ".tsv": "table"}
_KINDS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
_SUFFIXES = frozenset({*_KINDS, ".parquet", ".arrow", ".gz", ".xlsx"})  # Of files of data.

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

File = str | os.PathLike[str] | IO[str] | IO[bytes]
Data = File | Iterable[File | Mapping[str, Any]]
PlacedRecords = Iterator[tuple[str, Record]]

_MAX_PATH_LENGTH = 4096

_PARQUET_ROWS = 256
_PARQUET_BUFFER_BYTES = 2**20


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


def placed_records(
    data: Data, label: str, legacy: bool = False, columns: Set[str] = frozenset()
) -> PlacedRecords:
    """Each record with its place, such as "line 3". `label` is what messages call the data.

    `legacy` and `columns` are as in `read_records`.
    """
    if isinstance(data, str | os.PathLike) or hasattr(data, "read"):
        return _file_records(data, columns, legacy)
    rows = _rows_in_memory(data, label)
    head = list(itertools.islice(rows, 1))
    if head and _may_be_file(head[0]):
        head += rows
        if all(map(_may_be_file, head)):
            return _several_files(head, columns, legacy)
        _refuse_mixture(head, label)
    numbered = enumerate(itertools.chain(head, rows), 1)
    return ((f"row {number}", _record_in_memory(number, row)) for number, row in numbered)


def _read_open_file(file: IO[str] | IO[bytes], columns: Set[str], legacy: bool) -> Iterator[Record]:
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
            and is_header(first, COLUMNS | columns)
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
    columns = COLUMNS | columns
    if suffix == ".parquet" or raw.peek(4).startswith(_PARQUET):
        yield from _read_parquet(raw, name)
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


def _file_records(file: Any, columns: Set[str], legacy: bool) -> PlacedRecords:
    read = read_records if isinstance(file, str | os.PathLike) else _read_open_file
    unit = "row" if _name(file).lower().endswith(".parquet") else "line"
    for record in read(file, columns, legacy):
        yield f"{unit} {record.line}", record


def _several_files(files: list[File], columns: Set[str], legacy: bool) -> PlacedRecords:
    for file in files:
        empty = True
        for place, record in _file_records(file, columns, legacy):
            empty = False
            yield f"{_name(file)}, {place}", record
        if empty:
            raise GemmaJaxError(f"{_name(file)} has no rows. Leave it out.")


def _name(file: object) -> str:
    if isinstance(file, str | os.PathLike):
        return os.fspath(file)
    return str(getattr(file, "name", "an open file"))


def _may_be_file(item: object) -> bool:
    """A string in a list is a text to learn, unless it is plainly a file's name."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike) or hasattr(item, "read")
    if len(item) > _MAX_PATH_LENGTH or not (suffix := Path(item).suffix.lower()):
        return False
    one_word = len(item.split()) == 1
    return _exists(item) or (one_word and suffix in _SUFFIXES)


def _exists(name: str) -> bool:
    # Unlike Path's, these take any text without raising.
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


def _refuse_mixture(items: list[Any], label: str) -> None:
    first = items[0]
    if not isinstance(first, str) or _exists(first):
        other = next(item for item in items if not _may_be_file(item))
        raise GemmaJaxError(
            f"{label} has the file {_name(first)}, but also {other!r:.60}, which isn't one. Give "
            'only files, or only rows; a text that looks like a name goes in {"text": ...}.'
        )


def _rows_in_memory(data: Any, label: str) -> Iterator[Any]:
    """Tables are recognised by their attributes, so none of their libraries is imported."""
    if isinstance(data, Mapping) and hasattr(data, "column_names"):
        split = next(iter(data), "train")
        raise GemmaJaxError(f"{label} has the splits {list(data)}. Pass one: {label}[{split!r}].")
    if hasattr(data, "itertuples"):  # A pandas frame.
        columns = list(data.columns)
        check_columns(columns, label)
        rows = data.itertuples(index=False, name=None)
        return (dict(zip(columns, row, strict=True)) for row in rows)
    if hasattr(getattr(data, "features", None), "arrow_schema"):  # From `datasets`.
        kind = data.features.type
        return (_unpadded_row(row, kind, json_as_text=False) for row in data)
    if hasattr(data, "columns"):  # Iterating over it would give columns, or their names.
        raise GemmaJaxError(
            f"{label} is a table of a kind that isn't read. Pass its rows, or table.to_pandas()."
        )
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise GemmaJaxError(
            f"{label} must be a file, a list of files or of rows, a datasets.Dataset or a pandas "
            f"frame, not a {type(data).__name__}."
        )
    return iter(data)


def _record_in_memory(number: int, row: object) -> Record:
    if isinstance(row, str):
        return Record(number, {"text": row})
    if isinstance(row, Mapping):
        return Record(number, _plain(row))
    return Record(number, error=f"It should be a mapping or text, not a {type(row).__name__}.")


def _read_parquet(file: BinaryIO, name: str) -> Iterator[Record]:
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
        table = pq.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        check_columns(table.schema_arrow.names, name)
        kind = pa.struct(table.schema_arrow)
        batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, _plain(_unpadded_row(row, kind, json_as_text=True)), tabular=True)
    except (pa.ArrowException, ValueError) as error:
        raise GemmaJaxError(f"{name} isn't a whole, valid Parquet file: {error}") from error


def _unpadded_row(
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


def _plain(value: Any, padded: bool = False) -> Any:
    """`value` with lists for arrays, None for pandas' missing values, and text for dates."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        kept = ((name, item) for name, item in value.items() if item is not None or not padded)
        return {str(name): _plain(item, padded) for name, item in kept}
    if isinstance(value, list | tuple):
        return [_plain(item, padded) for item in value]
    if hasattr(value, "tolist"):  # Objects come in an array where pandas took them from Arrow.
        return _plain(value.tolist(), padded=True)
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Decimal", "UUID", "timedelta", "Timedelta"):
        return str(value)
    return value
