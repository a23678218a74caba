"""A prompt template, such as "Translate: {sentence}", and filling it with a row's fields."""

import json
import re
from collections.abc import Mapping

from gemma_jax.data.record import is_empty, key
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.tokenizer import Span

# {{a}} is the text {a}. A name has no quote, so JSON in a template is left alone.
_BRACES = re.compile(r'\{\{(?P<text>[^{}"\n]+)\}\}|\{(?P<name>[^{}"\n]+)\}')
WORD = re.compile(r"[^\W\d]\w*")
_WORDS = re.compile(r"[^\W\d]\w*([ .-]\w+)*")


class PromptTemplate:
    """Words in braces must be filled. Any other name is a slot only if a field has that name."""

    def __init__(self, text: str) -> None:
        names = [match["name"] for match in _BRACES.finditer(text) if match["name"]]
        if text.count("{}") == 1 and not any(map(WORD.fullmatch, names)):
            text = text.replace("{}", "{prompt}")
            names.append("prompt")
        if not names:
            raise _no_slot()
        self._text = text
        self._required = {key(name) for name in names if WORD.fullmatch(name)}
        self.slots = {key(name) for name in names}

    def fill(self, row: Mapping[str, object]) -> tuple[str, list[tuple[Span, str]]]:
        """The filled text, and for each slot its span there and the name of its field."""
        spellings = self._spellings(row)
        text, copied = "", 0
        slots: list[tuple[Span, str]] = []
        for match in _BRACES.finditer(self._text):
            text += self._text[copied : match.start()]
            copied = match.end()
            if inner := match["text"]:
                is_escape = re.fullmatch(r"\w+", inner) or key(inner) in spellings
                text += f"{{{inner}}}" if is_escape or self._must_be_filled(inner) else match[0]
            elif field := _field_for(match["name"], spellings.get(key(match["name"]), []), row):
                value = _as_text(row[field])
                span = (len(text), len(text) + len(value))
                slots.append((span, field))
                text += value
            elif self._must_be_filled(match["name"]):
                raise _unfilled(match["name"])
            else:
                text += match[0]
        if not slots:
            raise _no_slot()
        return text + self._text[copied:], slots

    def _spellings(self, row: Mapping[str, object]) -> dict[str, list[str]]:
        """For each slot that the row can fill, the names of the fields that fit it."""
        spellings: dict[str, list[str]] = {}
        for name in row:
            spellings.setdefault(key(name), []).append(name)
        if prompt := spellings.get("prompt") or spellings.get("text"):
            # A lone prompt fills a lone slot of any name.
            is_lone = len(self._required) == len(row) == 1
            spellings.setdefault(min(self._required) if is_lone else "prompt", prompt)
        return spellings

    def _must_be_filled(self, name: str) -> bool:
        """A misspelled {Question Text} must not reach the model in place of the question."""
        return bool(_WORDS.fullmatch(name))


def _field_for(slot: str, spellings: list[str], row: Mapping[str, object]) -> str | None:
    if slot in spellings:
        return slot
    if any(row[name] != row[spellings[0]] for name in spellings[1:]):
        both = " and ".join(map(repr, spellings))
        raise GemmaJaxError(f"{both} both fit the template's slot {{{slot}}}. Keep one of them.")
    return spellings[0] if spellings else None


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value) and not isinstance(value, list | dict):
        return ""
    return json.dumps(value, ensure_ascii=False)


def _unfilled(slot: str) -> GemmaJaxError:
    return GemmaJaxError(
        f"Nothing fills the template's slot {{{slot}}}. A slot is {{prompt}}, or a field in a "
        f"file of prompts; write {{{{{slot}}}}} to keep it as text."
    )


def _no_slot() -> GemmaJaxError:
    return GemmaJaxError(
        Option("template"), " has no slot. Put {prompt}, or a field's name, where the text goes."
    )
