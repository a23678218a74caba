"""What a row of data means: a prompt and a completion, a conversation, or token ids.

Training and batch files both read rows here, so one file gives the same prompts in each. The
readers take what they use from a `Fields`, and their caller reports the fields that are left.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gemma_jax.data import record
from gemma_jax.data.record import (
    Fields,
    Turns,
    decoded,
    is_empty,
    is_text,
    looks_like_turns,
    read_turns,
)
from gemma_jax.data.template import PromptTemplate
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.messages import content_of, is_answer, is_system, turn
from gemma_jax.text.tokenizer import Span

_IGNORE_INDEX = -100  # In transformers' labels, a token with no loss.
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


@dataclass(frozen=True)
class Continuation:
    prompt: str | None  # None for a text that is learned whole.
    completion: str | None = None
    # The spans of the prompt that came from fields and were formatted by us. A control token's name
    # stays text there, while in a row's own prompt it is the token.
    literal: tuple[Span, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Conversation:
    messages: Turns
    tools: list[Any] | None = None
    first: int = 0  # Answers before this message are given, not learned.

    @property
    def ends_with_answer(self) -> bool:
        return any(map(is_answer, self.messages[-1:]))


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    learned: list[bool]  # The loss mask.

    @property
    def prompt_length(self) -> int:
        """Where the last learned span starts, or the end if nothing is learned."""
        if not any(self.learned):
            return len(self.ids)
        start = len(self.learned) - self.learned[::-1].index(True)
        while start and self.learned[start - 1]:
            start -= 1
        return start if start > 1 else 0  # A first token is never learned, so it is no prompt.


@dataclass(frozen=True)
class Segments:
    """axolotl's template-free format."""

    parts: list[tuple[str, bool]]  # Each text, and whether it is learned.

    def tokens(
        self,
        encode_first: Callable[[str], list[int]],
        encode_after: Callable[[list[int], str], list[int]],
    ) -> Tokens:
        ids: list[int] = []
        learned: list[bool] = []
        for label, parts in itertools.groupby(self.parts, key=lambda part: part[1]):
            text = "".join(text for text, _ in parts)
            new = encode_after(ids, text) if ids else encode_first(text)
            ids += new
            learned += [label] * len(new)
        return Tokens(ids, learned)


Row = Continuation | Conversation | Tokens | Segments


class NoPromptError(GemmaJaxError):
    """None of a row's fields is known as a prompt."""


def read_prompt(fields: Fields, chat: bool, system: str | None = None) -> Row:
    """A row's prompt. An answer that has a field of its own is left out.

    `chat` makes text a user's turn. In a conversation, `system` stands in for the row's field.
    """
    name = _prompt_field(fields)
    value = fields.peek(name)
    if name in record.CONVERSATIONS:
        messages = read_turns(fields, name)
        _take_repeats(fields, messages)
        return conversation_of(fields, messages, system)
    if name != "segments" and looks_like_turns(value):
        return conversation_of(fields, read_turns(fields, name), system)
    if name in (*record.IDS, "segments") or isinstance(value, list):
        if chat:
            raise GemmaJaxError(Option("chat"), f" needs text or messages, not {value!r:.60}.")
        return _read_pretokenized(fields, name)

    prompt = fields.text(name)
    context = _context(fields, name)
    if chat:
        return conversation_of(fields, [turn("user", _joined(prompt, context))], system)
    if _history(fields):
        raise GemmaJaxError("Its history needs a chat's turns. Pass ", Option("chat", True), ".")
    system = _system(fields)
    if name == "instruction":
        extra = f"### Input:\n{context}" if context else None
        instruction = f"### Instruction:\n{prompt}"
        alpaca = _joined(system, instruction, extra, "### Response:\n")
        return Continuation(alpaca, literal=((0, len(alpaca)),))
    before = _joined(system, context)
    return Continuation(_joined(before, prompt), literal=((0, len(before)),) if before else ())


def read_example(fields: Fields, chat: bool) -> Row:
    """The prompt that `read_prompt` gives, and the answer to learn, if it has one."""
    _refuse_media(fields)
    name = _prompt_field(fields)
    if name == "text" and not looks_like_turns(fields.peek(name)):
        return _whole_text(fields, chat)
    if name in record.PROMPTS:
        has_answer = fields.first_of(record.ANSWERS)
        fields.one_of(record.PROMPTS if has_answer else (*record.PROMPTS, "text"))
    row = read_prompt(fields, chat)
    for part in (*record.SYSTEMS, *(() if name in record.CONVERSATIONS else record.CONTEXTS)):
        if part != name and part in fields and not is_text(fields.peek(part)):
            raise GemmaJaxError(f"Its {part} should be text, not {fields.peek(part)!r:.60}.")
    if isinstance(row, Segments) or name == "input_ids":
        return row
    if name not in record.PROMPTS and isinstance(row, Conversation) and row.ends_with_answer:
        return row
    return _with_answer(fields, row, name)


