"""The one reading of a row, so that a file gives the same prompts in training and in a batch.

Both functions take what they use from a `Fields`. Their caller names what is left.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from gemma_jax.data import names, turns
from gemma_jax.data.fields import Fields, decoded, is_text, looks_like_turns
from gemma_jax.data.marked import Segments, Tokens, read_segments, read_tokens, whole_numbers
from gemma_jax.errors import GemmaJaxError, Option


@dataclass(frozen=True)
class Continuation:
    prompt: str | None  # None for a text that is learned whole.
    completion: str | None = None
    # So many first characters of the prompt are fields that we laid out. A control token's name
    # stays text there, while in a row's own prompt it is the token.
    literal: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Conversation:
    messages: turns.Turns
    tools: list[Any] | None = None
    first: int = 0  # Answers before this message are given, not learned.


Row = Continuation | Conversation | Tokens | Segments


class NoPromptError(GemmaJaxError):
    """None of a row's fields is known as a prompt."""


def read_prompt(fields: Fields, chat: bool, system: str | None = None) -> Row:
    """A row less its answer, if that has a field of its own.

    `chat` makes text a user's turn. In a conversation, `system` stands in for the row's field.
    """
    name = _prompt_field(fields)
    value = fields.peek(name)
    if name in names.CONVERSATIONS:
        messages = turns.read_turns(fields, name)
        _take_repeats(fields, messages)
        return conversation_of(fields, messages, system)
    if name != "segments" and looks_like_turns(value):
        return conversation_of(fields, turns.read_turns(fields, name), system)
    if name in (*names.IDS, "segments") or isinstance(value, list):
        if chat:
            raise GemmaJaxError(Option("chat"), f" needs text or messages, not {value!r:.60}.")
        return _marked(fields, name)

    prompt = fields.text(name)
    context = _context(fields, name)
    if chat:
        return conversation_of(fields, [turns.turn("user", _joined(prompt, context))], system)
    if turns.read_history(fields):
        raise GemmaJaxError("Its history needs a chat's turns. Pass ", Option("chat", True), ".")
    system = _system(fields)
    if name == "instruction":
        extra = f"### Input:\n{context}" if context else None
        instruction = f"### Instruction:\n{prompt}"
        laid_out = _joined(system, instruction, extra, "### Response:\n")
        return Continuation(laid_out, literal=len(laid_out))
    before = _joined(system, context)
    return Continuation(_joined(before, prompt), literal=len(before))


def read_example(fields: Fields, chat: bool) -> Row:
    """The prompt that `read_prompt` gives, and the answer to learn, if it has one."""
    _refuse_what_cannot_be_learned(fields)
    name = _prompt_field(fields)
    if name == "text" and not looks_like_turns(fields.peek(name)):
        return _whole_text(fields, chat)
    if name in names.PROMPTS:
        fields.one_of((*names.PROMPTS, *([] if _answer_field(fields) else ["text"])))
    row = read_prompt(fields, chat)
    for part in (*names.SYSTEMS, *(() if name in names.CONVERSATIONS else names.CONTEXTS)):
        if part != name and part in fields and not is_text(fields.peek(part)):
            raise GemmaJaxError(f"Its {part} should be text, not {fields.peek(part)!r:.60}.")
    if isinstance(row, Segments) or name == "input_ids":
        return row
    if name not in names.PROMPTS and _ends_with_answer(row):
        return row
    answer = fields.one_of(names.ANSWERS) or fields.first_of(names.RARE_ANSWERS)
    if answer:
        return _answered(fields, row, name, answer)
    _refuse_other_methods(fields)
    if isinstance(row, Conversation) and name in names.PROMPTS:
        return replace(row, first=len(row.messages))
    return row


def conversation_of(fields: Fields, messages: turns.Turns, system: str | None) -> Conversation:
    """`messages` with the row's system prompt, history and tools."""
    history = turns.read_history(fields)
    if messages and turns.is_system(messages[0]):
        messages = [messages[0], *history, *messages[1:]]
    else:
        messages = [*history, *messages]
    if messages and turns.is_system(messages[0]):
        if system is not None:
            raise GemmaJaxError("It has a system message, so leave out ", Option("system"), ".")
    elif system is not None or (system := _system(fields)):
        messages.insert(0, turns.turn("system", system))
    return Conversation(messages, turns.read_tools(fields))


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


def _prompt_field(fields: Fields) -> str:
    if name := fields.one_of(names.CONVERSATIONS):
        return name
    # With an answer, `text` is the same row laid out. Without one, it is what there is to go on.
    asked = (*names.PROMPTS, "input")
    order = (*asked, "text") if _answer_field(fields) else ("prompt", "text", *asked)
    if name := fields.first_of((*order, *names.IDS, "segments", *names.RARE_PROMPTS)):
        return name
    for name in names.RARE_CONVERSATIONS:
        if looks_like_turns(fields.peek(name)):
            return name
    _refuse_other_methods(fields)
    if "contents" in fields or "request" in fields:
        raise GemmaJaxError("It is in Gemini's format. Write its contents as messages.")
    if answer := _answer_field(fields):
        raise NoPromptError(
            f"It has {answer}, but its prompt or instruction is absent or empty, among {fields}."
        )
    raise NoPromptError(
        f"It has {fields}, but needs messages, a prompt, an instruction or text that isn't empty."
    )


