"""Standard output and standard error. Nothing from a model or a file may control a terminal."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import jax

from gemma_jax.progress import printable


def note(message: str) -> None:
    """Tell the user something that isn't the command's result."""
    print(printable(message), file=sys.stderr, flush=True)


class _Terminal:
    """A stream that passes on only printable text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _private_stdout() -> Iterator[TextIO]:
    """Standard output for us alone. What native code writes there goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as ours:
        os.dup2(2, 1)
        try:
            yield ours
        finally:
            os.dup2(ours.fileno(), 1)


@contextlib.contextmanager
def guarded(silent: bool) -> Iterator[None]:
    """While a verb runs: a terminal gets printable text, and a pipe the exact text in UTF-8."""
    out: Any = sys.stdout
    if isinstance(out, io.TextIOWrapper):
        out.reconfigure(encoding=None if out.isatty() else "utf-8", errors="backslashreplace")
    with contextlib.ExitStack() as stack:
        if jax.distributed.is_initialized():  # Gloo, which joins CPUs, announces each connection.
            out = stack.enter_context(_private_stdout())
        if silent:
            out = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
            stack.enter_context(contextlib.redirect_stderr(out))
        if out.isatty():
            out = _Terminal(out)
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        yield
