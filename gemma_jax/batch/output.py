"""The output of a batch run, which is also its only record of progress.

Rows are appended in the input's order. Where fixed rows go between earlier results, a new file is
built beside the old one, and takes its place once it holds all of them.
"""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gemma_jax import gcs, processes
from gemma_jax.batch.results import NumberedRecord, RowFormat, Tally, json_line
from gemma_jax.batch.resume import GAP, Resumption
from gemma_jax.checkpoints.atomic import replace_file, sole_writer
from gemma_jax.errors import GemmaJaxError, Option

_SYNCED_ROWS = 128  # A power cut loses at most this many written rows.
_OTHER_FORMATS = """
    .csv .tsv .json .xml .yaml .yml .html .md .pdf .docx .xls .xlsx .ods .parquet .pq .arrow
    .feather .avro .db .sqlite .npy .npz .h5 .hdf5 .pkl .pickle .pt .pth .safetensors .faiss
    .gz .bz2 .xz .zst .zip .tar
"""

Records = Iterator[NumberedRecord]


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

    def write(self, record: NumberedRecord, result: dict[str, Any]) -> None:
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

    def _open_file(self, path: Path, records: Records, overwrite: bool) -> Resumption:
        if path.exists() and not path.is_file():
            raise GemmaJaxError(
                f"{path} isn't a regular file. Name one, or leave out ", Option("output"), "."
            )
        staging = self._opened.enter_context(sole_writer(path.resolve()))
        old = self._file = self._opened.enter_context(path.open("a+b"))
        earlier = self._opened.enter_context(contextlib.closing(Resumption(path, self._format)))
        if not overwrite:
            earlier.check(old, records)
        self.tally = earlier.tally
        # A new file also spares a program that is still piping the old one to us.
        if earlier.taken > earlier.tally.rows or (overwrite and path.stat().st_size):
            self._start_new_file(staging / path.name, old, earlier)
        else:
            old.truncate(earlier.size)
        return earlier

    def _start_new_file(self, partial: Path, old: BinaryIO, earlier: Resumption) -> None:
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
            if line == GAP:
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
    """For the processes that don't have the file, but must run the same rows."""
    place = 0
    for start, stop in gaps:
        yield from itertools.islice(records, start - place, stop - place)
        place = stop
    yield from itertools.islice(records, taken - place, None)
