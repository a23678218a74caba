"""The rows of a batch file, from their records and their own options to their results."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gemma_jax.api.generation import core_for, default_batch_size, run_in_order
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.api.request import Request, SampleCounter, fresh_seeds
from gemma_jax.batch.prompts import Prompter
from gemma_jax.batch.results import NumberedRecord, cut_error
from gemma_jax.data.fields import Fields, UnusedFields, decoded, is_answer, is_empty, opened
from gemma_jax.data.record import ANSWERS, Record, key
from gemma_jax.data.rows import Conversation
from gemma_jax.errors import GemmaJaxError
from gemma_jax.option_table import OptionSpec

_LAST_ANSWER = "A conversation ends with an answer. That is left out, and the model writes its own."

_SPECS = GenerationOptions.specs()
_OPTION_OF = {name: name for name in _SPECS} | dict(GenerationOptions.RENAMED)
# A file never names a model to load, and a column called n is more often a row's number.
_OPTION_OF = {
    name: option for name, option in _OPTION_OF.items() if option != "draft" and name != "n"
}
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d\d?\s*")  # With three digits, it may mark thousands.
_THOUSANDS_POINT = re.compile(r"\s*[1-9]\d{0,2}\.\d{3}\s*")

# Rows that have been read and not yet written: all that a kill can lose. There are several for each
# row of the pool, so that it stays full while the oldest of them is still running.
MIN_OPEN_ROWS, _OPEN_PER_POOL_ROW = 128, 8


class Notes:
    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say = say
        self._said: set[str] = set()
        self._unused = UnusedFields()

    def about_row(
        self, prompt: object, fields: Fields, own_options: list[str], not_options: list[str]
    ) -> None:
        """`not_options` are the columns that stay data though they have an option's name."""
        for name in own_options:
            self._once(f"Where a row has the field {name}, it sets that option for the row.")
        for name in not_options:
            self._once(f"The column {name} is data. To make it an option, pass --row-options.")
        if isinstance(prompt, Conversation) and any(map(is_answer, prompt.messages[-1:])):
            self._once(_LAST_ANSWER)
        # No one expects a row's answer to reach the model.
        expected = (*ANSWERS, *not_options)
        if new := [name for name in self._unused.new_in(fields) if name not in expected]:
            self._once(f"Copied to the output, but with no effect on it: {', '.join(new):.600}.")

    def _once(self, message: str) -> None:
        if self._say and message not in self._said:
            self._said.add(message)
            self._say(message)


def option_fields(fields: Fields) -> list[str]:
    """The unused fields that have an option's name."""
    return [name for name in fields.unused() if name in _OPTION_OF]


def own_options(
    prompt: object, fields: Fields, names: list[str], strict: bool
) -> tuple[dict[str, Any], list[str]]:
    """The options that a row sets by the fields in `names`, and the fields that did set one.

    `strict` is for a table whose columns were declared to be options, so that none stays data.
    """
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    if isinstance(prompt, Conversation) and prompt.tools:
        values["tools"], sources["tools"] = prompt.tools, "tools"
    for name in names:
        option, cell = _OPTION_OF[name], fields.peek(name)
        spec = _SPECS[option]
        text = cell if isinstance(cell, str) else ""
        if strict and spec.kind is float and _DECIMAL_COMMA.fullmatch(text):
            cell = text.replace(",", ".")
        if strict and spec.kind is int and _THOUSANDS_POINT.fullmatch(text):
            raise GemmaJaxError(
                f"Its {name}, {cell!r}, can be read in two ways. Write it with no point."
            )
        value = _from_cell(cell, spec)
        if not strict and _is_data(name, value, spec):
            continue
        fields.take(name)
        if value is None:
            continue
        if values.setdefault(option, value) != value:
            raise GemmaJaxError(f"It has both {sources[option]} and {name}. Keep one of them.")
        sources[option] = name
    return values, list(sources.values())


def _is_data(name: str, value: object, spec: OptionSpec) -> bool:
    """Words under such a name as "seed", or a quiz's choices in any form but a list, like ARC's."""
    if name == "choices":
        return not isinstance(value, list)
    return isinstance(value, str) and spec.kind in (int, float, bool)


def _from_cell(value: object, spec: OptionSpec) -> object:
    """None if the cell says that it has no value."""
    if spec.kind is object:
        return decoded(value)
    if spec.kind is str:
        return value
    if isinstance(value, str):
        value = _parsed(value.strip())
    if is_empty(value):
        return None
    if spec.kind is int and isinstance(value, float) and value.is_integer():
        return int(value)  # pandas makes floats of a column that has an empty cell.
    if spec.kind is bool and value in (0, 1):
        return bool(value)
    return value


def _parsed(text: str) -> object:
    """Spreadsheets also write TRUE, .5, and with a decimal comma 0,5."""
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        pass
    try:
        return float(text.replace("0,", "0.", 1) if text.startswith("0,") else text)
    except ValueError:
        return text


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
