"""The fields that make up a conversation. Turns stay plain values, for `read_messages` to check."""

from typing import Any

from gemma_jax.data.fields import Fields, decoded
from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.messages import role_of

Turns = list[Any]


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def is_answer(message: object) -> bool:
    return role_of(message) == "assistant"


def is_system(message: object) -> bool:
    return role_of(message) in ("system", "developer")


def content_of(message: object) -> object:
    return message.get("content", message.get("value")) if isinstance(message, dict) else None


def read_turns(fields: Fields, name: str) -> Turns:
    value = decoded(fields.take(name))
    if not isinstance(value, list):
        raise GemmaJaxError(f"Its {name} must be a list of messages in JSON, not {value!r:.60}.")
    return value


def read_history(fields: Fields) -> Turns:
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


def read_tools(fields: Fields) -> list[Any] | None:
    """The list in a row's cell. Like turns, tools stay plain values, for `text.tools` to read."""
    name = fields.one_of(("tools", "functions"))
    if name is None:
        return None
    tools = decoded(fields.take(name))
    if not isinstance(tools, list):
        raise GemmaJaxError(f"Its {name} must be a list of JSON schemas, not {tools!r:.60}.")
    return [decoded(tool) for tool in tools] or None
