"""Keeps a control token's name as plain text where it is part of a user's data.

Otherwise a message with "<end_of_turn>" in it could end its own turn. The name is escaped before a
template is rendered, and `encode_rendered` then encodes it as ordinary characters.
"""

import re
from collections.abc import Sequence
from typing import Any

from gemma_jax.text.tokenizer import Tokenizer

Span = tuple[int, int]  # A start and an end.

# Unicode sets U+FDD0 aside for a program's own use. An escape is a token's id between two of them.
_MARK = "\ufdd0"
_ESCAPE = re.compile(f"{_MARK}([0-9]{{0,9}}){_MARK}")


def escaped(tokenizer: Tokenizer, value: Any, keep_tokens: bool = False) -> Any:
    """`value` with the control tokens escaped in each of its strings, unless `keep_tokens`."""

    def escape(item: Any) -> Any:
        return escaped(tokenizer, item, keep_tokens)

    if isinstance(value, dict):
        return {escape(key): escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(escape, value))
    if not isinstance(value, str):
        return value
    text = value.replace(_MARK, 2 * _MARK)
    if keep_tokens:
        return text
    return tokenizer.control_pattern.sub(
        lambda name: f"{_MARK}{tokenizer.token_id(name[0])}{_MARK}", text
    )


def encode_rendered(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode in one piece, apart from each stretch between control tokens that has an escape."""
    if _MARK not in text:
        return tokenizer.encode(text)
    ids, pending = [], ""
    for part in tokenizer.control_pattern.split(text):
        if _MARK in part:
            original = _ESCAPE.sub(lambda m: tokenizer.piece(int(m[1])) if m[1] else _MARK, part)
            ids += tokenizer.encode(pending) + tokenizer.encode_literal(original)
            pending = ""
        else:
            pending += part
    return ids + tokenizer.encode(pending)


def encode_with_literal(tokenizer: Tokenizer, text: str, literal: Sequence[Span]) -> list[int]:
    """As `encode_prompt`, but a control token's name stays text if it overlaps a `literal` span."""
    rendered, copied = "", 0
    for name in tokenizer.control_pattern.finditer(text) if literal else ():
        if any(start < name.end() and name.start() < end for start, end in literal):
            rendered += escaped(tokenizer, text[copied : name.start()], keep_tokens=True)
            rendered += escaped(tokenizer, name[0])
            copied = name.end()
    if not copied:
        return tokenizer.encode_prompt(text)
    rendered += escaped(tokenizer, text[copied:], keep_tokens=True)
    ids = encode_rendered(tokenizer, rendered)
    return ids if ids[0] == tokenizer.bos_id else tokenizer.encode_prompt("") + ids
