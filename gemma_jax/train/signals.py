"""Defers Ctrl-C and SIGTERM until the step in progress has been saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

import jax.numpy as jnp

from gemma_jax import processes

_REPEAT_SECONDS = 1.0  # Launchers pass a signal on, so one key press may arrive twice.


class Signals:
    def __init__(self) -> None:
        self._number = 0
        self._arrived = 0.0
        self._immediate = False

    def received(self) -> bool:
        """Every process must call this, since a signal may reach only one of them."""
        if processes.several():
            numbers = processes.gather(jnp.array([self._number]))
            self._number = self._number or int(numbers.max())
            return bool(numbers.any())  # Not its own, which may have come only just now.
        return bool(self._number)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Signals are only recorded here. A second Ctrl-C doesn't wait."""
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():  # No other may set handlers.
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that may be long and that changes no weight. A signal just ends it."""
        try:
            self._immediate = not processes.several()  # The others would wait for ever.
            yield
        except KeyboardInterrupt:
            self._number = self._number or signal.SIGINT
        finally:
            self._immediate = False

    def raise_received(self) -> None:
        """Give a recorded signal the effect that it would have had."""
        if self._number == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        if self._number:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._number:
            self._number, self._arrived = number, time.monotonic()
            if self._immediate:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() - self._arrived > _REPEAT_SECONDS:
            raise KeyboardInterrupt
