"""The rule for the settings in a checkpoint's files: each is understood, or refused by name."""

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import UnionType
from typing import Any, NamedTuple

from gemma_jax.checkpoints.files import BadValueError
from gemma_jax.errors import GemmaJaxError

# Keys that only say who wrote the file.
_NOTE = re.compile(r"^_(commit_hash|name_or_path|comment)$|._version$|^unsloth_")
_JSON_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Expected(NamedTuple):
    """What a value must be: in words, and as a test."""

    words: str
    fits: Callable[[Any], bool]

    def listed(self, words: str) -> "Expected":
        return Expected(words, lambda v: isinstance(v, list) and all(map(self.fits, v)))

    def or_else(self, other: "Expected") -> "Expected":
        return Expected(f"{self.words} or {other.words}", lambda v: self.fits(v) or other.fits(v))


FLAG = Expected("true or false", lambda v: v in (True, False))
TEXT = Expected("text", lambda v: isinstance(v, str))
OBJECT = Expected("an object", lambda v: isinstance(v, dict))
INTEGER = Expected("a whole number", lambda v: type(v) is int)
COUNT = Expected("a whole number of at least 0", lambda v: INTEGER.fits(v) and v >= 0)
SIZE = Expected("a whole number of at least 1", lambda v: INTEGER.fits(v) and v >= 1)
NUMBER = Expected("a number", lambda v: type(v) in (int, float) and abs(v) <= sys.float_info.max)
POSITIVE = Expected("a number above 0", lambda v: NUMBER.fits(v) and v > 0)
TOKEN_ID = Expected("a token id", COUNT.fits)
TOKEN_IDS = TOKEN_ID.listed("a list of token ids")


def check_values(fields: Mapping[str, Any], expected: Mapping[str, Expected]) -> None:
    """Of those that are there and not null. Call it under `parsing`."""
    for key, (words, fits) in expected.items():
        value = fields.get(key)
        if value is not None and not fits(value):
            raise BadValueError(f"{key} must be {words}, not {value!r:.100}. Mend it.")


@contextlib.contextmanager
def named_by(keys: Mapping[str, str]) -> Iterator[None]:
    """Restate a refusal of a config in a file's own words. `keys` has its key for each field."""
    try:
        yield
    except GemmaJaxError as error:
        raise BadValueError(*(keys.get(part, part) for part in error.args)) from None


def check_settings(
    where: object,
    settings: Mapping[str, Any],
    read: Mapping[str, type | UnionType],
    harmless: Collection[str],
    way: str,
) -> None:
    """`read` has the type of each key that we act on. `harmless` ones can't change the weights.

    Any other key must be switched off, since libraries write even the options that weren't used.
    """
    for key, value in settings.items():
        if value is None or key in harmless:
            continue
        if key in read:
            check_type(where, key, value, read[key])
        elif not _is_off(value) and not _NOTE.search(key):
            raise GemmaJaxError(
                f"{where} sets {key!s:.100} to {value!r:.100}, which gemma-jax doesn't implement "
                f"and which could change the result. {way} If it is only a note, remove it."
            )


def check_type(where: object, key: str, value: object, wanted: type | UnionType) -> None:
    types = wanted.__args__ if isinstance(wanted, UnionType) else (wanted,)
    if type(value) not in types:
        names = " or ".join(_JSON_NAMES[each] for each in types)
        raise GemmaJaxError(f"{key} in {where} must be {names}, not {value!r:.100}. Mend it.")


def _is_off(value: object) -> bool:
    return value is False or value in ("", [], {})
