"""Gemma in pure-functional JAX: sample, convert, verify and fine-tune."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from gemma_jax.cli import compile_cache, console, flags
from gemma_jax.cli.info import installed_version
from gemma_jax.errors import GemmaJaxError

VERBS = ("generate", "chat", "info", "convert", "verify", "bench", "plan", "finetune")

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # What a shell reports for SIGINT and SIGPIPE.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        console.note(f"{self.prog}: error: {message}. See `{self.prog} --help`.")
        raise SystemExit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    args = argparse.Namespace()
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        with console.guarded(silent=not flags.join_processes(args)), compile_cache.enabled():
            status = args.run(args)
            sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        console.note("\nInterrupted.")
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except GemmaJaxError as error:
        message = _with_flags(str(error), args)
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
    console.note(f"gemma-jax: error: {message}")
    return 1


def _parse(argv: list[str]) -> argparse.Namespace:
    # An abbreviation that works today would stop working when a similar flag is added.
    parser = _Parser(prog="gemma-jax", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=installed_version())
    verbs = parser.add_subparsers(title="verbs", metavar="VERB", required=True)
    for name in argv[:1] if argv and argv[0] in VERBS else VERBS:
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
    if argv and argv[0] in VERBS:
        return verb.parse_args(argv[1:])
    return parser.parse_args(argv or ["--help"])


def _with_flags(message: str, args: argparse.Namespace) -> str:
    """The library's advice, "pass top_k=5", as it is typed here: "pass --top-k 5"."""

    def flag(match: re.Match[str]) -> str:
        if match[1] not in args or match[1] in ("data", "model"):  # Those are also a mesh's axes.
            return match[0]
        return "--" + match[1].replace("_", "-") + (" " if match[3] and not match[2] else "")

    return re.sub(r"(?<=[ (])(\w+)=(True)?(?=([\w'\"])?)", flag, message)


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would report the failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
