"""The grammar of a reply that may call tools, in llguidance's Lark."""

import functools
import json
import re
from collections.abc import Iterable

from gemma_jax.text.call_arguments import ANY_TEXT, Rules, arguments_rule
from gemma_jax.text.call_format import CALL_ID, CALL_ID_PATTERN, CONTROL, CallFormat
from gemma_jax.text.grammar import quoted
from gemma_jax.text.tools import Callables


def calls_grammar(form: CallFormat, callables: Callables, free: Iterable[int] | None) -> str:
    """Calls of the functions in `callables`, if it has any.

    `free` are the control tokens that text may have, before the calls or in place of them. With
    None, there is no text.
    """
    trigger = form.marker or form.opening
    more = ""
    if callables.several and form.separator is not None:
        more = f"({_literal(form.separator)} call)*"
    calls = f"{_literal(form.opening.removeprefix(trigger))} call {more} {_literal(form.last)}"
    rules: list[str] = []
    if free is None:
        start = f"{_literal(trigger)} {calls}"
    else:
        start = _text_then(form, calls if callables.schemas else None, sorted(free), rules)
    if callables.schemas:
        rules.append(_call_rules(form, json.dumps(callables.schemas), callables.strict))
    return "\n".join([f"start: {start}", *rules])


@functools.lru_cache(maxsize=8)  # An agent sends the same tools with every request.
def _call_rules(form: CallFormat, schemas_json: str, strict: frozenset[str]) -> str:
    rules = Rules()
    choices = []
    for name, schema in json.loads(schemas_json).items():
        arguments = arguments_rule(schema, form.quote, name in strict, rules)
        choices.append(f"{_literal(name + form.middle)} {arguments}")
    return "\n".join([f"call: ({' | '.join(choices)}) {_literal(form.closing)}", *rules.lines])


def _text_then(form: CallFormat, calls: str | None, free: list[int], rules: list[str]) -> str:
    """Text can't hold what opens a call, so that `CallReader` finds just the calls."""
    trigger = form.marker or form.opening
    if CONTROL.fullmatch(trigger):
        rules.append(f"TEXT: {ANY_TEXT}")
        opened = f"TEXT {_literal(trigger)}"
    else:
        before = ANY_TEXT if form.marker else r"/[ \n]*/"
        plain, *rest = re.split(f"(?=[\ud800{CALL_ID}])", trigger, maxsplit=1)
        rules.append(f"TEXT: {ANY_TEXT} & ~({before} {quoted(plain)} {ANY_TEXT})")
        rules.append(f"OPENED: {'TEXT' if form.marker else before} {quoted(plain)}")
        opened = f"OPENED {_literal(''.join(rest))}"
    ending = f"(TEXT | {opened} {calls})" if calls else "TEXT"
    if not free or form.marker is None:
        return ending
    return f"(TEXT <[{','.join(map(str, free))}]>)* {ending}"


def _literal(text: str) -> str:
    symbols = []
    for part in filter(None, re.split(f"(\ud800[0-9]+\ud801|{CALL_ID})", text)):
        if token := CONTROL.fullmatch(part):
            symbols.append(f"<[{token[1]}]>")
        else:
            symbols.append(f"/{CALL_ID_PATTERN}/" if part == CALL_ID else quoted(part))
    return " ".join(symbols)
