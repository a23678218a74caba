"""Reads and checks all of the data before training starts, and picks each step's examples."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gemma_jax.api.model import Model
from gemma_jax.data.readers import Data, placed_records
from gemma_jax.data.record import UnusedFields
from gemma_jax.errors import GemmaJaxError, Option, counted, warn
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.rows import Columns, Item, Read, RowReader, SkippedRow

ReadRow = Callable[[RowReader, Columns], Read]

_MAX_SHOWN_ERRORS = 10
_LEGACY_MAX_LENGTH = 1024
_MAX_PREVIEW_LINES = 8
_MAX_PREVIEW_CHARACTERS = 400


@dataclass(frozen=True)
class Dataset:
    items: list[Item]
    truncated: int = 0  # Rows that were cut to max_length.

    @functools.cached_property
    def examples(self) -> list[Example]:
        return [example for item in self.items for example in item]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(example.ids.tobytes() + example.learned.tobytes())
        return digest.hexdigest()

    def for_step(self, step: int, count: int, seed: int) -> list[Item]:
        """They depend on the step alone, counted from 0, so a run can resume anywhere."""
        size = len(self.items)
        places = (divmod(place, size) for place in range(step * count, (step + 1) * count))
        return [self.items[_order(seed, epoch, size)[index]] for epoch, index in places]

    def split(self, share: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """For training, and held out. Several answers of one row stay on the same side."""
        rows = list(dict.fromkeys(item[0].where for item in self.items))
        count = max(1, round(share * len(rows)))
        if count >= len(rows):
            raise GemmaJaxError(
                Option("eval_data", share),
                f" leaves none of the {counted(len(rows), 'row')} to train on. Lower it.",
            )
        chosen = np.random.default_rng(seed).choice(len(rows), count, replace=False)
        held_out = {rows[index] for index in chosen}
        training = [item for item in self.items if item[0].where not in held_out]
        evaluation = [item for item in self.items if item[0].where in held_out]
        return Dataset(training, self.truncated), Dataset(evaluation)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def read_supervised(reader: RowReader, columns: Columns) -> Read:
    """Only a held-out row may be a prompt with no answer."""
    return reader.supervised(columns, needs_answer=not reader.held_out)


def read_dataset(
    model: Model,
    data: Data,
    options: TrainingOptions,
    held_out: bool = False,
    legacy: bool = False,
    read_row: ReadRow = read_supervised,
) -> Dataset:
    """With `legacy`, rows are cut, encoded and accepted as in 0.1.0 and 0.2.0."""
    context = model.config.context_length
    limit = options.max_length or (min(context, _LEGACY_MAX_LENGTH) if legacy else context)
    if limit > context:
        raise GemmaJaxError(
            Option("max_length"),
            f" is {limit:,}, beyond the model's context of {context:,}. Lower it.",
        )
    label = "eval_data" if held_out else "data"
    if isinstance(data, str | os.PathLike):
        label = str(data)
    items = list(_items(RowReader(model, options, held_out, legacy), read_row, data, label))
    if not items:
        raise GemmaJaxError(f"{label} has no examples to learn.")
    return _truncated(items, limit, label)


def _items(reader: RowReader, read_row: ReadRow, data: Data, label: str) -> Iterator[Item]:
    errors: list[GemmaJaxError] = []
    unused = UnusedFields()
    unused_names: list[str] = []
    skipped = collections.defaultdict(list)
    slots = reader.template.slots if reader.template else frozenset()
    for where, record in placed_records(data, label, reader.legacy, slots):
        try:
            if record.fields is None:
                raise GemmaJaxError(record.error)
            items, fields = read_row(reader, record.fields)
            unused_names += unused.new_in(fields) if fields else []
            for item in items:
                _check_length(item, reader)
                yield tuple(dataclasses.replace(example, where=where) for example in item)
        except SkippedRow as reason:
            skipped[str(reason)].append(where)
        except GemmaJaxError as error:
            errors.append(GemmaJaxError(f"\n  {where}: ", error))
            if len(errors) == _MAX_SHOWN_ERRORS:
                errors.append(GemmaJaxError("\n  Later rows were not checked."))
                break
    if errors:
        raise GemmaJaxError(f"Fix or remove these rows of {label}:", *errors)
    if unused_names:
        listed = ", ".join(map(repr, unused_names))
        warn(
            f"Training makes no use of these fields of {label}: {listed:.600}. If the model should "
            "see one, put it in the prompt or the answer."
        )
    for why, places in skipped.items():
        rows = counted(len(places), "row")
        warn(f"{rows} of {label} {why} {_was(len(places))} left out, the first at {places[0]}.")


def _check_length(item: Item, reader: RowReader) -> None:
    context = reader.model.config.context_length
    if _length(item) > context and not reader.legacy and not reader.options.max_length:
        raise GemmaJaxError(
            f"It has {_length(item):,} tokens, and the model's context is {context:,}. Split it, "
            "or cut every row's end with ",
            Option("max_length", context),
            ".",
        )


def _length(item: Item) -> int:
    return max(len(example.ids) for example in item)


def _truncated(items: list[Item], limit: int, label: str) -> Dataset:
    """An item is dropped if the cut leaves any of its examples without an answer."""
    kept, too_long = [], []
    for item in items:
        if _length(item) > limit:
            too_long.append(item[0].where)
            item = tuple(example.truncated(limit) for example in item)
            if not all(example.learned.any() for example in item):
                continue
        kept.append(item)
    if not kept:
        raise GemmaJaxError(
            f"{label} has no answer within ", Option("max_length", limit), " tokens. Raise it."
        )
    if too_long:
        count, dropped = len(too_long), len(items) - len(kept)
        left_out = f" {dropped:,} of them had no answer left and {_was(dropped)} dropped."
        warn(
            f"{count:,} of {counted(len(items), 'row')} of {label} {_was(count)} truncated to the "
            f"maximum length of {counted(limit, 'token')}, the first at {too_long[0]}."
            + (left_out if dropped else "")
        )
    return Dataset(kept, len(too_long))


def _was(count: int) -> str:
    return "was" if count == 1 else "were"


def preview(tokenizer: Tokenizer, example: Example) -> str:
    """A line for each span of given or learned tokens, quoted so that spaces show.

    As in Python's literals, whatever could control a terminal is escaped.
    """
    decode = tokenizer.decoder()
    pieces = [decode(token) for token in example.ids.tolist()]
    pieces[-1] += decode(None)
    lines = []
    marked = zip(example.learned.tolist(), pieces, strict=True)
    for learned, span in itertools.groupby(marked, key=lambda pair: pair[0]):
        text = "".join(piece for _, piece in span)
        lines.append(f"  {'LEARNED' if learned else 'given':<7}  {_quoted(text)}")
    if (hidden := len(lines) - _MAX_PREVIEW_LINES) > 0:
        half = _MAX_PREVIEW_LINES // 2
        lines[half:-half] = [f"  ... {hidden:,} more ..."]
    size = f"{counted(len(example.ids), 'token')}, {int(example.learned.sum()):,} learned"
    return "\n".join([f"The first example, as the model sees it ({size}):", *lines])


def _quoted(text: str) -> str:
    if len(text) <= _MAX_PREVIEW_CHARACTERS:
        return repr(text)
    half = _MAX_PREVIEW_CHARACTERS // 2
    return f"{text[:half]!r} ... {text[-half:]!r}"
