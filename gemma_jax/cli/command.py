"""Reads a command line, runs its verb, and turns a user's error into one message.

Nothing that a verb prints from a model or a file may control a terminal.
"""

import argparse
import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

import jax

from gemma_jax import __version__
from gemma_jax.cli import flags
from gemma_jax.devices import compile_cache
from gemma_jax.errors import GemmaJaxError
from gemma_jax.progress import announce_compiling, note, printable

VERBS = (
    "generate",
    "chat",
    "serve",
    "embed",
    "info",
    "check",
    "convert",
    "verify",
    "bench",
    "plan",
    "finetune",
)

_ABOUT = "Gemma in pure-functional JAX: sample, convert, verify and fine-tune."
_PIPE_CLOSED = 141  # What a shell reports for SIGPIPE.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"{self.prog}: error: {message}. See `{self.prog} --help`.")
        raise SystemExit(2)


def parse(argv: list[str]) -> argparse.Namespace:
    # An abbreviation that works today would stop working when a similar flag is added.
    parser = _Parser(prog="gemma-jax", description=_ABOUT, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(title="verbs", metavar="VERB", required=True)

    def add_verb(name: str) -> argparse.ArgumentParser:
        module = importlib.import_module(f"gemma_jax.cli.{name}")
        about = module.__doc__ or ""
        verb = verbs.add_parser(
            name,
            help=about.partition("\n")[0],
            description=about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(verb)
        verb.set_defaults(run=module.run)
        return verb

    if argv and argv[0] in VERBS:  # The other verbs needn't be imported.
        return add_verb(argv[0]).parse_args(argv[1:])
    for name in VERBS:
        add_verb(name)
    return parser.parse_args(argv or ["--help"])


def run(args: argparse.Namespace) -> int:
    """Run the verb and return its exit status."""
    try:
        announce_compiling()
        prints = flags.join_cluster(args)
        with _guarded(silent=not prints), compile_cache.for_command():
            status = args.run(args)
            sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except GemmaJaxError as error:
        message = error.spelled(flags.spelling(args))
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = f"Out of memory. `gemma-jax plan` shows what would fit. {error!s:.300}"
    note(f"gemma-jax: error: {message}")
    return 1


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would report the failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
def _guarded(silent: bool) -> Iterator[None]:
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
