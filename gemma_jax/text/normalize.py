"""Adapts messages to what a chat template accepts, and refuses what it would silently leave out.

A template declares neither. So it first renders an outline of the conversation, with a tag in place
of each text. Conversations of one shape have the same outline, and the finding is cached.
"""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.text.messages import Json, Message, message_name, read_messages
from gemma_jax.text.sandbox import TEMPLATE_ADVICE
from gemma_jax.text.template import TAG_PATTERN, ChatTemplate, tag

# Keys that services and data sets add for their own records.
_METADATA_KEYS = {
    "id",
    "index",
    "timestamp",
    "created_at",
    "metadata",
    "annotations",
    "cache_control",
}
# A template that takes only text prints a list of parts as Python or JSON.
_PRINTED_PART = re.compile(rf"""['"]text['"]: ['"]{TAG_PATTERN}""")
_TOOL_NAME = 999_999_999  # A tag that no message has.


class _Layout(NamedTuple):
    """What a template needs for one shape of conversation."""

    fold_system: bool  # The system prompt goes into the first user's turn.
    as_text: frozenset[int]  # The messages whose parts are joined into one text.
    drops_text: bool  # It leaves out text that stands beside a tool call.


def normalize(
    template: ChatTemplate,
    messages: Sequence[Message],
    prompt: bool,
    tools: list[Json] | None,
    legacy: bool,
) -> list[Message]:
    """The messages to render, each with its `source`. They change only where the template needs.

    With `legacy`, a call's text and results stay where they are, even if that loses them.
    """
    if not any(message.role == "user" for message in messages):
        raise GemmaJaxError("The conversation has no message from the user. Add one.")
    roles = {} if "developer" in template.source else {"developer": "system"}
    messages = [
        replace(m, role=roles.get(m.role, m.role), source=i) for i, m in enumerate(messages)
    ]
    if not legacy and (template.lacks_tools or "tool_responses" not in template.source):
        messages = [each for message in messages for each in _with_results_apart(message)]
    messages, layout = _accepted(template, messages, prompt, tools)
    if layout.drops_text and not legacy:
        if messages[-1].tool_calls and messages[-1].text:
            raise GemmaJaxError(
                f"{message_name(messages[-1].source)} has text beside its tool_calls, which the "
                "chat template leaves out. Remove the text.",
                TEMPLATE_ADVICE,
            )
        messages = _with_text_apart_from_calls(messages)
        layout = _layout_for(template, messages, prompt, tools)
    _warn_of_unread_keys(template, messages)
    return _reshaped(messages, layout.fold_system, layout.as_text)


def _accepted(
    template: ChatTemplate, messages: list[Message], prompt: bool, tools: list[Json] | None
) -> tuple[list[Message], _Layout]:
    """The messages as they are if the template takes them, or else in alternating turns."""
    try:
        return messages, _layout_for(template, messages, prompt, tools)
    except GemmaJaxError as error:
        with contextlib.suppress(GemmaJaxError):
            alternating = _alternating(messages)
            return alternating, _layout_for(template, alternating, prompt, tools)
        raise error from None


def _with_results_apart(message: Message) -> list[Message]:
    """Split Gemma 4's one message of calls, results and an answer into OpenAI's several."""
    if not message.tool_responses:
        return [message]
    rest = replace(message, extra={k: v for k, v in message.extra.items() if k != "tool_responses"})
    apart = [replace(rest, content="")] if message.tool_calls else []
    unanswered = list(message.tool_calls)
    for result in message.tool_responses:
        name, response = result.get("name"), result["response"]
        call = next((call for call in unanswered if name in (call["function"]["name"], None)), {})
        if call:
            unanswered.remove(call)
        text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)
        apart.append(Message("tool", text, (), call.get("id"), name, source=message.source))
    if not message.awaits_answer:
        apart.append(replace(rest, tool_calls=(), extra={} if message.tool_calls else rest.extra))
    return apart


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """For a template like Gemma 2's, which takes only the user and the assistant in turn."""
    start = _system_count(messages)
    turns = list(messages[:start])
    if messages[start].role == "assistant":  # The greeting stays the assistant's own words.
        turns.append(Message("user", source=messages[start].source))
    for message in messages[start:]:
        if message.role in ("system", "developer"):
            message = replace(message, role="user")
        if turns and _can_join(turns[-1], message):
            message = _joined(turns.pop(), message)
        turns.append(message)
    return turns


