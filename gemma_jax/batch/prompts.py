"""From a row's fields to the token ids that the model gets: escapes, `--template` and chat."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.data.fields import Fields, is_empty, opened, turn
from gemma_jax.data.record import key
from gemma_jax.data.rows import (
    Continuation,
    Conversation,
    NoPromptError,
    Row,
    Segments,
    conversation_of,
    read_prompt,
)
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.assistant_spans import encode_with_literal
from gemma_jax.text.chat_template import render_prompt
from gemma_jax.text.messages import read_messages
from gemma_jax.text.tokenizer import Tokenizer

# {{a}} is the text {a}. With no quote in a name, JSON in a template is left alone.
_BRACES = re.compile(r'\{\{(?P<text>[^{}"\n]+)\}\}|\{(?P<name>[^{}"\n]+)\}')
_WORD = re.compile(r"[^\W\d]\w*")
_WORDS = re.compile(r"[^\W\d]\w*([ .-]\w+)+")


@dataclass(frozen=True)
class Filled:
    """A template with a row's fields in it."""

    text: str
    spans: list[tuple[int, int]]  # The start and end of each field in the text.

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        """With BOS. Only the names of control tokens that the template itself has are tokens."""
        names = list(tokenizer.control_pattern.finditer(self.text))
        markers = [name for name in names if not self._touches_a_field(name)]
        if len(markers) == len(names):
            return tokenizer.encode_prompt(self.text)
        ids, start = [], 0
        for marker in markers:
            ids += tokenizer.encode_literal(self.text[start : marker.start()])
            ids.append(tokenizer.vocabulary.controls[marker[0]])
            start = marker.end()
        ids += tokenizer.encode_literal(self.text[start:])
        if tokenizer.bos_id is None or ids[0] == tokenizer.bos_id:
            return ids
        return [tokenizer.bos_id, *ids]

    def _touches_a_field(self, name: re.Match[str]) -> bool:
        return any(start < name.end() and name.start() < end for start, end in self.spans)


class PromptTemplate:
    """Words in braces must be filled. Any other name is a slot where a field has that name."""

    def __init__(self, text: str, legacy: bool = False) -> None:
        self._legacy = legacy
        found = [match["name"] for match in _BRACES.finditer(text) if match["name"]]
        if text.count("{}") == 1 and not any(map(_WORD.fullmatch, found)):
            text = text.replace("{}", "{prompt}")
            found.append("prompt")
        if not found:
            raise self._no_slot()
        self._text = text
        self._required = {key(name) for name in found if _WORD.fullmatch(name)}
        self.slots = {key(name) for name in found}

    def fill(self, given: Mapping[str, Any]) -> tuple[Filled, set[str]]:
        """The text, and the names of the fields that went into it."""
        spellings: dict[str, list[str]] = {}
        for name in given:
            spellings.setdefault(key(name), []).append(name)
        own = next((name for name in ("prompt", "text") if name in spellings), None)
        if own:
            # A lone prompt fills a lone slot of any name.
            lone = len(self._required) == len(given) == 1
            spellings.setdefault(min(self._required) if lone else "prompt", spellings[own])
        used: set[str] = set()
        text, spans, copied = "", [], 0
        for match in _BRACES.finditer(self._text):
            text += self._text[copied : match.start()]
            copied = match.end()
            if inner := match["text"]:
                escaped = re.fullmatch(r"\w+", inner) or key(inner) in spellings
                text += f"{{{inner}}}" if escaped or self._is_slot(inner) else match[0]
            elif field := _field_for(match["name"], spellings.get(key(match["name"]), []), given):
                used.add(field)
                value = _as_text(given[field])
                spans.append((len(text), len(text) + len(value)))
                text += value
            elif self._is_slot(match["name"]):
                raise self._unfilled(match["name"])
            else:
                text += match[0]
        if not used:
            raise self._no_slot()
        return Filled(text + self._text[copied:], spans), used

    def _is_slot(self, name: str) -> bool:
        """A misspelled {Question Text} must not reach the model in place of the question."""
        return bool(_WORD.fullmatch(name) or (not self._legacy and _WORDS.fullmatch(name)))

    @staticmethod
    def _unfilled(slot: str) -> GemmaJaxError:
        return GemmaJaxError(
            f"Nothing fills the template's slot {{{slot}}}. A slot is {{prompt}}, or a field in a "
            f"file of prompts; write {{{{{slot}}}}} to keep it as text."
        )

    @staticmethod
    def _no_slot() -> GemmaJaxError:
        return GemmaJaxError(
            Option("template"),
            " has no slot. Put {prompt}, or a field's name, where the text goes.",
        )


def _field_for(slot: str, spellings: list[str], given: Mapping[str, Any]) -> str | None:
    if slot in spellings:
        return slot
    if any(given[name] != given[spellings[0]] for name in spellings[1:]):
        both = " and ".join(map(repr, spellings))
        raise GemmaJaxError(f"{both} both fit the template's slot {{{slot}}}. Keep one of them.")
    return spellings[0] if spellings else None


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value) and not isinstance(value, list | dict):
        return ""
    return json.dumps(value, ensure_ascii=False)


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
        return conversation_of(fields, [turn("user", filled.text)], self.system), fields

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
            prompt = conversation_of(Fields({}), [turn("user", prompt)], self.system)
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