def read_templated_prompt(
    template: PromptTemplate, row: Mapping[str, object], chat: bool, system: str | None = None
) -> tuple[Continuation | Conversation, Fields]:
    """The prompt that `template` makes from a row, and the fields that it doesn't name."""
    text, slots = template.fill(row)
    used = {name for _, name in slots}
    if all(is_empty(row[name]) for name in used):
        raise GemmaJaxError(f"It has no prompt: {', '.join(sorted(used))} is empty.")
    fields = Fields({name: value for name, value in row.items() if name not in used})
    if chat:
        return conversation_of(fields, [turn("user", text)], system), fields
    return Continuation(text, literal=tuple(span for span, _ in slots)), fields


def read_templated_example(
    template: PromptTemplate, row: Mapping[str, object], chat: bool
) -> tuple[Row, Fields]:
    """As `read_templated_prompt`, with the answer to learn, if the row has one."""
    prompt, fields = read_templated_prompt(template, row, chat)
    _refuse_media(fields)
    return _with_answer(fields, prompt, "prompt"), fields


def conversation_of(fields: Fields, messages: Turns, system: str | None) -> Conversation:
    """`messages` with the row's system prompt, history and tools."""
    history = _history(fields)
    start = 1 if messages and is_system(messages[0]) else 0
    messages = [*messages[:start], *history, *messages[start:]]
    if messages and is_system(messages[0]):
        if system is not None:
            raise GemmaJaxError("It has a system message, so leave out ", Option("system"), ".")
    elif system is not None or (system := _system(fields)):
        messages.insert(0, turn("system", system))
    name = fields.one_of(("tools", "functions"))
    tools = fields.take_list(name, "JSON schemas") if name else []
    return Conversation(messages, [decoded(tool) for tool in tools] or None)


def is_marked_bad(fields: Fields) -> bool:
    """Whether the row is an answer to avoid, in data for KTO. A number may be any class's label."""
    for name in ("label", "kto_tag"):
        mark = str(fields.peek(name)).strip().lower()
        if name == "kto_tag":
            mark = {"0": "false", "1": "true"}.get(mark, mark)
        if mark in ("true", "false"):
            fields.take(name)
            return mark == "false"
    return False


def _history(fields: Fields) -> Turns:
    """Earlier turns, as messages or as LLaMA-Factory's pairs of a question and its answer."""
    if not isinstance(decoded(fields.peek("history")), list):
        return []
    turns = []
    for item in decoded(fields.take("history")):
        if isinstance(item, dict):
            turns.append(item)
        elif isinstance(item, list) and len(item) == 2:
            turns += [turn("user", item[0]), turn("assistant", item[1])]
        else:
            raise GemmaJaxError('Its history must look like [["a question", "its answer"]].')
    return turns


def _prompt_field(fields: Fields) -> str:
    if name := fields.one_of(record.CONVERSATIONS):
        return name
    # With an answer, `text` is a formatted copy of the row. Without one, it is the prompt.
    prompts, answer = (*record.PROMPTS, "input"), fields.first_of(record.ANSWERS)
    order = (*prompts, "text") if answer else ("prompt", "text", *prompts)
    if name := fields.first_of((*order, *record.IDS, "segments", *record.RARE_PROMPTS)):
        return name
    for name in record.RARE_CONVERSATIONS:
        if looks_like_turns(fields.peek(name)):
            return name
    _refuse_other_methods(fields)
    if "contents" in fields or "request" in fields:
        raise GemmaJaxError("It is in Gemini's format. Write its contents as messages.")
    if answer:
        raise NoPromptError(
            f"It has {answer}, but its prompt or instruction is absent or empty, among {fields}."
        )
    raise NoPromptError(
        f"It has {fields}, but needs messages, a prompt, an instruction or text that isn't empty."
    )


def _context(fields: Fields, prompt_field: str) -> str:
    if prompt_field == "text" or (prompt_field == "prompt" and fields.first_of(record.PROMPTS[1:])):
        return ""  # The prompt has been formatted from the other fields already.
    given = [name for name in record.CONTEXTS if name != prompt_field]
    return _joined(*(fields.text(name) for name in given if is_text(fields.peek(name))))


def _system(fields: Fields) -> str | None:
    name = fields.first_of(record.SYSTEMS)
    return fields.text(name) if name and is_text(fields.peek(name)) else None


def _joined(*paragraphs: str | None) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _take_repeats(fields: Fields, messages: Turns) -> None:
    """A data set often repeats a turn in a column of its own, and nothing of that is lost."""
    contents = [content_of(message) for message in messages]
    for name in (*record.PROMPTS, *record.ANSWERS, *record.SYSTEMS):
        if name in fields and fields.peek(name) in contents:
            fields.take(name)


def _read_pretokenized(fields: Fields, name: str) -> Tokens | Segments:
    if name == "segments":
        return _read_segments(fields)
    if name == "input_ids":
        return _read_tokens(fields, name)
    ids = _whole_numbers(fields, name)
    return Tokens(ids, [False] * len(ids))


def _whole_text(fields: Fields, chat: bool) -> Continuation:
    if other := fields.first_of((*record.PROMPTS, "input", *record.ANSWERS)):
        raise GemmaJaxError(
            f"It has text and {other}. Name them prompt and completion, or keep only the text."
        )
    if chat:
        raise GemmaJaxError(
            "Plain text has no turns for the ", Option("chat"), " option. Leave that out."
        )
    return Continuation(None, fields.text("text"))


