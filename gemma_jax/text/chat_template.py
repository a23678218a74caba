"""From a conversation to the ids that a model expects, and how its template ends a turn."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.messages import Json, Message, read_messages
from gemma_jax.text.normalize import normalize
from gemma_jax.text.template import (
    PROBE_TOOLS,
    ChatTemplate,
    common_words,
    probe_call,
    tag,
    template_for_thinking,
    template_for_tools,
    template_of,
)
from gemma_jax.text.tokenizer import Tokenizer, encode_rendered, escaped
from gemma_jax.text.tools import read_tools, with_flat_schemas

_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_CHARACTER = re.compile(".", re.DOTALL)
_MARKER_OR_CHARACTER = re.compile(f"{_MARKER.pattern}|.", re.DOTALL)


@dataclass(frozen=True)
class TurnEnd:
    """What ends a reply: tokens, or else a text. Neither, if the template can't be probed."""

    ids: tuple[int, ...] = ()
    text: str = ""
    opens_next: bool = False  # Nothing closes an answer, so this is how the user's turn begins.


class ChatIds(list[int]):
    """The ids of a conversation. As a prompt, they tell generation where the reply ends."""

    def __init__(
        self,
        ids: Iterable[int],
        end: TurnEnd,
        continues: bool = False,
        space: str = "",
        thinking: bool = False,
    ) -> None:
        super().__init__(ids)
        self.end = end
        self.continues = continues  # They stop inside the assistant's message.
        self.space = space  # What the template would write between them and an answer.
        self.thinking = thinking  # They ask for a thought.


@dataclass(frozen=True)
class PreparedChat:
    """Messages and tools that are ready for their template."""

    template: ChatTemplate
    messages: list[Message]
    tools: list[Json] | None
    legacy: bool

    def text(self, prompt: bool, messages: Sequence[Message] | None = None) -> str:
        return self.template.render(messages or self.messages, prompt, self.tools)


def render_chat(
    tokenizer: Tokenizer,
    messages: object,
    add_generation_prompt: bool = True,
    tools: object = None,
    thinking: bool = False,
) -> ChatIds:
    """The ids of `messages`, as transformers' `apply_chat_template` gives them.

    docs/chat.md has the few differences.
    """
    chat = prepare_chat(
        tokenizer, read_messages(messages), add_generation_prompt, tools, thinking=thinking
    )
    if add_generation_prompt:
        chat = _with_turn_open(chat)
    ids = encode_rendered(tokenizer, chat.text(add_generation_prompt))
    end = turn_end(tokenizer, chat.template)
    before, _, _ = _around_an_answer(chat.template)
    return ChatIds(ids, end, space=before if before.isspace() else "", thinking=thinking)


def render_prompt(
    tokenizer: Tokenizer, messages: object, tools: object = None, thinking: bool = False
) -> ChatIds:
    """Ids for the assistant to answer, or to go on from if the last message is its own."""
    turns = read_messages(messages)
    if not turns or turns[-1].role != "assistant" or turns[-1].awaits_answer:
        return render_chat(tokenizer, turns, tools=tools, thinking=thinking)
    if turns[-1].tool_calls and not turns[-1].tool_responses:
        raise GemmaJaxError("The last message has tool_calls. Add the tool's result after it.")
    chat = prepare_chat(tokenizer, turns, False, tools, thinking=thinking)
    *earlier, last = chat.messages
    # The space after the tag shows whether the template trims a message.
    opened = with_text_around(last, "", tag(0) + " ", inside_spaces=False)
    text, found, rest = chat.text(False, [*earlier, opened]).rpartition(tag(0))
    if not found:
        raise GemmaJaxError("The chat template can't leave the last message open. Remove it.")
    if last.text.strip() and not rest.startswith(" "):
        text = text.rstrip()
    end = turn_end(tokenizer, chat.template)
    return ChatIds(encode_rendered(tokenizer, text), end, continues=True, thinking=thinking)


def prepare_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    prompt: bool,
    tools: object = None,
    control_tokens: bool = False,
    thinking: bool = False,
    legacy: bool = False,
) -> PreparedChat:
    """Choose the template, and adapt the messages and the tools to it.

    Control tokens' names stay text, except in answers if `control_tokens` is set.

    `legacy` is only for finishing a training run that 0.2.0 stopped, which must get the examples
    that it began with. It keeps the faults of that release:

    - A tool's `input_schema` isn't renamed, and its `$ref`s aren't inlined.
    - What the template leaves out stays out: `tool_responses`, and text beside a tool call.
    - Text that comes after a call's results isn't learned, and a turn can end inside a marker.
    """
    schemas = read_tools(tools, legacy)
    template = template_of(tokenizer, with_tools=bool(schemas))
    if thinking:
        template = template_for_thinking(tokenizer, template)
    if schemas or any(message.tool_calls for message in messages):
        template = template_for_tools(template)
    if schemas and not legacy and _hides_definitions(template):
        schemas = with_flat_schemas(schemas)
    try:
        messages = normalize(template, messages, prompt, schemas, legacy)
    except GemmaJaxError:  # FunctionGemma's needs a result's name, which OpenAI's clients omit.
        messages = normalize(template, _with_results_named(messages), prompt, schemas, legacy)
    safe = []
    for message in messages:
        keep = control_tokens and message.role == "assistant"
        fields = {key: escaped(tokenizer, value, keep) for key, value in vars(message).items()}
        safe.append(Message(**fields))
    return PreparedChat(template, safe, escaped(tokenizer, schemas), legacy)


