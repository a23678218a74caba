"""Parses a conversation: OpenAI's and transformers' messages, and ShareGPT's turns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.tokenizer import checked_text

Json = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
THOUGHT_KEYS = ("reasoning_content", "reasoning")  # They hold a thought. We write the first.
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
# Each trainer's flag for a turn, and the value with which the turn is learned.
_LOSS_FLAGS = {"weight": True, "train": True, "training": True, "loss": True, "masked": False}
_PARTIAL_LOSS_FLAGS = ("train_detail", "training_detail", "loss_scale", "loss_mask")
_MEDIA = ("image", "images", "audio", "video")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Message:
    role: str  # One of ROLES.
    content: str | tuple[Json, ...] | Json = ""  # Text, text parts, or a tool's result as data.
    tool_calls: tuple[Json, ...] = ()  # In OpenAI's format, but with the arguments as a mapping.
    tool_call_id: str | None = None
    name: str | None = None
    learned: bool | None = None  # None: it is learned if it is the assistant's.
    extra: Json = field(default_factory=dict)  # For the template, such as reasoning_content.
    source: int = field(default=0, compare=False)  # Its index among the messages as given.

    @property
    def tool_responses(self) -> list[Json]:
        """The results of its calls, which Gemma 4's own format has on the same message."""
        return self.extra.get("tool_responses") or []

    @property
    def awaits_answer(self) -> bool:
        return bool(self.tool_responses) and not self.text.strip()

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        if isinstance(self.content, Mapping):
            return json.dumps(self.content, ensure_ascii=False)
        return "".join(part["text"] for part in self.content)

    def for_template(self) -> Json:
        content = list(self.content) if isinstance(self.content, tuple) else self.content
        optional = {
            "tool_calls": list(self.tool_calls),
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": content, **given, **self.extra}

    def as_dict(self) -> Json:
        """JSON that `read_messages` reads as this message."""
        flag = {} if self.learned is None else {"weight": int(self.learned)}
        return self.for_template() | flag


def read_messages(value: object) -> tuple[Message, ...]:
    """A list of dicts or of `Message`s, checked. The order of the roles is up to the template."""
    if hasattr(value, "tolist"):  # pandas holds a cell's list as an array.
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise GemmaJaxError(f"messages must be a list, not {type(value).__name__}.")
    messages = []
    for index, given in enumerate(value):
        try:
            messages.append(_message(given))
        except GemmaJaxError as error:
            raise GemmaJaxError(f"{message_name(index)} ", error) from None
    return tuple(messages)


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def is_answer(message: object) -> bool:
    """Whether a message that hasn't been parsed yet is the assistant's, under any alias."""
    return _role_of(message) == "assistant"


def is_system(message: object) -> bool:
    return _role_of(message) in ("system", "developer")


def content_of(message: object) -> object:
    return message.get("content", message.get("value")) if isinstance(message, dict) else None


def _role_of(message: object) -> str:
    fields = _non_null(message)
    spelled = str(fields.get("role") or fields.get("from")).strip().lower()
    return _ROLE_ALIASES.get(spelled, spelled)


def message_name(index: int) -> str:
    return f"Message {index + 1} (messages[{index}])"


def _message(given: object) -> Message:
    fields = _non_null(given.as_dict() if isinstance(given, Message) else given)
    role, content = _take(fields, "role", "from"), _take(fields, "content", "value")
    spelled = str(role).strip().lower()
    calls = _take(fields, "tool_calls", "function_call")
    if spelled == "function_call" and not calls:
        calls, content = content, ""
    if not content and isinstance(fields.get("refusal"), str):
        content = fields.pop("refusal")
    if role is None or (content is None and not calls and "tool_responses" not in fields):
        if role is not None and isinstance(given, Mapping) and "content" in given:
            raise GemmaJaxError("must have text as its content, not None.")
        raise GemmaJaxError('must look like {"role": "user", "content": "Hello"}.')
    role = _ROLE_ALIASES.get(spelled, spelled)
    if role not in ROLES:
        raise GemmaJaxError(f"has the role {spelled!r:.40}. Use one of {', '.join(ROLES)}.")
    if calls and role != "assistant":
        raise GemmaJaxError("has tool_calls, which only the assistant makes. Change its role.")
    for key in _MEDIA:
        if fields.get(key):
            raise GemmaJaxError(f"has {key}, but the model reads only text. Leave that out.")
    if fields.get("tool_responses"):
        fields["tool_responses"] = _tool_responses(fields["tool_responses"])
    learned = _learned(fields)
    call_id, name = fields.pop("tool_call_id", None), fields.pop("name", None)
    return Message(
        role,
        "" if content is None else _content(content, role),
        _tool_calls(calls) if calls else (),
        _call_id(call_id),
        plain(name),
        learned,
        plain(fields),
    )


def _non_null(given: object) -> Json:
    """A table gives every message the keys of all the others, with None or NaN for a value."""
    if not isinstance(given, Mapping):
        return {}
    values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in given.items()}
    return {key: value for key, value in values.items() if value is not None and value == value}