def _can_join(first: Message, second: Message) -> bool:
    if first.role != second.role or first.role == "tool":
        return False
    learned_alike = (first.learned is False) == (second.learned is False)
    is_only_text = not first.tool_calls and not first.tool_responses
    return is_only_text and (learned_alike or first.role == "user")


def _joined(first: Message, second: Message) -> Message:
    text = "\n\n".join(filter(None, (first.text, second.text)))
    return replace(second, content=text, extra=first.extra | second.extra)


def _with_text_apart_from_calls(messages: Sequence[Message]) -> list[Message]:
    """Llama 3.1's and Mistral's templates have no place for text beside a call.

    It goes to the start of the answer that follows the results, since Mistral's takes only one
    answer to a question. Where none follows, it is a message before the calls.
    """
    moved: list[Message] = []
    waiting = None  # The index in `moved` of the text that has no answer to join yet.
    for message in messages:
        if message.tool_calls and message.text:
            preamble = Message("assistant", message.text, learned=False, source=message.source)
            if waiting is None:
                waiting = len(moved)
                moved.append(preamble)
            else:
                moved[waiting] = _joined(moved[waiting], preamble)
            message = replace(message, content="")
        elif waiting is not None and message.role != "tool" and not message.tool_calls:
            if message.role == "assistant":
                message = _joined(moved.pop(waiting), message)
            waiting = None
        moved.append(message)
    return moved


def _layout_for(
    template: ChatTemplate, messages: Sequence[Message], prompt: bool, tools: list[Json] | None
) -> _Layout:
    outline = json.dumps([_outlined(m, i).as_dict() for i, m in enumerate(messages)])
    sources = tuple(message.source for message in messages)
    if tools:
        tools = [tools[0] | {"function": tools[0]["function"] | {"name": tag(_TOOL_NAME)}}]
    return _probe_layout(template, outline, sources, prompt, json.dumps(tools))


def _outlined(message: Message, index: int) -> Message:
    """Put tag 2 * index in place of its content, and the next tag in place of calls' arguments."""
    content = message.content
    if isinstance(content, tuple):
        content = tuple(part | {"text": tag(2 * index)} for part in content)
    elif isinstance(content, str) and content:
        content = tag(2 * index)
    function = {"name": "f", "arguments": {"a": tag(2 * index + 1)}}
    calls = tuple(call | {"function": function} for call in message.tool_calls)
    return replace(message, content=content, tool_calls=calls, learned=None)


@functools.lru_cache(maxsize=256)
def _probe_layout(
    template: ChatTemplate, outline: str, sources: tuple[int, ...], prompt: bool, tools_json: str
) -> _Layout:
    """Try each layout in turn. The arguments are JSON so that they can be a cache's key."""
    outlined, tools = read_messages(json.loads(outline)), json.loads(tools_json)
    messages = [replace(m, source=source) for m, source in zip(outlined, sources, strict=True)]
    in_parts = frozenset(i for i, m in enumerate(messages) if isinstance(m.content, tuple))
    not_text = frozenset(i for i, m in enumerate(messages) if not isinstance(m.content, str))

    def render(fold_system: bool, as_text: frozenset[int]) -> str:
        try:
            return template.render(_reshaped(messages, fold_system, as_text), prompt, tools)
        except GemmaJaxError as error:
            raise GemmaJaxError(error, _likely_culprit(messages)) from None

    def check_tool_role(shaped: list[Message], text: str) -> None:
        """Some templates take every role but the user's for the assistant's."""
        has_the_role = "tool" in template.source or template.lacks_tools
        if has_the_role or all(message.role != "tool" for message in shaped):
            return
        renamed = [replace(m, role="assistant") if m.role == "tool" else m for m in shaped]
        if template.render(renamed, prompt, tools) == text:
            raise GemmaJaxError(
                "The chat template has no role 'tool'. Write a tool's result as the user's "
                "message.",
                TEMPLATE_ADVICE,
            )

    errors = []
    for fold_system in (False, True) if _system_count(messages) else (False,):
        for as_text in dict.fromkeys((frozenset[int](), in_parts, not_text)):
            try:
                text = render(fold_system, as_text)
                # Gemma 3's writes only the first part of a system message.
                written = _tags(_PRINTED_PART.sub("", text))
                incomplete = {i for i in in_parts if written[2 * i] < len(messages[i].content)}
                if incomplete - as_text:
                    as_text |= incomplete
                    text = render(fold_system, as_text)
                drops_text = _check_written(text, messages, tools)
                check_tool_role(_reshaped(messages, fold_system, as_text), text)
                return _Layout(fold_system, as_text, drops_text)
            except GemmaJaxError as error:
                errors.append(error)
    # Parts with keys of their own are meant for this template. Else the last error says most.
    raise errors[0] if any(map(_part_keys, messages)) else errors[-1]


