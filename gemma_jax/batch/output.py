"""The output of a batch run, which is also its only record of progress.

Rows are appended in the input's order. Where fixed rows go between earlier results, a new file is
built beside the old one, and takes its place once it holds all of them.
"""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gemma_jax import gcs, processes
from gemma_jax.batch.results import NumberedRecord, OutputRow, RowFormat, Tally, json_line
from gemma_jax.checkpoints.atomic import replace_file, sole_writer
from gemma_jax.errors import GemmaJaxError, Option

_SYNCED_ROWS = 128  # A power cut loses at most this many written rows.
_OTHER_FORMATS = """
    .csv .tsv .json .xml .yaml .yml .html .md .pdf .docx .xls .xlsx .ods .parquet .pq .arrow
    .feather .avro .db .sqlite .npy .npz .h5 .hdf5 .pkl .pickle .pt .pth .safetensors .faiss
    .gz .bz2 .xz .zst .zip .tar
"""

Records = Iterator[NumberedRecord]

_GAP = b"\n"  # In `later`, the place of a row that is to be generated.
_LEGACY_ADVICE = (
    " An earlier release began it. If it used an adapter, add ",
    Option("requantize_base", "none"),
    " to finish it with the adapter merged as it was then.",
)
_ROW_START = b'{"line": '


class _Resumption:
    """Decides which rows of an earlier output a resumed run keeps.

    Every result must be found in the input, in order. A row with an error may have been fixed
    since: changed, removed or split into several. From there on, lines may have moved and rows may
    be new. Under a higher `max_new_tokens`, every row is treated like that, so the errors are tried
    again. What follows the first fixed row waits in temporary files, so memory stays flat.
    """

    def __init__(self, path: Path, row_format: RowFormat, opened: contextlib.ExitStack) -> None:
        self._path = path
        self._format = row_format
        self.tally = Tally()  # It counts the rows that are kept in place.
        self.size = 0  # The bytes of those rows.
        self.taken = 0  # Records that were read from the input.
        self.gaps: list[list[int]] = []  # The start and stop of each run of those to generate.
        self.later = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._pending = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def check(self, file: BinaryIO, records: Records) -> None:
        """Take from `records` up to the last one that `file` answers. Nothing is changed."""
        rows = self._rows(file)
        for row, size in rows:
            record = next(records, None)
            same_limit = row["run"] in self._format.runs
            same_line = record is not None and row["line"] == record.line
            if record and same_limit and same_line and self._format.has_fields_of(row, record):
                self.tally.count(row)
                self.size += size
                self.taken += 1
            elif _can_be_dropped(row) or not same_limit:
                rest = itertools.chain([row], (later for later, _ in rows))
                self._realign(rest, record, records)
                break
            else:
                raise self._other_prompts(row)
        self.later.seek(0)

    def pending_records(self) -> Records:
        self._pending.seek(0)
        return (NumberedRecord(**json.loads(line)) for line in self._pending)

    def _realign(
        self, rows: Iterator[OutputRow], record: NumberedRecord | None, records: Records
    ) -> None:
        """Match the remaining `rows` to records by content. `record` is read but not yet placed."""
        # A new copy of a seeded prompt takes the sample of the next, so the later ones all move.
        moved: set[int | None] = set()
        for row in rows:
            record = record or next(records, None)
            if _can_be_dropped(row):  # It is tried again, if it is still there.
                if record and self._format.has_fields_of(row, record):
                    self._leave_gap(record)
                    record = None
                continue
            while record and not self._format.has_fields_of(row, record):
                moved.add(record.prompt_hash)
                self._leave_gap(record)
                record = next(records, None)
            if record is None:
                raise self._other_prompts(row)
            if record.first_sample and record.prompt_hash in moved:
                self._leave_gap(record)
            else:
                kept = row | {"line": record.line, "run": self._format.runs[0]}
                self.later.write(json_line(kept).encode())
                self.taken += 1
            record = None
        if record:
            self._leave_gap(record)

    def _leave_gap(self, record: NumberedRecord) -> None:
        self.later.write(_GAP)
        self._pending.write(json.dumps(vars(record)).encode() + b"\n")
        if not self.gaps or self.gaps[-1][1] != self.taken:
            self.gaps.append([self.taken, self.taken])
        self.taken += 1
        self.gaps[-1][1] = self.taken

    def _rows(self, file: BinaryIO) -> Iterator[tuple[OutputRow, int]]:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                return  # The run was killed as it wrote this row.
            try:
                row = json.loads(line)
                accepted, _ = self._format.accepts(row), row["line"]
            except (ValueError, TypeError, KeyError, RecursionError):
                raise self._error(f"its line {number} isn't a row of results") from None
            if not accepted:
                advice = _LEGACY_ADVICE if self._format.legacy else ()
                raise self._error("it was made with another model or other options", *advice)
            yield row, len(line)

    def _other_prompts(self, row: OutputRow) -> GemmaJaxError:
        return self._error(f"it was made from other prompts (see their line {row['line']})")

    def _error(self, reason: str, *advice: object) -> GemmaJaxError:
        return GemmaJaxError(
            f"{self._path} exists and can't be resumed: {reason}. Name another ",
            Option("output"),
            ", or pass ",
            Option("overwrite", True),
            " to start again.",
            *advice,
        )


