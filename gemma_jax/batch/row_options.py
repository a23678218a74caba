"""The generation options that a row of a batch file sets for itself, such as `max_tokens`."""

import json
import re

from gemma_jax.api.options import GenerationOptions
from gemma_jax.data.fields import Fields, decoded, is_empty
from gemma_jax.data.rows import Conversation, Row
from gemma_jax.errors import GemmaJaxError
from gemma_jax.option_table import OptionSpec

_SPECS = GenerationOptions.specs()
_OPTION_OF = {name: name for name in _SPECS} | dict(GenerationOptions.RENAMED)
# A file never names a model to load, and a column called n is more often a row's number.
_OPTION_OF = {
    name: option for name, option in _OPTION_OF.items() if option != "draft" and name != "n"
}
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d\d?\s*")  # With three digits, it may mark thousands.
_THOUSANDS_POINT = re.compile(r"\s*[1-9]\d{0,2}\.\d{3}\s*")


def option_fields(fields: Fields) -> list[str]:
    """The unused fields that have an option's name."""
    return [name for name in fields.unused() if name in _OPTION_OF]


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
        option, cell = _OPTION_OF[name], fields.peek(name)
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
    """Words under such a name as "seed", or a quiz's choices in any form but a list, like ARC's."""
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