def _tags(text: str) -> Counter[int]:
    return Counter(map(int, re.findall(TAG_PATTERN, text)))


def _check_written(text: str, messages: Sequence[Message], tools: list[Json] | None) -> bool:
    """Raise if the template left something out, but return whether that is text beside a call."""
    found, drops_text = _tags(text), False
    if tools and _TOOL_NAME not in found:
        raise GemmaJaxError("The chat template leaves out the tools. Remove them.", TEMPLATE_ADVICE)
    for index, message in enumerate(messages):
        if message.tool_calls and 2 * index + 1 not in found:
            raise GemmaJaxError(
                f"{message_name(message.source)} has tool_calls, which the chat template leaves "
                "out. Write them as its content.",
                TEMPLATE_ADVICE,
            )
        if message.content and not isinstance(message.content, dict) and 2 * index not in found:
            if not message.tool_calls:
                raise GemmaJaxError(
                    f"{message_name(message.source)} has the role {message.role!r}, and the chat "
                    "template leaves it out. Join it to another message.",
                    TEMPLATE_ADVICE,
                )
            drops_text = True
    return drops_text


def _likely_culprit(messages: Sequence[Message]) -> str:
    """Name the message that a template may have refused, since its own error seldom does."""
    start = _system_count(messages)
    for index, message in enumerate(messages[start:], start):
        if message.tool_calls:
            return f" {message_name(message.source)} is the first with tool_calls."
        expected = ("user", "assistant")[(index - start) % 2]
        if message.role != expected:
            return (
                f" {message_name(message.source)} has the role {message.role!r}, where user and "
                "assistant would alternate."
            )
    return ""


def _system_count(messages: Sequence[Message]) -> int:
    return next(i for i, m in enumerate(messages) if m.role not in ("system", "developer"))


def _reshaped(
    messages: Sequence[Message], fold_system: bool, as_text: frozenset[int]
) -> list[Message]:
    shaped = [replace(m, content=m.text) if i in as_text else m for i, m in enumerate(messages)]
    if not fold_system:
        return shaped
    count = _system_count(shaped)
    system = "".join(message.text + "\n\n" for message in shaped[:count] if message.text)
    first = next(i for i, message in enumerate(shaped) if message.role == "user")
    user = shaped[first]
    if isinstance(user.content, tuple):
        head, *rest = user.content
        shaped[first] = replace(user, content=(head | {"text": system + head["text"]}, *rest))
    else:
        shaped[first] = replace(user, content=system + user.text)
    return shaped[count:]


def _part_keys(message: Message) -> set[str]:
    parts = message.content if isinstance(message.content, tuple) else ()
    return {key for part in parts for key in part} - {"type", "text"} - _METADATA_KEYS


def _warn_of_unread_keys(template: ChatTemplate, messages: Sequence[Message]) -> None:
    keys: set[str] = set()
    for message in messages:
        keys |= _part_keys(message) | {key for key, value in message.extra.items() if value}
        if message.name and message.role != "tool":
            keys.add("name")
    for key in sorted(keys - _METADATA_KEYS):
        if not re.search(rf"""[.'"]{re.escape(key)}\b""", template.source):
            warn(
                f"The chat template doesn't read {key!r:.60} in a message, so the model won't "
                "see it. Put it in the content if it should."
            )
