"""What a file is, by its first bytes, and the small JSON files that lie beside weights."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
    for mark, problem in _NOT_WEIGHTS.items():
        if start[:64].lower().startswith(mark):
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
        raise GemmaJaxError(f"{path} is not valid JSON: {error}. Mend or replace it.") from error
    if not isinstance(fields, dict):
        raise GemmaJaxError(f"{path} should hold a JSON object, not a {type(fields).__name__}.")
    return fields


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() or path.is_symlink() else {}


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
