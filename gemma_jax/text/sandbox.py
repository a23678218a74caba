"""Renders a checkpoint's Jinja template, and checks a tool call, without trusting either.

Jinja's sandbox keeps a template from reaching Python, but not from looping for ever or filling
memory. So templates run in small processes of their own, with limits, which are kept for reuse.
A client's schema runs there too: Python's regexes can take exponential time.
"""

import atexit
import collections
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

from gemma_jax.errors import GemmaJaxError

SECONDS = 5.0
TEMPLATE_ADVICE = " To use another template, put it in chat_template.jinja beside the tokenizer."

# Tasks that run at once. Each kind has its own, so that slow schemas hold up no template.
_slots = {task: threading.Semaphore(4) for task in ("render", "validate")}
# By our process id, so that a fork doesn't share its parent's.
_idle: dict[int, list[Any]] = collections.defaultdict(list)
_now: ContextVar[datetime | None] = ContextVar("now", default=None)


@contextlib.contextmanager
def at_time(moment: datetime) -> Iterator[None]:
    """Within this, a template that writes today's date writes that of `moment`."""
    previous = _now.set(moment)
    try:
        yield
    finally:
        _now.reset(previous)


def render(template: str, variables: dict[str, Any]) -> str:
    now = (_now.get() or datetime.now()).isoformat()
    try:
        reply = _run("render", template, variables, now)
    except TimeoutError as error:
        reply = {"error": str(error)}
    if "error" in reply:
        raise GemmaJaxError(
            f"The model's chat template failed: {reply['error'].rstrip('.')}. Change the messages.",
            TEMPLATE_ADVICE,
        )
    return reply["text"]


def schema_violation(schema: dict[str, Any], value: object) -> str | None:
    """How `value` breaks `schema`, or "" if it fits. None if the schema can't be evaluated.

    It raises `TimeoutError` after `SECONDS`.
    """
    return _run("validate", schema, value).get("text")


def _run(task: str, *arguments: object) -> dict[str, str]:
    request = json.dumps([task, arguments, SECONDS]).encode() + b"\n"
    with _slots[task]:
        line, worker = b"", None
        try:
            worker = _idle_worker() or _new_worker()
            worker.stdin.write(request)
            worker.stdin.flush()
            line = worker.stdout.readline()
        except OSError as error:
            raise GemmaJaxError(f"Can't run the process for chat templates: {error}.") from error
        finally:
            if line:
                _idle[os.getpid()].append(worker)
            elif worker:  # After Ctrl-C too: a late reply would answer the next request.
                _stop(worker)
    if not line:
        raise TimeoutError(f"it ran for more than {SECONDS:g} seconds")
    return json.loads(line)


def _idle_worker() -> Any:
    with contextlib.suppress(IndexError):
        while (worker := _idle[os.getpid()].pop()).poll() is not None:
            _stop(worker)
        return worker
    return None


def _new_worker() -> Any:
    script = Path(__file__).with_name("template_worker.py")
    worker: Any = subprocess.Popen(
        [sys.executable, "-I", str(script), json.dumps([str(entry) for entry in sys.path])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C in the terminal is for us.
    )
    if not worker.stdout.readline():
        _stop(worker)
        raise OSError(f"{sys.executable} didn't start, or has no jinja2")
    return worker


def _stop(worker: Any) -> None:
    with contextlib.suppress(OSError), worker:
        worker.kill()


@atexit.register
def _stop_all() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        _stop(worker)