def _with_answer(fields: Fields, row: Row, name: str) -> Row:
    """`row`, which was read from the field `name`, with the answer from another field."""
    answer = fields.one_of(record.ANSWERS) or fields.first_of(record.RARE_ANSWERS)
    if answer is None:
        _refuse_other_methods(fields)
        if isinstance(row, Conversation) and name in record.PROMPTS:
            return replace(row, first=len(row.messages))
        return row
    if isinstance(row, Tokens):
        ids = _whole_numbers(fields, answer)
        return Tokens(row.ids + ids, row.learned + [True] * len(ids))
    given_as_turns = isinstance(row, Conversation) and looks_like_turns(fields.peek(name))
    if given_as_turns and looks_like_turns(fields.peek(answer)):
        reply: str | Turns = read_turns(fields, answer)
    else:
        reply = _reply(fields, answer)
    if isinstance(row, Continuation):
        if isinstance(reply, str):
            return replace(row, completion=reply)
        raise GemmaJaxError(
            f"Its {answer} is messages, but its {name} is text. Pass ", Option("chat", True), "."
        )
    assert isinstance(row, Conversation)
    if row.ends_with_answer:
        raise GemmaJaxError(f"Its {name} ends with an answer. Move that into its {answer}.")
    if isinstance(reply, str):
        reply = [turn("assistant", reply)]
    # Answers inside a prompt are given. Those in a history are learned, as LLaMA-Factory has it.
    first = len(row.messages) if given_as_turns else 0
    return Conversation(row.messages + reply, row.tools, first)


def _reply(fields: Fields, name: str) -> str | Turns:
    value = fields.peek(name)
    if isinstance(value, dict) and is_answer(value):
        return [fields.take(name)]
    messages = decoded(value) if looks_like_turns(value) else None
    # An answer may itself be a dialogue in JSON, but that doesn't open with the assistant.
    if isinstance(messages, list) and is_answer(messages[0]):
        return read_turns(fields, name)
    return fields.text(name)


def _refuse_media(fields: Fields) -> None:
    if name := fields.first_of(record.MEDIA):
        raise GemmaJaxError(
            f"It has {name}, but the model is given only text. To learn the text alone, remove "
            "that field."
        )


def _refuse_other_methods(fields: Fields) -> None:
    if pair := [name for name in record.PREFERENCES if name in fields]:
        raise GemmaJaxError(
            f"It is a preference pair ({' and '.join(pair)}). Train on it with ",
            Option("method", "dpo"),
            ". To learn only the better answer, name it completion, or messages if it is a whole "
            "conversation.",
        )
    if "completions" in fields and "labels" in fields:
        raise GemmaJaxError(
            "It is stepwise supervision (completions and labels) for a reward model. Join the "
            "steps of each right answer as completion."
        )


def _read_segments(fields: Fields) -> Segments:
    given = decoded(fields.take("segments"))
    if not isinstance(given, list) or not all(map(_is_segment, given)):
        raise GemmaJaxError('Its segments must look like [{"text": "Hello", "label": true}].')
    return Segments([(part["text"], bool(part["label"])) for part in given if part["text"]])


def _is_segment(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return isinstance(part.get("text"), str) and part.get("label") in (True, False)


def _read_tokens(fields: Fields, name: str) -> Tokens:
    ids = _whole_numbers(fields, name)

    def column(other: str, default: list[int]) -> list[int]:
        values = _whole_numbers(fields, other) if other in fields else default
        if len(values) != len(ids):
            raise GemmaJaxError(f"It has {len(ids):,} {name}, but {len(values):,} in {other}.")
        return values

    ones = [1] * len(ids)
    attended = column("attention_mask", ones)
    positions = itertools.compress(column("position_ids", list(range(len(ids)))), attended)
    restarts = any(after <= before for before, after in itertools.pairwise(positions))
    lengths = _whole_numbers(fields, "seq_lengths") if "seq_lengths" in fields else []
    if restarts or len(lengths) > 1 or max(attended, default=1) > 1:
        raise GemmaJaxError("It is several examples packed into one. Give the data unpacked.")
    labels = column("labels", ids)
    if any(label not in (token, _IGNORE_INDEX) for token, label in zip(ids, labels, strict=True)):
        raise GemmaJaxError(
            f"Each of its labels must be the id in the same place, or {_IGNORE_INDEX}. "
            "Don't shift them."
        )
    masks = [column(mask, ones) for mask in _MASKS]
    learned = [
        label != _IGNORE_INDEX and all(marks) for label, *marks in zip(labels, *masks, strict=True)
    ]
    return Tokens(
        list(itertools.compress(ids, attended)), list(itertools.compress(learned, attended))
    )


def _whole_numbers(fields: Fields, name: str) -> list[int]:
    value = decoded(fields.take(name))
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise GemmaJaxError(f"Its {name} should be a list of whole numbers, not {value!r:.60}.")
    return value
