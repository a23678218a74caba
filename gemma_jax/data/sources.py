"""Records from whatever Python passes as data: files, tables in memory and lists of rows."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import IO, Any

from gemma_jax.data.arrow import plain, unpadded_row
from gemma_jax.data.readers import SUFFIXES, read_open_file, read_records
from gemma_jax.data.record import Record, check_columns
from gemma_jax.errors import GemmaJaxError

File = str | os.PathLike[str] | IO[str] | IO[bytes]
Data = File | Iterable[File | Mapping[str, Any]]
PlacedRecords = Iterator[tuple[str, Record]]

_MAX_PATH_LENGTH = 4096


def placed_records(
    data: Data, label: str, legacy: bool = False, columns: Set[str] = frozenset()
) -> PlacedRecords:
    """Each record with its place, such as "line 3". `label` is what messages call the data.

    `legacy` and `columns` are as in `read_records`.
    """
    read = functools.partial(_file_records, columns=columns, legacy=legacy)
    if isinstance(data, str | os.PathLike) or hasattr(data, "read"):
        return read(data)
    rows = _rows(data, label)
    head = list(itertools.islice(rows, 1))
    if head and _may_be_file(head[0]):
        head += rows
        if all(map(_may_be_file, head)):
            return _several_files(head, read)
        _refuse_mixture(head, label)
    numbered = enumerate(itertools.chain(head, rows), 1)
    return ((f"row {number}", _record(number, row)) for number, row in numbered)


def _file_records(file: Any, columns: Set[str], legacy: bool) -> PlacedRecords:
    read = read_records if isinstance(file, str | os.PathLike) else read_open_file
    unit = "row" if _name(file).lower().endswith(".parquet") else "line"
    for record in read(file, columns, legacy):
        yield f"{unit} {record.line}", record


def _several_files(files: list[File], read: Callable[[File], PlacedRecords]) -> PlacedRecords:
    for file in files:
        empty = True
        for place, record in read(file):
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
    return _exists(item) or (one_word and suffix in SUFFIXES)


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


def _rows(data: Any, label: str) -> Iterator[Any]:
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
        return (unpadded_row(row, kind, json_as_text=False) for row in data)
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


def _record(number: int, row: object) -> Record:
    if isinstance(row, str):
        return Record(number, {"text": row})
    if isinstance(row, Mapping):
        return Record(number, plain(row))
    return Record(number, error=f"It should be a mapping or text, not a {type(row).__name__}.")
