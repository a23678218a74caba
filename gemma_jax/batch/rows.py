"""The rows of a batch file, from their records to their results."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gemma_jax.api.defaults import options_for
from gemma_jax.api.generation import core_for, default_batch_size, run_in_order
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.api.request import Request, SampleCounter, fresh_seeds
from gemma_jax.batch.notes import Notes
from gemma_jax.batch.prompter import Prompter
from gemma_jax.batch.results import cut_error
from gemma_jax.batch.row_options import option_fields, own_options
from gemma_jax.batch.written import NumberedRecord
from gemma_jax.data.names import key
from gemma_jax.data.record import Record
from gemma_jax.data.requests import opened
from gemma_jax.errors import GemmaJaxError

# Rows that have been read and not yet written: all that a kill can lose. There are several for each
# row of the pool, so that it stays full while the oldest of them is still running.
MIN_OPEN_ROWS, _OPEN_PER_POOL_ROW = 128, 8


@dataclass(frozen=True)
class BatchRun:
    """All that decides a row's result, but for the row."""

    model: Model
    given: Mapping[str, Any]  # The options that the user set.
    prompter: Prompter
    row_options: bool  # Whether a field with an option's name sets that option.

    @functools.cached_property
    def options(self) -> GenerationOptions:
        return options_for(self.model, self.given)

    @property
    def legacy(self) -> bool:
        """Whether it finishes a file that 0.1.0 or 0.2.0 began, and so follows their rules."""
        return self.prompter.legacy


@dataclass
class BatchRow:
    """It ends with its completions or an error, or with both if a constrained reply was cut."""

    record: NumberedRecord
    options: GenerationOptions
    request: Request | None = None  # None if it can't run.
    completions: list[Completion] = field(default_factory=list)
    error: GemmaJaxError | None = None


def numbered(run: BatchRun, records: Iterator[Record]) -> Iterator[NumberedRecord]:
    """The rows that a resumed run keeps pass through here too, so the numbers are the same."""
    counter = SampleCounter()
    for record in records:
        first = NumberedRecord(**vars(record))
        row = prepared(run, first, Notes(None)) if _may_repeat(run, record) else None
        if row and row.request and row.options.seed is not None:
            first_sample = counter.first_sample(row.request)
            draw = hash((row.options.seed, *row.request.prompt))
            yield NumberedRecord(**vars(record), first_sample=first_sample, draw=draw)
        else:
            yield first


def _may_repeat(run: BatchRun, record: Record) -> bool:
    """Whether the row may have a seed. The others needn't be tokenised to be counted."""
    if run.legacy:
        return False
    with contextlib.suppress(GemmaJaxError):  # It is reported when the row is prepared.
        if "seed" in opened(record.fields or {}):
            return True
    return run.options.seed is not None


def prepared(run: BatchRun, record: NumberedRecord, notes: Notes) -> BatchRow:
    """A record with its options and its request, or with the reason why it can't run."""
    model, prompter, options = run.model, run.prompter, run.options
    if record.fields is None:
        return BatchRow(record, options, error=GemmaJaxError(record.error))
    try:
        if record.plain:
            ids = prompter.encode(model, prompter.prompt_of_text(record.fields["text"]), options)
        else:
            prompt, fields = prompter.read(record.fields)
            names = option_fields(fields)
            # What a request's body holds is no column, and is always meant as an option.
            columns = set() if run.row_options else set(map(key, record.fields))
            wanted = [name for name in names if name not in columns]
            strict = record.tabular and not run.legacy
            values, own = own_options(prompt, fields, wanted, strict)
            if values:
                options = _with_own(run, values, own)
            ids = prompter.encode(model, prompt, options)
            notes.about_row(prompt, fields, own, [name for name in names if name in columns])
        return BatchRow(record, options, Request(model, ids, options))
    except GemmaJaxError as error:
        return BatchRow(record, options, error=error)


def _with_own(run: BatchRun, values: dict[str, Any], names: list[str]) -> GenerationOptions:
    try:
        return options_for(run.model, {**run.given, **values})
    except GemmaJaxError as error:  # As text, since they are fields here and not flags.
        raise GemmaJaxError(f"With its {', '.join(names)}: {error}") from None


def completed(
    run: BatchRun, rows: Iterator[BatchRow], batch_size: int | None
) -> Iterator[BatchRow]:
    """The rows in their own order, with their results. One that fails fails alone."""
    core, seeds = (
        core_for(run.model, [], default_batch_size(run.options, batch_size)),
        fresh_seeds(),
    )
    open_rows: collections.deque[BatchRow] = collections.deque()

    def request_of(row: BatchRow) -> Request | None:
        open_rows.append(row)
        if request := row.request:
            request.first_sample = row.record.first_sample
            if request.seed is None:
                request.seed = next(seeds)
            try:
                request.check_room(core)
            except GemmaJaxError as error:
                row.request, row.error = None, error
        return row.request

    max_open = max(MIN_OPEN_ROWS, _OPEN_PER_POOL_ROW * core.limits.max_rows)
    for request in run_in_order(core, map(request_of, rows), max_open):
        row = open_rows.popleft()
        if request and request.error:
            row.error = request.error
        elif request:
            row.completions = request.completions()
            cut = [each.text for each in row.completions if each.finish_reason == "length"]
            row.error = None if run.legacy else cut_error(row.options, cut)
        yield row
