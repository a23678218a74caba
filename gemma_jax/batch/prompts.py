"""From a row or a line of text to the token ids that the model gets."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.data.fields import Fields, opened, turn
from gemma_jax.data.rows import (
    Continuation,
    Conversation,
    NoPromptError,
    Row,
    Segments,
    conversation_of,
    read_prompt,
    read_templated_prompt,
)
from gemma_jax.data.template import PromptTemplate
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.chat_template import render_prompt
from gemma_jax.text.literal import encode_with_literal
from gemma_jax.text.messages import read_messages

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


@dataclass(frozen=True, kw_only=True)
class Prompter:
    """Makes a prompt from a row, such as {"prompt": "Hello"}, as the command's flags say."""

    template: str | None = None
    chat: bool = False
    system: str | None = None  # Implies `chat`.
    escapes: bool = False  # For plain text. The fields of JSON and CSV rows are never changed.

    def __post_init__(self) -> None:
        _ = self.layout  # A template with no slot is refused before a model is loaded.

    @functools.cached_property
    def layout(self) -> PromptTemplate | None:
        return None if self.template is None else PromptTemplate(self.template)

    @property
    def _is_chat(self) -> bool:
        return self.chat or self.system is not None

    def prompt_of_text(self, text: str) -> Continuation:
        """The prompt for a line of a text file, or for the command's argument."""
        text = unescaped(text) if self.escapes else text
        if self.layout is None:
            return Continuation(text)
        filled, slots = self.layout.fill({"prompt": text})
        return Continuation(filled, literal=tuple(span for span, _ in slots))

    def read(self, row: Mapping[str, object]) -> tuple[Row, Fields]:
        """A row's prompt, and its fields, which know what is left unused."""
        if self.layout:
            return read_templated_prompt(self.layout, row, self._is_chat, self.system)
        fields = opened(row)
        if isinstance(fields.peek("prompt"), int | float):
            raise GemmaJaxError("Its prompt must be a string or a list of token ids, not a number.")
        try:
            return read_prompt(fields, self._is_chat, self.system), fields
        except NoPromptError as error:
            example = Option("template", "{question}")
            raise GemmaJaxError(
                error, " To use another field, name it in a template: ", example, "."
            ) from None

    def encode(
        self, model: Model, prompt: Row | str, options: GenerationOptions | None = None
    ) -> list[int]:
        """The prompt's ids. The options' tools take the place of a conversation's own."""
        tools, thinking = (options.tools, options.thinking) if options else (None, False)
        if isinstance(prompt, str):
            prompt = Continuation(prompt)
        if isinstance(prompt, Continuation):
            text = prompt.prompt or ""
            if self._is_chat:
                prompt = conversation_of(Fields({}), [turn("user", text)], self.system)
            elif tools or thinking or not prompt.literal:  # Tools and thinking imply a chat.
                return model.encode(text, tools, thinking)
            else:
                tokenizer = tokenizer_of(model, "A text prompt")
                return model.encode(encode_with_literal(tokenizer, text, prompt.literal))
        if isinstance(prompt, Conversation):
            return _encode_chat(model, prompt, tools or prompt.tools, thinking)
        if isinstance(prompt, Segments):
            prompt = prompt.tokens(model.encode, tokenizer_of(model, "A segment").encode_after)
        return model.encode(prompt.ids[: prompt.prompt_length or None])


def unescaped(text: str) -> str:
    r"""`text` with a newline, a tab and a backslash for each \n, \t and \\."""
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], text)


def _encode_chat(
    model: Model, conversation: Conversation, tools: object, thinking: bool
) -> list[int]:
    """A last answer is what training would learn, so it is left for the model to write."""
    messages = read_messages(conversation.messages)
    if messages and messages[-1].role == "assistant":
        messages = messages[:-1]
    return model.encode(render_prompt(tokenizer_of(model, "A chat"), messages, tools, thinking))