@functools.lru_cache(maxsize=8)
def _hides_definitions(template: ChatTemplate) -> bool:
    """Whether the template fails to show what a `$ref` in a tool's schema points to."""
    definition = {"type": "object", "properties": {tag(1): {"type": "string"}}}
    parameters = {
        "type": "object",
        "properties": {"a": {"type": "object", "description": "A.", "$ref": "#/$defs/a"}},
        "required": [],
        "$defs": {"a": definition},
    }
    function = PROBE_TOOLS[0]["function"] | {"parameters": parameters}
    tools = [{"type": "function", "function": function}]
    try:
        return tag(1) not in template.render([Message("user", tag(0))], True, tools)
    except GemmaJaxError:
        return False


def _with_results_named(messages: Sequence[Message]) -> list[Message]:
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.tool_calls}
        named.append(replace(message, name=message.name or names.get(str(message.tool_call_id))))
    return named


def _with_turn_open(chat: PreparedChat) -> PreparedChat:
    """Gemma 4's template puts a call's text after its results, and then ends the model's turn.

    So where the model is to go on from results, that text becomes a message before the call.
    """
    messages = list(chat.messages)
    index = max(i for i, message in enumerate(messages) if message.role != "tool")
    caller = messages[index]
    has_both = caller.tool_calls and caller.text.strip() and index < len(messages) - 1
    if not has_both or not _writes_text_after_results(chat.template):
        return chat
    preamble, calls = replace(caller, tool_calls=()), Message("assistant", "", caller.tool_calls)
    messages[index : index + 1] = [preamble, calls]
    return replace(chat, messages=messages)


@functools.lru_cache(maxsize=8)
def _writes_text_after_results(template: ChatTemplate) -> bool:
    call = probe_call({})
    result = Message("tool", tag(2), tool_call_id=call["id"], name=call["function"]["name"])
    turns = [Message("user", tag(0)), Message("assistant", tag(1), (call,)), result]
    try:
        return tag(1) in template.render(turns, True, PROBE_TOOLS).partition(tag(2))[2]
    except GemmaJaxError:
        return False


def with_text_around(message: Message, before: str, after: str, inside_spaces: bool) -> Message:
    """Wrap the message's text. `inside_spaces` leaves its outer spaces for a template to trim."""

    def around(text: str, before: str, after: str) -> str:
        if not inside_spaces:
            return before + text + after
        core = text.strip()
        start = len(text) - len(text.lstrip())
        return text[:start] + before + core + after + text[start + len(core) :]

    if isinstance(message.content, str):
        return replace(message, content=around(message.content, before, after))
    if isinstance(message.content, dict):
        return message
    parts = list(message.content)
    parts[0] = parts[0] | {"text": around(parts[0]["text"], before, "")}
    parts[-1] = parts[-1] | {"text": around(parts[-1]["text"], "", after)}
    return replace(message, content=tuple(parts))


def shared_prefix(one: str, other: str, legacy: bool) -> str:
    """Their common prefix, which never ends inside a marker: <eos> and <|im_start|> share none."""
    return common_words(one, other, _CHARACTER if legacy else _MARKER_OR_CHARACTER)


def turn_end(tokenizer: Tokenizer, template: ChatTemplate, legacy: bool = False) -> TurnEnd:
    """What `template` writes after an answer, and so what ends a reply."""
    _, last, between = _around_an_answer(template)
    # Llama 2's has a space before its token. A few end the last turn with a token of its own.
    tokens = [_leading_token(tokenizer, after.lstrip()) for after in (last, between)]
    closing = tokenizer.control_pattern.split(shared_prefix(last, between, legacy))[0].rstrip()
    if closing and tokens[0] is None:
        return TurnEnd(text=closing)
    ids = tuple(dict.fromkeys(token for token in tokens if token is not None))
    if tokens[1] is None and between.strip():
        return TurnEnd(ids, between.rstrip(), opens_next=True)
    return TurnEnd(ids)


def is_marker(tokenizer: Tokenizer, piece: str) -> bool:
    """Fine-tunes often add a token such as <|im_end|> without marking it as special."""
    return bool(tokenizer.control_pattern.fullmatch(piece) or _MARKER.fullmatch(piece))


def _leading_token(tokenizer: Tokenizer, text: str) -> int | None:
    name = tokenizer.control_pattern.match(text) or _MARKER.match(text)
    return tokenizer.token_id(name[0]) if name else None


@functools.lru_cache(maxsize=8)
def _around_an_answer(template: ChatTemplate) -> tuple[str, str, str]:
    """The text before an answer, after the last one, and between one and the next question."""
    for in_parts, tools in ((False, None), (True, None), (False, PROBE_TOOLS)):
        turns = [
            Message(role, ({"type": "text", "text": tag(i)},) if in_parts else tag(i))
            for i, role in enumerate(("user", "assistant", "user"))
        ]
        try:
            before, found, last = template.render(turns[:2], False, tools).partition(tag(1))
            prompt = template.render(turns[:1], True, tools)
            longer = template.render(turns, True, tools)
        except GemmaJaxError:  # Some take only parts, and some need tools.
            continue
        if found:
            between, found, _ = longer.partition(tag(1))[2].partition(tag(2))
            return before.removeprefix(prompt), last, between if found else last
    return "", "", ""
