"""From rows of data to examples, checked before training starts, and the batch for each step."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.data.fields import Fields, UnusedFields, decoded, opened
from gemma_jax.data.record import CONVERSATIONS
from gemma_jax.data.rows import (
    Continuation,
    Conversation,
    Row,
    Segments,
    Tokens,
    is_marked_bad,
    read_example,
)
from gemma_jax.data.sources import Data, placed_records
from gemma_jax.errors import GemmaJaxError, Option, counted, warn
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.train.loss import PADDING, Batch
from gemma_jax.train.loss_mask import Example, continuation_example, conversation_example
from gemma_jax.train.options import TrainingOptions

_SHOWN_PROBLEMS = 10
_LEGACY_MAX_LENGTH = 1024
# Beside a plain text, a field with one of these words in its name is what the model should say.
_TARGET_WORDS = frozenset(
    {"label", "labels", "target", "class", "category", "sentiment", "intent", "emotion", "spam"}
    | {"summary", "translation", "reply", "answer", "answers", "response", "completion", "output"}
)

_MAX_STRETCHES = 8
_MAX_CHARACTERS = 400


def to_example(model: Model, row: Row, control_tokens: bool, legacy: bool = False) -> Example:
    if isinstance(row, Continuation):
        return continuation_example(
            model,
            row.prompt,
            row.completion,
            literal=0 if legacy else row.literal,
            control_tokens=control_tokens or legacy,
        )
    if isinstance(row, Conversation):
        return conversation_example(
            model,
            row.messages,
            tools=row.tools,
            first=row.first,
            control_tokens=control_tokens,
            legacy=legacy,
        )
    if isinstance(row, Segments):
        row = row.tokens(model.encode, tokenizer_of(model, "Training").encode_after)
    return _marked_example(model, row)


def _marked_example(model: Model, row: Tokens) -> Example:
    """The ids are the user's own, so no ending token is added."""
    ids = np.array(model.encode(row.ids), np.int32)
    learned = np.array(row.learned, bool)
    learned[0] = False  # Nothing comes before it.
    start = row.prompt_length
    if not learned.any():
        return Example(ids, learned, len(ids))
    answer = [token for token in ids[start:][learned[start:]] if token not in model.stop_ids]
    return Example(ids, learned, start, tokenizer_of(model, "Training").decode(answer))


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    truncated: int  # Rows that were cut to max_length.
    dropped: int  # Those of them that had nothing left to learn.

    def digest(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(example.ids.tobytes() + example.learned.tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def longest(self) -> Example:
        return max(self.examples, key=lambda example: len(example.ids))

    @property
    def max_padded_length(self) -> int:
        needed = len(self.longest.ids) - 1
        unit = 128 if needed > 128 else 16
        return math.ceil(needed / unit) * unit

    def batch_for(self, step: int, options: TrainingOptions) -> Batch:
        """[accumulate, batch, time]. It depends on the step alone, so a run can resume anywhere."""
        size = options.accumulate * options.batch_size
        count = len(self.examples)
        chosen = []
        for place in range(step * size, (step + 1) * size):
            epoch, index = divmod(place, count)
            chosen.append(self.examples[_order(options.seed, epoch, count)[index]])
        shape = (options.accumulate, options.batch_size, -1)
        return Batch(*(ids.reshape(shape) for ids in self.pad(chosen, size)))

    def pad(self, examples: Sequence[Example], rows: int) -> Batch:
        """Lengths double from 128, so there are few programs to compile."""
        needed = max(len(example.ids) for example in examples) - 1
        doubled = max(128, 1 << (needed - 1).bit_length())
        time = min(doubled, self.max_padded_length)
        tokens, labels = np.full((2, rows, time), PADDING, np.int32)
        for row, example in enumerate(examples):
            length = len(example.ids) - 1
            tokens[row, :length] = example.ids[:-1]
            labels[row, :length] = np.where(example.learned, example.ids, PADDING)[1:]
        return Batch(tokens, labels)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def read_dataset(
    model: Model, data: Data, options: TrainingOptions, held_out: bool = False, legacy: bool = False
) -> Dataset:
    """Only a held-out row may be a prompt with no answer.

    With `legacy`, the rows are cut, encoded and accepted as in 0.1.0 and 0.2.0, so that a run that
    they stopped goes on with the examples that it began with.
    """
    limit = options.max_length or model.config.context_length
    if legacy and not options.max_length:
        limit = min(limit, _LEGACY_MAX_LENGTH)
    if limit > model.config.context_length:
        raise GemmaJaxError(
            Option("max_length"),
            f" is {limit:,}, beyond the model's context of "
            f"{model.config.context_length:,}. Lower it.",
        )
    if isinstance(data, str | os.PathLike):
        label = str(data)
    else:
        label = "eval_data" if held_out else "data"
    examples, cut = [], []
    dropped = 0
    for example in _examples(model, data, label, options, held_out, legacy):
        if len(example.ids) > limit:
            cut.append(example.where)
            ids, learned = example.ids[:limit], example.learned[:limit]
            if not learned.any():
                dropped += 1
                continue
            start = example.prompt_length if example.prompt_length < limit else 0
            example = dataclasses.replace(example, ids=ids, learned=learned, prompt_length=start)
        examples.append(example)
    if not examples and cut:
        raise GemmaJaxError(
            f"{label} has no answer within ", Option("max_length", limit), " tokens. Raise it."
        )
    if not examples:
        raise GemmaJaxError(f"{label} has no examples to learn.")
    if cut:
        total = counted(len(examples) + dropped, "row")
        left_out = ""
        if dropped:
            left_out = f" {dropped:,} of them had no answer left and {_was(dropped)} dropped."
        warn(
            f"{len(cut):,} of {total} of {label} {_was(len(cut))} truncated to the maximum "
            f"length of {counted(limit, 'token')}, the first at {cut[0]}.{left_out}"
        )
    return Dataset(examples, len(cut), dropped)


def _was(count: int) -> str:
    return "was" if count == 1 else "were"


def _examples(
    model: Model, data: Data, label: str, options: TrainingOptions, held_out: bool, legacy: bool
) -> Iterator[Example]:
    problems: list[GemmaJaxError] = []
    unused = UnusedFields()
    unused_names: list[str] = []
    marked_bad: list[str] = []
    for where, record in placed_records(data, label, legacy):
        try:
            if record.fields is None:
                raise GemmaJaxError(record.error)
            fields = opened(record.fields)
            row = read_example(fields, options.chat)
            if _has_answer_to_judge(row) and is_marked_bad(fields):
                marked_bad.append(where)
                continue
            example = to_example(model, row, options.control_tokens, legacy)
            if not example.learned.any() and not (held_out and example.expected is None):
                raise _no_answer(fields.unused())
            if not legacy:
                _check_unused(row, fields)
            if not legacy and not options.max_length:
                _check_length(example, model.config.context_length)
            unused_names += unused.new_in(fields)
            yield dataclasses.replace(example, where=where)
        except GemmaJaxError as error:
            problems.append(GemmaJaxError(f"\n  {where}: ", error))
            if len(problems) == _SHOWN_PROBLEMS:
                problems.append(GemmaJaxError("\n  Later rows were not checked."))
                break
    if problems:
        raise GemmaJaxError(f"Mend or remove these rows of {label}:", *problems)
    if unused_names:
        listed = ", ".join(map(repr, unused_names))
        warn(
            f"Training makes no use of these fields of {label}: {listed:.600}. If the model should "
            "see one, put it in the prompt or the answer."
        )
    if marked_bad:
        warn(
            f"{counted(len(marked_bad), 'row')} of {label} with a false label or kto_tag, which "
            f"marks a bad answer, {_was(len(marked_bad))} left out, the first at {marked_bad[0]}."
        )


def _check_length(example: Example, context: int) -> None:
    if len(example.ids) > context:
        raise GemmaJaxError(
            f"It has {len(example.ids):,} tokens, and the model's context is {context:,}. Split "
            "it, or cut every row's end with ",
            Option("max_length", context),
            ".",
        )


def _check_unused(row: Row, fields: Fields) -> None:
    """Refuse a row that makes no sense without a field that training would leave out."""
    unused = fields.unused()
    if isinstance(row, Continuation) and row.prompt is None:
        if {"finish_reason", "run"} <= set(unused):
            raise GemmaJaxError(
                "It is a batch file's result, whose text is an answer with no prompt. Name the "
                "text completion, and add its prompt as prompt."
            )
        for name in unused:
            if _is_target(name, fields):
                raise GemmaJaxError(
                    f"It has text and {name}, but only the text would be learned. Name them prompt "
                    f"and completion, or remove {name} to learn the text alone."
                )
    # A field named prompt, or a conversation, has been laid out and may hold the choices already.
    elif "prompt" not in fields and not fields.first_of(CONVERSATIONS):
        for name in ("choices", "options"):
            if name in unused and isinstance(decoded(fields.peek(name)), list | dict):
                raise GemmaJaxError(
                    f"The model would learn its answer without seeing its {name}. Write them into "
                    "the question, and remove that field."
                )


def _is_target(name: str, fields: Fields) -> bool:
    if name == "labels" and "input_ids" in fields:  # The same text, tokenised.
        return False
    return not _TARGET_WORDS.isdisjoint(name.split("_"))


def _has_answer_to_judge(row: Row) -> bool:
    """The label of a plain text is its class."""
    return not isinstance(row, Continuation) or None not in (row.prompt, row.completion)


def _no_answer(unused: list[str]) -> GemmaJaxError:
    advice = f" If one of {unused!r:.200} holds it, name that completion." if unused else ""
    return GemmaJaxError(
        f"It has no answer to learn: its completion is absent, empty or masked.{advice}"
    )


def preview(tokenizer: Tokenizer, example: Example) -> str:
    """A line for each stretch of given or learned tokens, quoted so that spaces show.

    As in Python's literals, whatever could control a terminal is spelled out.
    """
    decode = tokenizer.decoder()
    pieces = [decode(token) for token in example.ids.tolist()]
    pieces[-1] += decode(None)
    lines = []
    marked = zip(example.learned.tolist(), pieces, strict=True)
    for learned, stretch in itertools.groupby(marked, key=lambda pair: pair[0]):
        text = "".join(piece for _, piece in stretch)
        lines.append(f"  {'LEARNED' if learned else 'given':<7}  {_quoted(text)}")
    if (hidden := len(lines) - _MAX_STRETCHES) > 0:
        half = _MAX_STRETCHES // 2
        lines[half:-half] = [f"  ... {hidden:,} more ..."]
    size = f"{counted(len(example.ids), 'token')}, {int(example.learned.sum()):,} learned"
    return "\n".join([f"The first example, as the model sees it ({size}):", *lines])


def _quoted(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return repr(text)
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]!r} ... {text[-half:]!r}"
