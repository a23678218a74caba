"""Decides which rows of an earlier output a resumed run keeps.

Every result must be found in the input, in order. A row with an error may have been fixed since:
changed, removed or split into several. From there on, lines may have moved and rows may be new.
Under a higher `max_new_tokens`, every row is treated like that, so the errors are tried again.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gemma_jax.batch.results import NumberedRecord, OutputRow, RowFormat, Tally, json_line
from gemma_jax.errors import GemmaJaxError, Option

GAP = b"\n"  # In `later`, the place of a row that is to be generated.
_ROW_START = b'{"line": '


class Resumption:
    """What follows the first fixed row waits in temporary files, so memory stays flat."""

    def __init__(self, path: Path, row_format: RowFormat) -> None:
        self._path = path
        self._format = row_format
        self.tally = Tally()  # Of the rows that are kept in place,
        self.size = 0  # and their bytes.
        self.taken = 0  # Records that were read from the input.
        self.gaps: list[list[int]] = []  # The start and stop of each run of those to generate.
        self.later = tempfile.TemporaryFile()  # noqa: SIM115 (see close)
        self._pending = tempfile.TemporaryFile()  # noqa: SIM115

    def check(self, file: BinaryIO, records: Iterator[NumberedRecord]) -> None:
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

    def pending_records(self) -> Iterator[NumberedRecord]:
        self._pending.seek(0)
        return (NumberedRecord(**json.loads(line)) for line in self._pending)

    def close(self) -> None:
        self.later.close()
        self._pending.close()

    def _realign(
        self,
        rows: Iterator[OutputRow],
        record: NumberedRecord | None,
        records: Iterator[NumberedRecord],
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
                moved.add(record.draw)
                self._leave_gap(record)
                record = next(records, None)
            if record is None:
                raise self._other_prompts(row)
            if record.first_sample and record.draw in moved:
                self._leave_gap(record)
            else:
                kept = row | {"line": record.line, "run": self._format.runs[0]}
                self.later.write(json_line(kept).encode())
                self.taken += 1
            record = None
        if record:
            self._leave_gap(record)

    def _leave_gap(self, record: NumberedRecord) -> None:
        self.later.write(GAP)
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
                raise self._other_run()
            yield row, len(line)

    def _other_run(self) -> GemmaJaxError:
        error = self._error("it was made with another model or other options")
        if not self._format.legacy:
            return error
        return GemmaJaxError(
            error,
            " An earlier release began it. If it used an adapter, add ",
            Option("requantize_base", "none"),
            " to finish it with the adapter merged as it was then.",
        )

    def _other_prompts(self, row: OutputRow) -> GemmaJaxError:
        return self._error(f"it was made from other prompts (see their line {row['line']})")

    def _error(self, reason: str) -> GemmaJaxError:
        return GemmaJaxError(
            f"{self._path} exists and can't be resumed: {reason}. Name another ",
            Option("output"),
            ", or pass ",
            Option("overwrite", True),
            " to start again.",
        )


def _can_be_dropped(row: OutputRow) -> bool:
    """An error, or what 0.1.0 generated for a table's repeated header."""
    own_names = sum(name.removeprefix("input_") == value for name, value in row.items())
    return "error" in row or own_names > 1
