"""What a row asks for: the token ids of its prompt, and options of its own such as `max_tokens`."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.data.record import Fields, decoded, fields_of, is_empty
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
from gemma_jax.option_table import OptionSpec
from gemma_jax.text.chat_template import render_prompt
from gemma_jax.text.messages import read_messages, turn
from gemma_jax.text.tokenizer import encode_with_literal

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}

_SPECS = GenerationOptions.specs()
_NAMES = {name: name for name in _SPECS} | dict(GenerationOptions.RENAMED)
# A file never names a model to load, and a column called n is more often a row's number.
OPTION_OF = {name: option for name, option in _NAMES.items() if option != "draft" and name != "n"}
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d\d?\s*")  # With three digits, it may mark thousands.
_THOUSANDS_POINT = re.compile(r"\s*[1-9]\d{0,2}\.\d{3}\s*")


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
        fields = fields_of(row)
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
            messages = read_messages(prompt.messages)
            if messages and messages[-1].role == "assistant":
                messages = messages[:-1]  # Training would learn it, so the model writes its own.
            tokenizer = tokenizer_of(model, "A chat")
            return model.encode(render_prompt(tokenizer, messages, tools or prompt.tools, thinking))
        if isinstance(prompt, Segments):
            prompt = prompt.tokens(model.encode, tokenizer_of(model, "A segment").encode_after)
        return model.encode(prompt.ids[: prompt.prompt_length or None])


def unescaped(text: str) -> str:
    r"""`text` with a newline, a tab and a backslash for each \n, \t and \\."""
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], text)


def read_options(
    prompt: Row, fields: Fields, names: list[str], strict: bool
) -> tuple[dict[str, object], list[str]]:
    """The options that a row sets by the fields in `names`, and the fields that did set one.

    `strict` is for a table whose columns are all meant as options, so a bad cell is an error.
    """
    values: dict[str, object] = {}
    sources: dict[str, str] = {}
    if isinstance(prompt, Conversation) and prompt.tools:
        values["tools"], sources["tools"] = prompt.tools, "tools"
    for name in names:
        option, cell = OPTION_OF[name], fields.peek(name)
        spec = _SPECS[option]
        text = cell if isinstance(cell, str) else ""
        if strict and spec.kind is float and _DECIMAL_COMMA.fullmatch(text):
            cell = text.replace(",", ".")
        if strict and spec.kind is int and _THOUSANDS_POINT.fullmatch(text):
            raise GemmaJaxError(
                f"Its {name}, {cell!r}, can be read in two ways. Write it with no point."
            )
        value = _from_cell(cell, spec)
        if not strict and _is_data(name, value, spec):
            continue
        fields.take(name)
        if value is None:
            continue
        if values.setdefault(option, value) != value:
            raise GemmaJaxError(f"It has both {sources[option]} and {name}. Keep one of them.")
        sources[option] = name
    return values, list(sources.values())


def _is_data(name: str, value: object, spec: OptionSpec) -> bool:
    """Whether it is no option, like words under "seed" or a quiz's choices that aren't a list."""
    if name == "choices":
        return not isinstance(value, list)
    return isinstance(value, str) and spec.kind in (int, float, bool)


def _from_cell(value: object, spec: OptionSpec) -> object:
    """None if the cell says that it has no value."""
    if spec.kind is object:
        return decoded(value)
    if spec.kind is str:
        return value
    if isinstance(value, str):
        value = _parsed(value.strip())
    if is_empty(value):
        return None
    if spec.kind is int and isinstance(value, float) and value.is_integer():
        return int(value)  # pandas makes floats of a column that has an empty cell.
    if spec.kind is bool and value in (0, 1):
        return bool(value)
    return value


def _parsed(text: str) -> object:
    """Spreadsheets also write TRUE, .5, and with a decimal comma 0,5."""
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        pass
    try:
        return float(text.replace("0,", "0.", 1) if text.startswith("0,") else text)
    except ValueError:
        return text
