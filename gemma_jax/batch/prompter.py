"""From a row's fields to the ids that the model gets: escapes, templates and chat."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.batch.template import Filled, PromptTemplate
from gemma_jax.data import turns
from gemma_jax.data.fields import Fields, is_empty
from gemma_jax.data.marked import Segments
from gemma_jax.data.requests import opened
from gemma_jax.data.rows import (
    Continuation,
    Conversation,
    NoPromptError,
    Row,
    conversation_of,
    read_prompt,
)
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.answers import encode_with_literal
from gemma_jax.text.chat_template import render_prompt
from gemma_jax.text.messages import read_messages

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_parsed = functools.lru_cache(maxsize=1)(PromptTemplate)


def unescaped(text: str) -> str:
    r"""`text` with a newline, a tab and a backslash for each \n, \t and \\."""
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], text)


@dataclass(frozen=True, kw_only=True)
class Prompter:
    """Makes a prompt of a row, such as {"prompt": "Hello"}."""

    template: str | None = None
    chat: bool = False
    system: str | None = None  # Implies `chat`.
    escapes: bool = False  # For plain text. The fields of JSON and CSV rows are never changed.
    legacy: bool = False  # As in 0.1.0 and 0.2.0, a control token's name in a field is that token.

    def __post_init__(self) -> None:
        _ = self.layout  # One with no slot is refused before a model is loaded.

    @property
    def layout(self) -> PromptTemplate | None:
        return None if self.template is None else _parsed(self.template, self.legacy)

    @property
    def _is_chat(self) -> bool:
        return self.chat or self.system is not None

    def prompt_of_text(self, text: str) -> Filled | str:
        text = unescaped(text) if self.escapes else text
        return self.layout.fill({"prompt": text})[0] if self.layout else text

    def read(self, given: Mapping[str, Any]) -> tuple[Row | Filled, Fields]:
        """A row's prompt, and its fields, which know what is left unused."""
        if self.layout:
            return self._read_with_template(self.layout, given)
        fields = opened(given)
        if isinstance(fields.peek("prompt"), int | float):
            raise GemmaJaxError("Its prompt must be a string or a list of token ids, not a number.")
        try:
            return read_prompt(fields, self._is_chat, self.system), fields
        except NoPromptError as error:
            example = Option("template", "{question}")
            raise GemmaJaxError(
                error, " To use another field, name it in a template: ", example, "."
            ) from None

    def _read_with_template(
        self, layout: PromptTemplate, given: Mapping[str, Any]
    ) -> tuple[Row | Filled, Fields]:
        filled, used = layout.fill(given)
        if all(is_empty(given[name]) for name in used):
            raise GemmaJaxError(f"It has no prompt: {', '.join(sorted(used))} is empty.")
        fields = Fields({name: value for name, value in given.items() if name not in used})
        if not self._is_chat:
            return filled, fields
        return conversation_of(fields, [turns.turn("user", filled.text)], self.system), fields

    def encode(
        self, model: Model, prompt: Row | Filled | str, options: GenerationOptions | None = None
    ) -> list[int]:
        """The options' tools take the place of a conversation's own."""
        tools, thinking = (options.tools, options.thinking) if options else (None, False)
        # A chat's template keeps all of a message as text, and tools and thinking imply a chat.
        is_layout = not (self._is_chat or tools or thinking or self.legacy)
        if isinstance(prompt, Filled):
            if is_layout:
                return model.encode(prompt.encode(tokenizer_of(model, "A template")))
            prompt = prompt.text
        if isinstance(prompt, str):
            if not self._is_chat:
                return model.encode(prompt, tools, thinking)
            prompt = conversation_of(Fields({}), [turns.turn("user", prompt)], self.system)
        if isinstance(prompt, Continuation):
            text = prompt.prompt or ""
            if is_layout and prompt.literal:
                tokenizer = tokenizer_of(model, "A text prompt")
                return model.encode(encode_with_literal(tokenizer, text, prompt.literal))
            return model.encode(text, tools, thinking)
        if isinstance(prompt, Conversation):
            return _encode_chat(model, prompt, tools or prompt.tools, thinking)
        if isinstance(prompt, Segments):
            prompt = prompt.tokens(model.encode, tokenizer_of(model, "A segment").encode_after)
        return model.encode(prompt.ids[: prompt.prompt_length or None])


def _encode_chat(
    model: Model, conversation: Conversation, tools: object, thinking: bool
) -> list[int]:
    """A last answer is what training would learn, so the model is asked for it."""
    messages = read_messages(conversation.messages)
    if messages and messages[-1].role == "assistant":
        messages = messages[:-1]
    return model.encode(render_prompt(tokenizer_of(model, "A chat"), messages, tools, thinking))
