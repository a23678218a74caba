"""What a user sees during a wait, in a terminal, a notebook or a log: bars and one-line notices."""

import functools
import inspect
import re
import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

NOTICE_SECONDS = 2.0  # A shorter wait gets no notice.
_WATCHED_SECONDS = 0.1
_LOGGED_SECONDS = 30.0  # A pipe or a file keeps every redraw.

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMPILER_EVENTS = "/jax/core/compile/"  # Tracing, lowering and compiling.
_LIBRARIES = ("jax.", "flax.", "optax.", "contextlib")  # They compile on behalf of their caller.


def progress_bar(
    *,
    total: int | None,
    shown: bool,
    unit: str,
    description: str | None = None,
    initial: int = 0,
    unit_scale: bool = False,
) -> "tqdm":
    """A bar on standard error. With `unit_scale` it writes counts as 1.2M."""
    from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit_scale,
        disable=not shown,
        mininterval=_WATCHED_SECONDS if watched else _LOGGED_SECONDS,
        maxinterval=_LOGGED_SECONDS,
    )


def printable(text: str) -> str:
    """`text` with its control characters spelled out, in a way that keeps JSON valid."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def note(message: str) -> None:
    """Tell the user something that isn't the command's result."""
    print(printable(message), file=sys.stderr, flush=True)


class Notice:
    """Prints a line on standard error, once the work in its `with` blocks has taken two seconds.

    The blocks add up, on any threads, until a pause of two seconds starts the count again.
    """

    def __init__(self, message: str) -> None:
        self._message = message
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._waited = self._since = 0.0  # `_since` is when work last began or ended.
        self._printed = False
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._open_blocks += 1
            if self._open_blocks > 1:
                return
            if self._lap() > NOTICE_SECONDS:
                self._waited, self._printed = 0.0, False
            if not self._printed:
                self._timer = threading.Timer(NOTICE_SECONDS - self._waited, self._print)
                self._timer.daemon = True
                self._timer.start()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open_blocks -= 1
            if self._open_blocks == 0 and self._timer:
                self._timer.cancel()
                self._waited += self._lap()

    def _lap(self) -> float:
        before, self._since = self._since, time.monotonic()
        return self._since - before

    def _print(self) -> None:
        from tqdm import tqdm

        self._printed = True
        tqdm.write(printable(self._message), sys.stderr)  # Above any progress bar.


class _Stages(threading.local):
    """The compiler's stages on one thread. They nest, and the outermost says whose work it is."""

    depth = 0
    are_ours = False


_compiling, _stages = Notice("Compiling..."), _Stages()


@functools.cache
def announce_compiling() -> None:
    """From now on, give notice of a long wait for programs that gemma-jax itself compiles."""
    import jax

    # JAX reports a scalar as a stage begins, and a duration as it ends.
    jax.monitoring.register_scalar_listener(_on_stage_begin)
    jax.monitoring.register_event_duration_secs_listener(_on_stage_end)


def _on_stage_begin(event: str, value: float, **details: str | int) -> None:
    if event.startswith(_COMPILER_EVENTS):
        _stages.depth += 1
        if _stages.depth == 1:
            _stages.are_ours = _caller_of_jax().startswith("gemma_jax.")
            if _stages.are_ours:
                _compiling.__enter__()


def _on_stage_end(event: str, duration_secs: float, **details: str | int) -> None:
    if event.startswith(_COMPILER_EVENTS) and _stages.depth:
        _stages.depth -= 1
        if _stages.depth == 0 and _stages.are_ours:
            _compiling.__exit__()


def _caller_of_jax() -> str:
    """The module whose call made JAX compile."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith((__name__, *_LIBRARIES)):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""
