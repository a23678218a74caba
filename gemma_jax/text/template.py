"""A model's chat format: its template, and the tokens that it thinks between.

The template is the checkpoint's own, or else the one that its vocabulary suggests.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text import sandbox
from gemma_jax.text.messages import Json, Message
from gemma_jax.text.tokenizer import TEMPLATE, Tokenizer
from gemma_jax.text.tools import as_plain_turns

THINK = "<|think|>"  # In a prompt, it asks for a thought.

_GEMMA = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if messages[0].role == 'system' else messages) %}"
    "{% if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('Gemma has no ' + m.role + ' turn here') }}{% endif %}"
    "<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
    "{{ ((system + '\n\n' if system and loop.first else '') + m.content) | trim }}"
    "<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_GEMMA4 = (
    "{{ bos_token }}{% set think = '<|think|>\n' if enable_thinking else '' %}"
    "{% if think and messages[0].role != 'system' %}<|turn>system\n{{ think }}<turn|>\n{% endif %}"
    "{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ think if loop.first and m.role == 'system' }}"
    "{% if loop.last and m.reasoning_content %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{{ m.content | trim }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
_LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# For a checkpoint with no template: the first whose marker is in the vocabulary. A Gemma that was
# given another format's markers still has its own, so that comes first.
_FALLBACKS = {
    "<|turn>": _GEMMA4,
    "<start_of_turn>": _GEMMA,
    "<|start_header_id|>": _LLAMA3,
    "<|im_start|>": _CHATML,
}


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template. In `render`, `prompt` is transformers' `add_generation_prompt`."""

    source: str
    special_tokens: tuple[tuple[str, str], ...]
    lacks_tools: bool = False  # Tools, calls and results are then written into the messages.
    thinking: bool = False

    def render(
        self, messages: Sequence[Message], prompt: bool, tools: list[Json] | None = None
    ) -> str:
        if self.lacks_tools:
            messages, tools = as_plain_turns(messages, tools), None
        variables = {
            "messages": [message.for_template() for message in messages],
            "add_generation_prompt": prompt,
            "tools": tools,
            "documents": None,
        }
        if self.thinking:  # Otherwise it is left to the template, as in transformers.
            variables["enable_thinking"] = True
        return sandbox.render(self.source, dict(self.special_tokens) | variables)


def template_of(tokenizer: Tokenizer, with_tools: bool = False) -> ChatTemplate:
    own = (with_tools and tokenizer.tool_template) or tokenizer.chat_template
    return ChatTemplate(own or _fallback(tokenizer), tuple(tokenizer.special_tokens.items()))


class Channel(NamedTuple):
    """The control tokens between which Gemma 4 writes a thought, apart from its answer."""

    opening: int
    closing: int


def channel_of(tokenizer: Tokenizer | None) -> Channel | None:
    if tokenizer is None:
        return None
    opening, closing = tokenizer.token_id("<|channel>"), tokenizer.token_id("<channel|>")
    return None if opening is None or closing is None else Channel(opening, closing)


def needed_channel(tokenizer: Tokenizer) -> Channel:
    if channel := channel_of(tokenizer):
        return channel
    raise GemmaJaxError(
        Option("thinking"),
        " needs a model like Gemma 4, whose vocabulary has a <|channel> to think in. Leave it out.",
    )


def open_thought(tokenizer: Tokenizer, channel: Channel, prompt: Sequence[int]) -> Sequence[int]:
    """The tokens of the thought that `prompt` leaves open, or none if it leaves none open."""
    for start in reversed(range(len(prompt))):
        if prompt[start] in tokenizer.control_ids:
            return prompt[start:] if prompt[start] == channel.opening else ()
    return ()


def can_think(tokenizer: Tokenizer, template: ChatTemplate) -> bool:
    return channel_of(tokenizer) is not None and "enable_thinking" in template.source


def template_for_thinking(tokenizer: Tokenizer, template: ChatTemplate) -> ChatTemplate:
    needed_channel(tokenizer)
    if not can_think(tokenizer, template):
        raise GemmaJaxError(
            Option("thinking"),
            " needs a chat template that reads enable_thinking, unlike this one. Leave it out.",
            sandbox.TEMPLATE_ADVICE,
        )
    return replace(template, thinking=True)


@functools.lru_cache(maxsize=8)
def template_for_tools(template: ChatTemplate) -> ChatTemplate:
    """`template`, with our own prompt for tools if it writes neither them nor their calls."""
    turns = [Message("user", tag(0)), Message("assistant", tag(1), (probe_call({}),))]
    try:
        lacks_tools = _PROBE_NAME not in template.render(turns, False, PROBE_TOOLS)
    except GemmaJaxError:
        lacks_tools = "tool" not in template.source
    return replace(template, lacks_tools=lacks_tools)


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with the template in use among its files, so that other programs use it too."""
    if tokenizer.chat_template:
        return tokenizer
    return Tokenizer(tokenizer.files() | {TEMPLATE: _fallback(tokenizer).encode()})


def _fallback(tokenizer: Tokenizer) -> str:
    for marker, template in _FALLBACKS.items():
        if tokenizer.token_id(marker) is not None:
            return template
    raise GemmaJaxError(
        f"This model has no chat template, and its vocabulary has no {' or '.join(_FALLBACKS)}. "
        "Give it a plain prompt.",
        sandbox.TEMPLATE_ADVICE,
    )


# A template says nothing about itself, so we learn what it does by rendering probes.

_TAG = f"{secrets.randbelow(10**18):018}"


def tag(number: int) -> str:
    """Text that no message has, to find in a template's output. No filter changes digits."""
    return f"{_TAG}{number:09}"


TAG_PATTERN = f"{_TAG}([0-9]{{9}})"

_PROBE_NAME = f"f{tag(3)}"
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_PROBE = {"name": _PROBE_NAME, "description": "Waits.", "parameters": _PARAMETERS}
PROBE_TOOLS: list[Json] = [{"type": "function", "function": _PROBE}]


def probe_call(arguments: Json) -> Json:
    function = {"name": _PROBE_NAME, "arguments": arguments}
    return {"id": "probecall", "type": "function", "function": function}


def common_words(one: str, other: str, word: re.Pattern[str]) -> str:
    """Their common prefix, in whole matches of `word`, so that it can't end inside a marker."""
    pairs = zip(word.findall(one), word.findall(other), strict=False)
    return "".join(same for same, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