def _answer_field(fields: Fields) -> str | None:
    return fields.first_of(names.ANSWERS)


def _context(fields: Fields, prompt_field: str) -> str:
    if prompt_field == "text" or (prompt_field == "prompt" and fields.first_of(names.PROMPTS[1:])):
        return ""  # The prompt has been laid out from the other fields already.
    given = [name for name in names.CONTEXTS if name != prompt_field]
    return _joined(*(fields.text(name) for name in given if is_text(fields.peek(name))))


def _system(fields: Fields) -> str | None:
    name = fields.first_of(names.SYSTEMS)
    return fields.text(name) if name and is_text(fields.peek(name)) else None


def _joined(*paragraphs: str | None) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _take_repeats(fields: Fields, messages: turns.Turns) -> None:
    """A data set often repeats a turn in a column of its own, and nothing of that is lost."""
    said = [turns.content_of(message) for message in messages]
    for name in (*names.PROMPTS, *names.ANSWERS, *names.SYSTEMS):
        if name in fields and fields.peek(name) in said:
            fields.take(name)


def _marked(fields: Fields, name: str) -> Tokens | Segments:
    if name == "segments":
        return read_segments(fields)
    if name == "input_ids":
        return read_tokens(fields, name)
    ids = whole_numbers(fields, name)
    return Tokens(ids, [False] * len(ids))


def _whole_text(fields: Fields, chat: bool) -> Continuation:
    if other := fields.first_of((*names.PROMPTS, "input", *names.ANSWERS)):
        raise GemmaJaxError(
            f"It has text and {other}. Name them prompt and completion, or keep only the text."
        )
    if chat:
        raise GemmaJaxError(
            "Plain text has no turns for the ", Option("chat"), " option. Leave that out."
        )
    return Continuation(None, fields.text("text"))


def _ends_with_answer(row: Row) -> bool:
    return isinstance(row, Conversation) and any(map(turns.is_answer, row.messages[-1:]))


def _answered(fields: Fields, row: Row, name: str, answer: str) -> Row:
    if isinstance(row, Tokens):
        ids = whole_numbers(fields, answer)
        return Tokens(row.ids + ids, row.learned + [True] * len(ids))
    given_as_turns = looks_like_turns(fields.peek(name))
    if given_as_turns and looks_like_turns(fields.peek(answer)):
        reply: str | turns.Turns = turns.read_turns(fields, answer)
    else:
        reply = _reply(fields, answer)
    if isinstance(row, Continuation):
        if isinstance(reply, str):
            return replace(row, completion=reply)
        raise GemmaJaxError(
            f"Its {answer} is messages, but its {name} is text. Pass ", Option("chat", True), "."
        )
    assert isinstance(row, Conversation)
    if _ends_with_answer(row):
        raise GemmaJaxError(f"Its {name} ends with an answer. Move that into its {answer}.")
    if isinstance(reply, str):
        reply = [turns.turn("assistant", reply)]
    # Answers inside a prompt are given. Those in a history are learned, as LLaMA-Factory has it.
    first = len(row.messages) if given_as_turns else 0
    return Conversation(row.messages + reply, row.tools, first)


def _reply(fields: Fields, name: str) -> str | turns.Turns:
    value = fields.peek(name)
    if isinstance(value, dict) and turns.is_answer(value):
        return [fields.take(name)]
    messages = decoded(value) if looks_like_turns(value) else None
    # An answer may itself be a dialogue in JSON, but that doesn't open with the assistant.
    if isinstance(messages, list) and turns.is_answer(messages[0]):
        return turns.read_turns(fields, name)
    return fields.text(name)


def _refuse_what_cannot_be_learned(fields: Fields) -> None:
    if name := fields.first_of(names.MEDIA):
        raise GemmaJaxError(
            f"It has {name}, but the model is given only text. To learn the text alone, remove "
            "that field."
        )


def _refuse_other_methods(fields: Fields) -> None:
    if pair := [name for name in names.PREFERENCES if name in fields]:
        raise GemmaJaxError(
            f"It is a preference pair ({' and '.join(pair)}) for DPO or a reward model, and only "
            "supervised training is supported. To learn the better answer, name it completion, or "
            "messages if it is a whole conversation."
        )
    if "completions" in fields and "labels" in fields:
        raise GemmaJaxError(
            "It is stepwise supervision (completions and labels) for a reward model, and only "
            "supervised training is supported. Join the steps of each right answer as completion."
        )
