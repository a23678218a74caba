"""Reads, encodes and checks all rows before training starts, and picks each step's examples."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.data.readers import Data, placed_records
from gemma_jax.data.record import (
    CONVERSATIONS,
    Fields,
    Turns,
    UnusedFields,
    decoded,
    fields_of,
    is_empty,
)
from gemma_jax.data.rows import (
    Continuation,
    Conversation,
    NoPromptError,
    Row,
    Segments,
    is_marked_bad,
    read_example,
    read_prompt,
    read_templated_example,
    read_templated_prompt,
)
from gemma_jax.data.template import PromptTemplate
from gemma_jax.errors import GemmaJaxError, Option, counted, warn
from gemma_jax.text.messages import is_answer, turn
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.train.loss_mask import Example, continuation_example, conversation_example
from gemma_jax.train.options import TrainingOptions

Columns = Mapping[str, object]
Item = tuple[Example, ...]  # What is shuffled as one: an example, or DPO's pair.
# A row's items, and its fields if any that are left unused should be reported.
Read = tuple[list[Item], Fields | None]
ReadRow = Callable[["RowReader", Columns], Read]

_MAX_SHOWN_ERRORS = 10
_LEGACY_MAX_LENGTH = 1024
_MAX_PREVIEW_LINES = 8
_MAX_PREVIEW_CHARACTERS = 400

# Beside a plain text, a field with one of these words in its name is what the model should say.
_TARGET_WORDS = frozenset(
    {"label", "labels", "target", "class", "category", "sentiment", "intent", "emotion", "spam"}
    | {"summary", "translation", "reply", "answer", "answers", "response", "completion", "output"}
)
# What `generate` adds to a row of a batch file. An input's field of the same name gets a prefix.
_RESULT_FIELDS = frozenset(
    {"line", "run", "text", "finish_reason", "tokens", "logprobs", "top_logprobs", "completions"}
    | {"error", "tool_calls", "thought"}
)


class SkippedRow(Exception):
    """A row that has nothing to teach. Its text completes "3 rows of data ..."."""


@dataclass(frozen=True)
class RowReader:
    model: Model
    options: TrainingOptions
    held_out: bool = False
    legacy: bool = False  # Read as 0.1.0 and 0.2.0 did, for a run that they began.

    @functools.cached_property
    def template(self) -> PromptTemplate | None:
        return None if self.options.template is None else PromptTemplate(self.options.template)

    @property
    def _tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.model, "Training")

    def supervised(self, columns: Columns, allow_prompt: bool = False) -> Read:
        """A row with the answer to learn. A held-out one may always be just a prompt."""
        if not self.legacy and _is_batch_result(columns):
            return self._batch_result(columns)
        if self.template:
            row, fields = read_templated_example(self.template, columns, self.options.chat)
        else:
            fields = fields_of(columns)
            row = read_example(fields, self.options.chat)
        # The label of a plain text is its class, and no verdict on an answer.
        has_answer = not isinstance(row, Continuation) or None not in (row.prompt, row.completion)
        if has_answer and is_marked_bad(fields):
            raise SkippedRow("with a false label or kto_tag, which marks a bad answer,")
        example = self.encode(row)
        is_allowed_prompt = (allow_prompt or self.held_out) and example.expected is None
        if not example.learned.any() and not is_allowed_prompt:
            raise _no_answer(fields.unused())
        if not self.legacy:
            _check_unused(row, fields)
        return [(example,)], fields

    def prompt(self, columns: Columns, chat: bool = False) -> tuple[Row, Fields]:
        """The prompt that a batch file would make of the row, and the row's other fields."""
        chat = chat or self.options.chat
        if self.template:
            return read_templated_prompt(self.template, columns, chat)
        fields = fields_of(columns)
        return read_prompt(fields, chat), fields

    def answered(self, prompt: Row, answer: str | Turns | None) -> Example:
        """Only `answer` is learned, and no earlier turn. With None, it is just the prompt."""
        if isinstance(prompt, Conversation):
            turns = [turn("assistant", answer)] if isinstance(answer, str) else answer or []
            first = len(prompt.messages)
            return self.encode(Conversation(prompt.messages + turns, prompt.tools, first))
        if isinstance(answer, list):
            raise GemmaJaxError("Its answer is a message. Pass ", Option("chat", True), ".")
        if isinstance(prompt, Continuation):
            return self.encode(dataclasses.replace(prompt, completion=answer))
        if answer is not None:
            raise GemmaJaxError("Its prompt is token ids, but its answer is text. Give it as text.")
        return self.encode(prompt)

    def encode(self, row: Row) -> Example:
        control_tokens, legacy = self.options.control_tokens, self.legacy
        if isinstance(row, Continuation):
            return continuation_example(
                self.model,
                row.prompt,
                row.completion,
                literal=() if legacy else row.literal,
                control_tokens=control_tokens or legacy,
            )
        if isinstance(row, Conversation):
            return conversation_example(
                self.model,
                row.messages,
                tools=row.tools,
                first=row.first,
                control_tokens=control_tokens,
                legacy=legacy,
            )
        if isinstance(row, Segments):
            row = row.tokens(self.model.encode, self._tokenizer.encode_after)
        # The ids are the user's own, so no ending token is added.
        ids = np.array(self.model.encode(row.ids), np.int32)
        learned = np.array(row.learned, bool)
        learned[0] = False  # Nothing comes before it.
        if not learned.any():
            return Example(ids, learned, len(ids))
        answer = ids[row.prompt_length :][learned[row.prompt_length :]]
        text = self._tokenizer.decode(each for each in answer if each not in self.model.stop_ids)
        return Example(ids, learned, row.prompt_length, text)

    def _batch_result(self, columns: Columns) -> Read:
        """A row that `generate` wrote: each reply is an answer to the prompt of its inputs."""
        columns = {name: value for name, value in columns.items() if not is_empty(value)}
        replies = decoded(columns.get("completions")) or [columns]
        if not isinstance(replies, list) or not all(isinstance(each, dict) for each in replies):
            raise GemmaJaxError("It is a batch file's result, but its completions are damaged.")
        replies = [reply for reply in replies if reply.get("text") or reply.get("tool_calls")]
        if "error" in columns or not replies:
            raise SkippedRow("with an error or an empty reply")
        inputs = {
            _input_name(name): columns[name] for name in columns if name not in _RESULT_FIELDS
        }
        try:
            prompt, fields = self.prompt(inputs)
        except NoPromptError as error:
            raise GemmaJaxError(
                "It is a batch file's result. ", error, " Give its ", Option("template"), " again."
            ) from None
        if isinstance(prompt, Conversation) and any(map(is_answer, prompt.messages[-1:])):
            prompt = dataclasses.replace(prompt, messages=prompt.messages[:-1])  # As in the batch.
        return [(self._reply(prompt, reply),) for reply in replies], fields

    def _reply(self, prompt: Row, reply: Columns) -> Example:
        text = str(reply.get("text") or "")
        extra = {"tool_calls": reply.get("tool_calls"), "reasoning_content": reply.get("thought")}
        if any(extra.values()):
            parts = {name: value for name, value in extra.items() if value}
            return self.answered(prompt, [turn("assistant", text) | parts])
        if reply.get("finish_reason") != "length":
            return self.answered(prompt, text)
        # The token limit cut it short, so an ending token would teach the model to stop there.
        return self.answered(prompt, None).followed_by(self._tokenizer.encode_literal(text))


