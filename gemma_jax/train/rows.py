"""Encodes one row of data: its prompt, and the answers that an objective learns from."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.data.record import CONVERSATIONS, Fields, Turns, decoded, fields_of, is_empty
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
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import is_answer, turn
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.train.loss_mask import Example, continuation_example, conversation_example
from gemma_jax.train.options import TrainingOptions

Columns = Mapping[str, object]
Item = tuple[Example, ...]  # What is shuffled as one: an example, or DPO's pair.
# A row's items, and its fields if any that are left unused should be reported.
Read = tuple[list[Item], Fields | None]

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

    def supervised(self, columns: Columns, needs_answer: bool) -> Read:
        """A row with the answer to learn. Unless `needs_answer`, it may be only a prompt."""
        if not self.legacy and _is_batch_result(columns):
            return self._batch_result(columns)
        if self.template:
            row, fields = read_templated_example(self.template, columns, self.options.chat)
        else:
            fields = fields_of(columns)
            row = read_example(fields, self.options.chat)
        if _has_answer_to_judge(row) and is_marked_bad(fields):
            raise SkippedRow("with a false label or kto_tag, which marks a bad answer,")
        example = self.encode(row)
        if not example.learned.any() and (needs_answer or example.expected is not None):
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


def _has_answer_to_judge(row: Row) -> bool:
    """The label of a plain text is its class."""
    return not isinstance(row, Continuation) or None not in (row.prompt, row.completion)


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
