"""CSV and TSV: finding the header and the delimiter, and cutting the rest into records."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace

from gemma_jax.data.record import MAX_CHARACTERS, Record, check_columns, key, text_error
from gemma_jax.errors import GemmaJaxError, counted, warn

_HEAD_LINES = 40  # The header is among these.
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class _Row:
    start: int  # The number of lines above it.
    lines: list[str]
    cells: list[str]
    delimiter: str
    error: csv.Error | None = None

    @property
    def names(self) -> list[str]:
        return [key(cell) for cell in self.cells if cell.strip()]


def read_table(
    lines: Iterator[str], start: int, name: str, columns: Set[str], legacy: bool
) -> Iterator[Record]:
    """`lines` begin at line `start` of the file. A header is known by having one of `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head = list(itertools.islice(lines, _HEAD_LINES))
    delimiters = _DELIMITERS
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\n', head[0])):  # Excel's delimiter hint.
        head = head[1:]
        start += 1
        delimiters = hint[1]
    if not head:
        return
    header = _find_header(head, delimiters, columns)
    if header.start:
        where = start + header.start
        warn(f"{name}: the header is on line {where}; the lines above it are skipped.")
    table = _Table(name, header, legacy)
    above = header.start + len(header.lines)
    for row in _rows(itertools.chain(head[above:], lines), table.delimiter, table.spaced):
        if record := table.record(start + above + row.start, row):
            yield replace(record, tabular=True)


def has_header(line: str, columns: Set[str]) -> bool:
    """Whether `line` is two or more names, and most of them are among `columns`."""
    for delimiter in _DELIMITERS:
        names = [key(cell.strip('"\n')) for cell in line.split(delimiter)]
        if len(names) > 1 and 2 * sum(name in columns for name in names) >= len(names):
            return True
    return False


def looks_like_header(line: str, columns: Set[str]) -> bool:
    """`has_header`, or one of `columns` among short names that have no space around them."""
    for delimiter in _DELIMITERS:
        cells = [cell.strip('"\r\n') for cell in line.split(delimiter)]
        are_names = all(cell == cell.strip() and len(cell.split()) <= 3 for cell in cells)
        if are_names and not columns.isdisjoint(map(key, cells)):
            return True
    return has_header(line, columns)


def _rows(
    lines: Iterable[str], delimiter: str, spaced: bool, strict: bool = True
) -> Iterator[_Row]:
    consumed: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    while True:
        start = reader.line_num
        try:
            cells, error = next(reader), None
        except StopIteration:
            return
        except csv.Error as caught:
            cells, error = [], caught
        yield _Row(start, consumed.copy(), cells, delimiter, error)
        consumed.clear()


def _find_header(head: list[str], delimiters: str, columns: Set[str]) -> _Row:
    """The first row, unless it names no usable column and is a title above a row that does."""
    readings = [list(_rows(head, each, spaced=True, strict=False)) for each in delimiters]

    def rank(row: _Row) -> tuple[int, int]:
        return len(columns & set(row.names)), len(row.cells)

    first = max((rows[0] for rows in readings), key=rank)
    if columns & set(first.names) or any(map(_is_rectangular, readings)):
        return first
    found = [row for rows in readings if (row := _below_titles(rows, columns))]
    found.sort(key=rank, reverse=True)
    return min(found, key=lambda row: row.start, default=first)


def _is_rectangular(rows: list[_Row]) -> bool:
    """Whether the first row is full, and every other is as wide: a table with no title."""
    width = len(rows[0].names)
    return width > 1 and all(len(row.cells) == width for row in rows if row.names)


def _below_titles(rows: list[_Row], columns: Set[str]) -> _Row | None:
    """The first row that names a usable column, with too few cells in each row above for data."""
    widest = 0
    for row in rows:
        names = row.names
        alone = len(names) == 1 and widest == 1
        if columns & set(names) and (len(names) > widest or alone):
            return row
        widest = max(widest, len(names))
    return None


class _Table:
    """Turns the rows under one header into records."""

    def __init__(self, name: str, header: _Row, legacy: bool) -> None:
        self._name = name
        self._legacy = legacy
        self.spaced = header.delimiter + " " in header.lines[0]
        self._columns = [cell.strip() for cell in header.cells]
        if problem := text_error("".join(header.lines)):
            raise GemmaJaxError(f"Can't read the header of {name}. {problem}")
        check_columns(filter(None, self._columns), name)
        self._width = len(self._columns)
        self._named = max((i for i, column in enumerate(self._columns, 1) if column), default=0)
        # In a lone column, commas are text.
        self.delimiter = header.delimiter if self._width > 1 else _NO_DELIMITER
        self._warned: set[str] = set()

    def record(self, line: int, row: _Row) -> Record | None:
        """None for a row that holds no data."""
        cells = row.cells
        last = line + len(row.lines) - 1
        if row.error and self.delimiter == "\t" and last == line:
            # Many programs write TSV with no quoting, so a quote is text.
            cells = row.lines[0].removesuffix("\n").split("\t")
        elif row.error:
            cause = re.sub(".* expected after .*", "text follows a closing quote", str(row.error))
            problem = f"It isn't valid CSV ({cause}, line {last}). Check its quotes."
            return Record(line, error=problem)
        elif self._hides_rows(row):
            ambiguity = (
                f"A quote opens on line {line} and closes on line {last}, but each of those lines "
                'looks like a row. If they are rows, put the cell in quotes and write its " as "".'
            )
            if self.delimiter == "\t" or not (self._legacy or self._is_prose(row)):
                return Record(line, error=f"{ambiguity} If they are one cell, use JSON Lines.")
            if len(row.lines) > 2:
                self._warn_once("quote", f"{ambiguity} They are read as one cell.")
        if not any(map(str.strip, cells)):
            return None
        if self._width > 1 and [cell.strip("\ufeff ") for cell in cells] == self._columns:
            self._warn_once("header", f"line {line} repeats the header. Such lines are skipped.")
            return None
        return self._named_cells(line, cells)

    def _hides_rows(self, row: _Row) -> bool:
        """Whether a cell of several lines would be whole rows if its quotes were text."""
        if len(row.lines) == 1 or self._width == 1:
            return False
        split = [line.split(self.delimiter) for line in row.lines if line.strip()]
        return all(len(cells) == self._width and cells[0].strip() for cells in split)

    def _is_prose(self, row: _Row) -> bool:
        """Whether a space follows a delimiter, as in a sentence and unlike in the header."""
        return not self.spaced and any(self.delimiter + " " in line for line in row.lines[1:])

    def _named_cells(self, line: int, cells: list[str]) -> Record:
        if problem := text_error("".join(cells)):
            return Record(line, error=problem)
        if len(cells) < self._named or any(map(str.strip, cells[self._width :])):
            counts = f"It has {counted(len(cells), 'cell')}, but the header has {self._width}."
            culprit = repr(self.delimiter) if len(cells) > self._width else "a line break"
            return Record(line, error=f"{counts} Put a cell that holds {culprit} in quotes.")
        pairs = enumerate(zip(self._columns, cells, strict=False), 1)
        return Record(
            line, {name or f"column {i}": cell for i, (name, cell) in pairs if name or cell}
        )

    def _warn_once(self, about: str, message: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            warn(f"{self._name}: {message}")
