"""The command's entry. It imports nothing slow until it can answer Ctrl-C."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence

_INTERRUPTED = 130  # What a shell reports for SIGINT.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    try:
        with _exiting_on_interrupt(), _gc_paused():
            from gemma_jax.cli import command

            args = command.parse(list(sys.argv[1:] if argv is None else argv))
        return command.run(args)
    except KeyboardInterrupt:
        return _report_interrupt()
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _exiting_on_interrupt() -> Iterator[None]:
    """For imports, where native code may lose a KeyboardInterrupt or make another error of it."""
    previous = signal.getsignal(signal.SIGINT)
    if previous != signal.SIG_IGN:  # A job in the background ignores Ctrl-C.
        signal.signal(signal.SIGINT, lambda *_: os._exit(_report_interrupt()))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """For imports, whose objects last. Searching them for garbage takes 0.2 s of a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _report_interrupt() -> int:
    print("\nInterrupted.", file=sys.stderr, flush=True)
    return _INTERRUPTED
