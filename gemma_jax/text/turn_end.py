"""How a template ends the assistant's turn, read from its rendering of a short conversation."""

import functools
import itertools
import re
from dataclasses import dataclass

from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.messages import Message
from gemma_jax.text.template import PROBE_TOOLS, ChatTemplate, common_prefix, tag
from gemma_jax.text.tokenizer import Tokenizer

_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_MARKER_OR_CHARACTER = re.compile(f"{_MARKER.pattern}|.", re.DOTALL)


@dataclass(frozen=True)
class TurnEnd:
    """Tokens, or else a text. It has neither if the template renders no plain conversation."""

    ids: tuple[int, ...] = ()
    text: str = ""
    opens_next: bool = False  # Nothing closes an answer, so this is how the user's turn begins.


def turn_end(tokenizer: Tokenizer, template: ChatTemplate, legacy: bool = False) -> TurnEnd:
    """With `legacy`, as a training run that 0.2.0 stopped had it."""
    _, last, between = _around_an_answer(template)
    # Llama 2's has a space before its token. A few end the last turn with a token of its own.
    tokens = [_leading_token(tokenizer, after.lstrip()) for after in (last, between)]
    shared = common_prefix(last, between) if legacy else shared_whole_markers(last, between)
    closing = tokenizer.control_pattern.split(shared)[0].rstrip()
    if closing and tokens[0] is None:
        return TurnEnd(text=closing)
    ids = tuple(dict.fromkeys(token for token in tokens if token is not None))
    if tokens[1] is None and between.strip():
        return TurnEnd(ids, between.rstrip(), opens_next=True)
    return TurnEnd(ids)


def shared_whole_markers(one: str, other: str) -> str:
    """Their common prefix, which never ends inside a marker: <eos> and <|im_start|> share none."""
    pairs = zip(*map(_MARKER_OR_CHARACTER.findall, (one, other)), strict=False)
    return "".join(piece for piece, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))


def space_before_answer(template: ChatTemplate) -> str:
    """What the template writes between its generation prompt and an answer, if that is blank."""
    before, _, _ = _around_an_answer(template)
    return before if before.isspace() else ""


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