def _take(fields: Json, name: str, other: str) -> Any:
    """Remove and return a field that has two possible names."""
    value, second = fields.pop(name, None), fields.pop(other, None)
    if value and second and value != second:
        raise GemmaJaxError(f"has both {name} and {other}. Keep one of them.")
    return second if value is None else value or second or value


def _learned(fields: Json) -> bool | None:
    for key in _PARTIAL_LOSS_FLAGS:
        if key in fields:
            raise GemmaJaxError(
                f"has {key}, but a turn is learned whole or not. Use weight 0 or 1."
            )
    votes = set()
    for key, learns in _LOSS_FLAGS.items():
        if key in fields:
            value = fields.pop(key)
            if value not in (0, 1):
                raise GemmaJaxError(f"has {key} {value!r:.40}. It must be 0 or 1, false or true.")
            votes.add(value == learns)
    if len(votes) > 1:
        raise GemmaJaxError(f"has flags that disagree, among {', '.join(_LOSS_FLAGS)}. Keep one.")
    return votes.pop() if votes else None


def _content(content: object, role: str) -> str | tuple[Json, ...] | Json:
    if isinstance(content, str):
        return plain(content)
    if isinstance(content, list | tuple):
        return tuple(map(_part, content)) or ""
    if role == "tool" and isinstance(content, Mapping):
        return plain(content)
    raise GemmaJaxError(f"must have text as its content, not {content!r:.60}.")


def _part(given: object) -> Json:
    part = _non_null({"text": given} if isinstance(given, str) else given)
    kind = part.pop("type", "text")
    if kind == "refusal":
        part["text"] = part.pop("refusal", None)
    elif kind not in _TEXT_PARTS:
        raise GemmaJaxError(
            f"must have text as its content, but has a part of type {kind!r:.40}. Leave that out."
        )
    if not isinstance(part.get("text"), str):
        raise GemmaJaxError(f'must have text parts like {{"text": "Hello"}}, not {given!r:.60}.')
    for key in (*_LOSS_FLAGS, *_PARTIAL_LOSS_FLAGS):
        if key in part:
            raise GemmaJaxError(f"has {key} on a part. Put it on the whole message.")
    return plain({"type": "text", **part})


def _tool_calls(given: object) -> tuple[Json, ...]:
    calls = _parsed(given)
    return tuple(map(_tool_call, calls if isinstance(calls, list) else [calls]))


def _tool_call(given: object) -> Json:
    call = _non_null(given)
    named = call.get("function", call)
    if not isinstance(named, dict) or not isinstance(named.get("name"), str):
        raise GemmaJaxError(f"has a tool call with no function's name: {given!r:.60}.")
    if "function" not in call:
        outer: Json = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {"type": "function", **outer, "function": call}
    _call_id(call.get("id"))
    function = _non_null(call["function"])
    arguments = _take(function, "arguments", "parameters") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    if not isinstance(arguments, dict):
        raise GemmaJaxError(f"has a tool call whose arguments aren't a mapping: {arguments!r:.60}.")
    return call | {"function": function | {"arguments": arguments}}


def _call_id(given: object) -> Any:
    call_id = plain(given)
    if isinstance(call_id, list | dict):
        raise GemmaJaxError(f"has a tool call's id that isn't a string: {given!r:.60}.")
    return call_id


def _tool_responses(given: object) -> list[Json]:
    results = _parsed(given)
    if isinstance(results, list) and all(isinstance(r, dict) and "response" in r for r in results):
        return results
    raise GemmaJaxError(
        f'must have tool_responses like [{{"name": ..., "response": ...}}], not {given!r:.60}.'
    )


def _parsed(given: object) -> Any:
    """`plain(given)`, where a string is read as JSON."""
    try:
        return plain(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, RecursionError) as error:
        raise GemmaJaxError(f"has {given!r:.60} where JSON belongs: {error}.") from None


def plain(value: object) -> Any:
    """A copy that is made of JSON's types and valid Unicode, as a template needs it."""
    if value is None:
        return None
    try:
        if isinstance(value, str):
            return checked_text(value)
        return json.loads(checked_text(json.dumps(value, ensure_ascii=False, default=_as_json)))
    except (TypeError, ValueError, RecursionError, GemmaJaxError) as error:
        raise GemmaJaxError(f"can't be read. {str(error).rstrip('.')}.") from None


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
