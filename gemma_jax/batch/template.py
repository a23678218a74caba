"""`--template`: a text whose slots are filled from a row's fields."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemma_jax.data.fields import is_empty
from gemma_jax.data.names import key
from gemma_jax.errors import GemmaJaxError, Option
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
