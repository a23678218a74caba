"""Runs a file of prompts, with only a bounded number of its rows in memory."""

import contextlib
import itertools
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from gemma_jax import gcs, processes
from gemma_jax.api.model import Model
from gemma_jax.batch.legacy import LegacyRun, is_legacy
from gemma_jax.batch.output import BatchOutput, check_name
from gemma_jax.batch.prompts import Prompter
from gemma_jax.batch.results import NumberedRecord, RowFormat, Tally, as_json
from gemma_jax.batch.rows import BatchRow, BatchRun, Notes
from gemma_jax.data.readers import read_records
from gemma_jax.data.record import Record
from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.progress import progress_bar


@dataclass(frozen=True)
class BatchFiles:
    """What one run reads and writes."""

    source: Path | str  # A URL stays a string.
    records: Iterator[Record]
    total: int | None  # None for a pipe, which can be read only once.
    output: Path | None  # None for standard output.
    overwrite: bool
    tabular: bool
    legacy: bool  # The output is one that 0.1.0 or 0.2.0 began: see legacy.py.


def open_batch(
    prompts: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    columns: Set[str] = frozenset(),
    overwrite: bool = False,
) -> BatchFiles:
    """Check the files, which needs no model. "-" is standard input or standard output.

    `columns` are those that a template names.
    """
    name = os.fspath(prompts) if gcs.is_url(prompts) else Path(prompts).expanduser()
    source = Path(name)
    target = None if output is None or output == "-" else Path(output).expanduser()
    legacy = processes.from_leader(target is not None and not overwrite and is_legacy(target))
    read = _identity(sys.stdin if prompts == "-" else source)
    if read and read == _identity(target or sys.stdout):
        written = Option("output") if target else "Standard output"
        raise GemmaJaxError(written, " is the file of prompts itself. Name another file.")
    if target and not legacy:
        check_name(target)
    total = None
    if prompts != "-" and source.is_file():
        with warnings.catch_warnings(action="ignore"):  # The second reading gives them.
            total = sum(1 for _ in read_records(source, columns, legacy))
    records = read_records(prompts, columns, legacy)
    first = next(records, None)
    if first is None:
        subject = "Standard input" if prompts == "-" else name
        is_table = source.suffix.lower() in (".csv", ".tsv")
        advice = "A table needs a header line, and then its rows." if is_table else "Add some."
        raise GemmaJaxError(f"{subject} holds no prompts. {advice}")
    records = itertools.chain([first], records)
    return BatchFiles(name, records, total, target, overwrite, first.tabular, legacy)


def run_batch(
    model: Model,
    files: BatchFiles,
    given: Mapping[str, Any],
    prompter: Prompter,
    *,
    row_options: bool = False,
    batch_size: int | None = None,
    progress: bool = False,
    draft_name: str | None = None,
    spell: Callable[[Option], str] = str,
    on_resume: Callable[[int], None] | None = None,
    on_row: Callable[[BatchRow], None] | None = None,
    on_note: Callable[[str], None] = warn,
) -> Tally:
    """Write a result or an error for each row that the output doesn't have yet.

    `given` has the options that the user set. `row_options` lets a table's columns, or the fields
    beside a template, set them too.

    `spell` writes the options that a row's error mentions. `on_resume` gets the count of rows that
    were there already, and `on_row` each further row before it is computed. `on_note` is told, once
    each, of the fields that set options and of those that have no effect.
    """
    run: BatchRun
    if files.legacy:
        run = LegacyRun(model, given, prompter)
    else:
        fields_are_data = files.tabular or prompter.template is not None
        run = BatchRun(model, given, prompter, row_options or not fields_are_data)
    # An option that is wrong for every row is refused before any row is read.
    run.model.check([0], batch_size=batch_size, **given)
    notes = Notes(on_note)

    def rows_of(records: Iterator[NumberedRecord]) -> Iterator[BatchRow]:
        for record in records:
            row = run.prepare(record, notes)
            if on_row:
                on_row(row)
            yield row

    row_format = RowFormat(run.run_ids(draft_name), run.options)
    with contextlib.closing(BatchOutput(files.output, row_format)) as output:
        remaining = output.open(run.numbered(files.records), files.overwrite)
        done = output.kept
        if done and on_resume:
            on_resume(done)
        with progress_bar(total=files.total, initial=done, unit="row", shown=progress) as bar:
            for row in run.generate(rows_of(remaining), batch_size):
                result = as_json(row.completions, row.options) if row.completions else {}
                if row.error:
                    result["error"] = row.error.spelled(spell)
                output.write(row.record, result)
                bar.update()
        output.sync()
    return output.tally


def _identity(file: Path | TextIO) -> tuple[int, int] | None:
    """The same for every name of a regular file, and for a stream that is open on it."""
    try:
        status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