def _is_batch_result(columns: Columns) -> bool:
    names = {name for name, value in columns.items() if not is_empty(value)}
    marks = ({"finish_reason"}, {"line", "completions"}, {"line", "error"})
    return "run" in names and any(mark <= names for mark in marks)


def _input_name(name: str) -> str:
    original = str(name).removeprefix("input_")
    return original if original in _RESULT_FIELDS else name


def _check_unused(row: Row, fields: Fields) -> None:
    """Refuse a row that makes no sense without a field that training would leave out."""
    unused = fields.unused()
    if isinstance(row, Continuation) and row.prompt is None:
        for name in unused:
            if _is_target(name, fields):
                raise GemmaJaxError(
                    f"It has text and {name}, but only the text would be learned. Name them prompt "
                    f"and completion, or remove {name} to learn the text alone."
                )
    # A field named prompt, or a conversation, is formatted and may hold the choices already.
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


def _no_answer(unused: list[str]) -> GemmaJaxError:
    advice = f" If one of {unused!r:.200} holds it, name that completion." if unused else ""
    return GemmaJaxError(
        f"It has no answer to learn: its completion is absent, empty or masked.{advice} Prompts "
        "alone are for ",
        Option("method", "grpo"),
        " or ",
        Option("method", "distill"),
        ".",
    )


@dataclass(frozen=True)
class Dataset:
    items: list[Item] = dataclasses.field(default_factory=list)
    truncated: int = 0  # Rows that were cut to max_length.

    def __len__(self) -> int:
        return len(self.items)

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
        size = len(self)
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


def read_dataset(
    model: Model,
    data: Data,
    options: TrainingOptions,
    held_out: bool = False,
    legacy: bool = False,
    read_row: ReadRow = RowReader.supervised,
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
