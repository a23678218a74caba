"""Detect a file's format from its first bytes, and read and validate JSON config files."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gemma_jax.errors import GemmaJaxError

MAX_JSON_BYTES = 32 << 20

_KINDS = {b"GGUF": "gguf", b"PK\x03\x04": "torch"}
_NOT_WEIGHTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"<!doctype html": "is a web page. Download the file itself, not the page that links to it",
    b"<html": "is a web page. Download the file itself, not the page that links to it",
    b"\x80\x02\x8a\nl\xfc\x9cf\xf9 j\xa8p\x19": (
        "is in the format of PyTorch before 1.6. Save it again with a newer torch.save"
    ),
}

# Keys that only say who wrote the file.
_NOTE = re.compile(r"^_(commit_hash|name_or_path|comment)$|._version$|^unsloth_")


class BadValueError(GemmaJaxError):
    """A value in a file is wrong. `parsing`, which knows the file, adds its name."""


def first_bytes(path: Path, count: int) -> bytes:
    if not path.is_file():
        raise GemmaJaxError(f"{path} is missing. Download or copy the checkpoint again.")
    try:
        with path.open("rb") as file:
            start = file.read(count)
    except OSError as error:
        raise GemmaJaxError(f"Can't read {path}: {error.strerror}.") from error
    if not start:
        raise GemmaJaxError(f"{path} is empty. Download or copy it again.")
    for magic, problem in _NOT_WEIGHTS.items():
        if start[:64].lower().startswith(magic):
            raise GemmaJaxError(f"{path} {problem}.")
    return start


def file_kind(path: Path) -> str:
    """One of "gguf", "torch", "safetensors", "json" and "unknown"."""
    start = first_bytes(path, 64)
    if start[:4] in _KINDS:
        return _KINDS[start[:4]]
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return "json" if start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] == b"{" else "unknown"


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise GemmaJaxError(f"Can't read {folder}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8, -16 or -32, with or without a BOM."""
    text = first_bytes(path, MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise GemmaJaxError(f"{path} is over {MAX_JSON_BYTES >> 20} MB: too large for a config.")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GemmaJaxError(f"{path} is not valid JSON: {error}. Fix or replace it.") from error
    if not isinstance(fields, dict):
        raise GemmaJaxError(f"{path} should hold a JSON object, not a {type(fields).__name__}.")
    return fields


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() or path.is_symlink() else {}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def parsing(what: object) -> Iterator[None]:
    """Any field of a file may be absent or of any type: report that as the file's fault."""
    try:
        yield
    except BadValueError as error:
        raise GemmaJaxError(f"{what}: ", *error.args) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise GemmaJaxError(
            f"{what} is damaged or malformed ({type(error).__name__}: {str(error)[:300]}). "
            "Download or save it again."
        ) from error


class Expected(NamedTuple):
    """What a value must be: in words, and as a test."""

    words: str
    fits: Callable[[Any], bool]

    def check(self, name: str, value: object) -> None:
        """Refuse a value that doesn't fit. Call it under `parsing`."""
        if not self.fits(value):
            raise BadValueError(f"{name} must be {self.words}, not {value!r:.100}. Fix it.")

    def listed(self, words: str) -> "Expected":
        return Expected(words, lambda v: isinstance(v, list) and all(map(self.fits, v)))

    def or_else(self, other: "Expected") -> "Expected":
        return Expected(f"{self.words} or {other.words}", lambda v: self.fits(v) or other.fits(v))


BOOLEAN = Expected("true or false", lambda v: isinstance(v, bool))
FLAG = Expected("true or false", lambda v: v in (True, False))  # It also takes 1 and 0.
LIST = Expected("a list", lambda v: isinstance(v, list))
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
    """Validate the fields that are present and not null. Call it under `parsing`."""
    for key, kind in expected.items():
        if fields.get(key) is not None:
            kind.check(key, fields[key])


@contextlib.contextmanager
def named_by(keys: Mapping[str, str]) -> Iterator[None]:
    """Reword a config's error with the file's own keys. `keys` maps our field names to them."""
    try:
        yield
    except GemmaJaxError as error:
        raise BadValueError(*(keys.get(part, part) for part in error.args)) from None


def check_settings(
    where: object,
    settings: Mapping[str, Any],
    read: Mapping[str, Expected],
    harmless: Collection[str],
    hint: str,
) -> None:
    """Refuse any setting that could change the result and that we don't implement.

    `read` has the type of each key that we act on, and `harmless` keys can't change the weights.
    Any other key must be switched off, since libraries write even the options that weren't used.
    """
    with parsing(where):
        check_values(settings, read)
    for key, value in settings.items():
        is_off = value is False or value in (None, "", [], {})
        if not (key in read or key in harmless or is_off or _NOTE.search(key)):
            raise GemmaJaxError(
                f"{where} sets {key!s:.100} to {value!r:.100}, which gemma-jax doesn't implement "
                f"and which could change the result. {hint} If it is only a note, remove it."
            )