def _can_be_dropped(row: OutputRow) -> bool:
    """An error, or what 0.1.0 generated for a table's repeated header."""
    own_names = sum(name.removeprefix("input_") == value for name, value in row.items())
    return "error" in row or own_names > 1


class BatchOutput:
    """JSON Lines in a file, or with no `path` on standard output. Only the leader writes them."""

    def __init__(self, path: Path | None, row_format: RowFormat) -> None:
        self._path = path
        self._format = row_format
        self._opened = contextlib.ExitStack()
        self._file: BinaryIO | None = None
        self._later: BinaryIO | None = None  # Earlier results that the new file has yet to get.
        self.tally = Tally()
        self.kept = 0  # Rows of an earlier run.

    def open(self, records: Records, overwrite: bool) -> Records:
        """Those of `records` that the file doesn't answer yet. Each must then be written."""
        if self._path is None:
            return records
        found = None
        try:
            if processes.is_leader():
                with naming_write_errors(self._path):
                    earlier = self._open_file(self._path, records, overwrite)
                found = earlier.taken, earlier.gaps
        finally:  # The others wait for the leader's answer, even where it fails.
            found = processes.from_leader(found)
        if found is None:
            raise GemmaJaxError(f"Process 0 can't write {self._path}. Its message says why.")
        taken, gaps = found
        self.kept = taken - sum(stop - start for start, stop in gaps)
        if processes.is_leader():
            return itertools.chain(earlier.pending_records(), records)
        return _not_kept(records, taken, gaps)

    def write(self, record: NumberedRecord, result: OutputRow) -> None:
        row = self._format.row(record, result)
        self.tally.count(row)
        if self._file:
            with naming_write_errors(self._path):
                self._file.write(json_line(row).encode())
                self._copy_up_to_next_gap()
                self._file.flush()
        elif processes.is_leader():
            print(json_line(row), end="", flush=True)
        if self.tally.rows % _SYNCED_ROWS == 0:
            self.sync()

    def sync(self) -> None:
        if self._file:
            with naming_write_errors(self._path):
                self._file.flush()
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with naming_write_errors(self._path):  # Closing tries a failed write again.
            self._opened.close()

    def _open_file(self, path: Path, records: Records, overwrite: bool) -> _Resumption:
        if path.exists() and not path.is_file():
            raise GemmaJaxError(
                f"{path} isn't a regular file. Name one, or leave out ", Option("output"), "."
            )
        staging = self._opened.enter_context(sole_writer(path.resolve()))
        old = self._file = self._opened.enter_context(path.open("a+b"))
        earlier = _Resumption(path, self._format, self._opened)
        if not overwrite:
            earlier.check(old, records)
        self.tally = earlier.tally
        # A new file also spares a program that is still piping the old one to us.
        if earlier.taken > earlier.tally.rows or (overwrite and path.stat().st_size):
            self._start_new_file(staging / path.name, old, earlier)
        else:
            old.truncate(earlier.size)
        return earlier

    def _start_new_file(self, partial: Path, old: BinaryIO, earlier: _Resumption) -> None:
        self._partial = partial
        self._file = self._opened.enter_context(partial.open("a+b"))
        self._later = earlier.later
        shutil.copymode(old.name, partial)
        old.seek(0)
        self._file.writelines(itertools.islice(old, earlier.tally.rows))
        self._copy_up_to_next_gap()

    def _copy_up_to_next_gap(self) -> None:
        if self._later is None or self._file is None or self._path is None:
            return
        for line in self._later:
            if line == _GAP:
                return
            self._file.write(line)
            self.tally.count(json.loads(line))
        self._file.flush()
        replace_file(self._partial, self._path)
        self._later = None


def check_name(path: Path, written: tuple[str, ...] = (".jsonl",)) -> None:
    """Refuse a URL, or a name that promises another format than those that are `written`."""
    if gcs.is_url(path):
        raise GemmaJaxError("Results can't be written to a gs:// URL. Name a local file.")
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS.split() and suffix not in written:
        raise GemmaJaxError(
            f"The results can't be written as {suffix}, which the name {path} promises. "
            f"Name a {' or a '.join(written)} file."
        )


@contextlib.contextmanager
def naming_write_errors(path: Path | None) -> Iterator[None]:
    """The error of a write to an open file doesn't say which file that is."""
    try:
        yield
    except OSError as error:
        raise GemmaJaxError(
            f"Can't write {path}: {error.strerror or error}. Once that is fixed, run the same "
            "command again."
        ) from error


def _not_kept(records: Records, taken: int, gaps: list[list[int]]) -> Records:
    """The rows to generate, for a process that doesn't have the file but must run the same ones."""
    place = 0
    for start, stop in gaps:
        yield from itertools.islice(records, start - place, stop - place)
        place = stop
    yield from itertools.islice(records, taken - place, None)
