"""The rows of a batch file: from a record to a request, and from the engine to a result."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

from gemma_jax.api.fingerprint import recorded, weights_digest
from gemma_jax.api.generation import core_for, default_batch_size, run_in_order
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.api.request import Request, SampleCounter, fresh_seeds
from gemma_jax.batch.prompts import OPTION_OF, Prompter, read_options
from gemma_jax.batch.results import NumberedRecord, cut_error
from gemma_jax.data.record import ANSWERS, Fields, Record, UnusedFields, fields_of, key
from gemma_jax.data.rows import Conversation, Row
from gemma_jax.errors import GemmaJaxError

_LAST_ANSWER = "A conversation ends with an answer. That is left out, and the model writes its own."

# Rows that have been read and not yet written: all that a kill can lose. There are several for each
# row of the engine's batch, so that it stays full while the oldest of them is still running.
_MIN_OPEN_ROWS, _OPEN_PER_BATCH_ROW = 128, 8


@dataclass
class BatchRow:
    """A row ends with completions or an error, or with both if a constrained reply was cut."""

    record: NumberedRecord
    options: GenerationOptions
    request: Request | None = None  # None if it can't run.
    completions: list[Completion] = field(default_factory=list)
    error: GemmaJaxError | None = None


class BatchRun:
    """Everything that decides a row's result, apart from the row itself.

    `given` has the options that the user set. With `row_options`, a field that has an option's name
    sets that option for its row.
    """

    strict_cells = True  # A table's cell that isn't a valid value of its option is an error.

    def __init__(
        self, model: Model, given: Mapping[str, object], prompter: Prompter, row_options: bool
    ) -> None:
        self.model, self.given = model, given
        self.prompter, self.row_options = prompter, row_options
        self.options = options_for(model, given)

    def numbered(self, records: Iterator[Record]) -> Iterator[NumberedRecord]:
        """The rows that a resumed run keeps pass through here too, so the numbers are the same."""
        counter = SampleCounter()
        for record in records:
            numbered = NumberedRecord(**vars(record))
            row = self.prepare(numbered) if self._may_have_seed(record) else None
            if row and row.request and row.options.seed is not None:
                first_sample = counter.first_sample(row.request)
                prompt_hash = hash((row.options.seed, *row.request.prompt))
                numbered = replace(numbered, first_sample=first_sample, prompt_hash=prompt_hash)
            yield numbered

    def prepare(self, record: NumberedRecord, notes: "Notes | None" = None) -> BatchRow:
        """A record with its options and its request, or with the reason why it can't run."""
        model, prompter, options = self.model, self.prompter, self.options
        if record.fields is None:
            return BatchRow(record, options, error=GemmaJaxError(record.error))
        try:
            if record.plain:
                line = prompter.prompt_of_text(record.fields["text"])
                ids = prompter.encode(model, line, options)
                return BatchRow(record, options, Request(model, ids, options))
            prompt, fields = prompter.read(record.fields)
            names = [name for name in fields.unused() if name in OPTION_OF]
            # A field of a request's body is no column, and is always meant as an option.
            columns = set() if self.row_options else set(map(key, record.fields))
            wanted = [name for name in names if name not in columns]
            strict = record.tabular and self.strict_cells
            values, used = read_options(prompt, fields, wanted, strict)
            if values:
                options = self._options_with(values, used)
            ids = prompter.encode(model, prompt, options)
            if notes:
                notes.about_row(prompt, fields, used, [name for name in names if name in columns])
            return BatchRow(record, options, Request(model, ids, options))
        except GemmaJaxError as error:
            return BatchRow(record, options, error=error)

    def generate(self, rows: Iterator[BatchRow], batch_size: int | None) -> Iterator[BatchRow]:
        """The rows in their own order, with their results. One that fails fails alone."""
        core = core_for(self.model, [], default_batch_size(self.options, batch_size))
        seeds = fresh_seeds()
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

        max_open = max(_MIN_OPEN_ROWS, _OPEN_PER_BATCH_ROW * core.limits.max_rows)
        for request in run_in_order(core, map(request_of, rows), max_open):
            row = open_rows.popleft()
            if request and request.error:
                row.error = request.error
            elif request:
                row.completions = request.completions()
                row.error = self.cut_error(row)
            yield row

    def cut_error(self, row: BatchRow) -> GemmaJaxError | None:
        cut = [each.text for each in row.completions if each.finish_reason == "length"]
        return cut_error(row.options, cut)

    def run_ids(self, draft_name: str | None) -> list[str]:
        """The id for new rows, and then any other that the rows of this run may have.

        It is a digest of all that decides a result, a hyphen, and `max_new_tokens`. That limit
        stands apart so that a run can go on under a higher one.
        """
        settings = self.settings(draft_name)
        limit = settings.pop("max_new_tokens")
        settings |= {
            "row_options": self.row_options,
            "generation_config": self.model.sampling,
            "suppressed_ids": self.model.suppressed_ids,
        }
        return [f"{self.digest(weights_digest(self.model), settings)}-{limit}"]

    def settings(self, draft_name: str | None) -> dict[str, object]:
        """A draft model counts by `draft_name`, or else by its own name."""
        options = self.options
        if isinstance(options.draft, Model):
            options = replace(options, draft=draft_name or options.draft.name)
        return recorded(options) | recorded(Prompter(**asdict(self.prompter)))

    def digest(self, weights: object, settings: dict[str, object]) -> str:
        model = self.model
        facts = [recorded(model.config), model.stop_ids, model.cache_dtype, weights, settings]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        if model.tokenizer is not None:
            for _, content in sorted(model.tokenizer.files().items()):
                digest.update(content)
        return digest.hexdigest()[:12]

    def _may_have_seed(self, record: Record) -> bool:
        """Only those rows have to be tokenised to be numbered."""
        with contextlib.suppress(GemmaJaxError):  # It is reported when the row is prepared.
            if "seed" in fields_of(record.fields or {}):
                return True
        return self.options.seed is not None

    def _options_with(self, values: dict[str, object], names: list[str]) -> GenerationOptions:
        try:
            return options_for(self.model, {**self.given, **values})
        except GemmaJaxError as error:  # As text, since they are fields here and not flags.
            raise GemmaJaxError(f"With its {', '.join(names)}: {error}") from None


class Notes:
    """Tells the user, once each, which fields set options and which have no effect."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._reported: set[str] = set()
        self._unused = UnusedFields()

    def about_row(
        self, prompt: Row, fields: Fields, own_options: list[str], not_options: list[str]
    ) -> None:
        """`not_options` are the columns that stay data though they have an option's name."""
        for name in own_options:
            self._once(f"Where a row has the field {name}, it sets that option for the row.")
        for name in not_options:
            self._once(f"The column {name} is data. To make it an option, pass --row-options.")
        if isinstance(prompt, Conversation) and prompt.ends_with_answer:
            self._once(_LAST_ANSWER)
        # No one expects a row's answer to reach the model.
        expected = (*ANSWERS, *not_options)
        if new := [name for name in self._unused.new_in(fields) if name not in expected]:
            self._once(f"Copied to the output, but with no effect on it: {', '.join(new):.600}.")

    def _once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._report(message)
