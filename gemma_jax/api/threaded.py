"""`Engine`: the engine on a thread of its own, which takes requests from any other."""

import atexit
import collections
import threading
import time
from typing import Self, Unpack, overload

from gemma_jax import processes
from gemma_jax.api.defaults import options_for
from gemma_jax.api.jobs import fresh_seeds
from gemma_jax.api.lineup import Adapters, Lineup
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationKeywords, ListOptions
from gemma_jax.api.orders import Order, Submitted
from gemma_jax.api.prompts import Prompt
from gemma_jax.api.results import Completion
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.scheduler import LOOKAHEAD
from gemma_jax.errors import GemmaJaxError

_HEARTBEAT_SECONDS = 1.0  # Other processes wait for the leader in a call that can time out.
_BURST_GAP_SECONDS, _BURST_GAPS = 0.003, 30


class Engine:
    """Runs requests together as they come. Use it in a `with` block, or `close` it.

    With several processes, each submits the same requests in the same order. Process 0 decides
    when each one starts, and only its `cancel` and `close` count.
    """

    def __init__(
        self, model: Model, batch_size: int | None = None, adapters: Adapters | None = None
    ) -> None:
        if not isinstance(model, Model):
            raise GemmaJaxError(f"Engine takes a model from load, not a {type(model).__name__}.")
        batch_size = ListOptions(batch_size=batch_size).batch_size
        self._lineup, self._seeds = Lineup(model, adapters), fresh_seeds()
        self._core = self._new_core(batch_size)
        self._changed = threading.Condition()  # Guards the next three.
        self._arrivals: collections.deque[Submitted] = collections.deque()
        self._stats = self._core.stats()
        self._closed: GemmaJaxError | None = None
        self._active: list[Submitted] = []  # Those in the core. Only the thread touches either.
        self._thread = threading.Thread(target=self._serve, name="gemma-jax engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python would crash if it ended in the middle of a call.

    @overload
    def submit(
        self,
        prompt: Prompt,
        *,
        adapter: str | None = None,
        num_return: None = None,
        **options: Unpack[GenerationKeywords],
    ) -> Submitted[Completion]: ...

    @overload
    def submit(
        self,
        prompt: Prompt,
        *,
        adapter: str | None = None,
        num_return: int,
        **options: Unpack[GenerationKeywords],
    ) -> Submitted[list[Completion]]: ...

    def submit(self, prompt: Prompt, *, adapter: str | None = None, **options: object) -> Submitted:
        """Queue one prompt with the options of `generate`, or refuse it. It returns at once."""
        _, model = self._lineup.find(adapter)
        order = Order.of(self._lineup, prompt, options_for(model, options), adapter)
        return self._queue(self._accept(order, next(self._seeds)))

    def stats(self) -> dict[str, int]:
        """Tokens and row steps since it began, and the sequences that run or wait just now."""
        with self._changed:
            queued = sum(len(each.job.requests) for each in self._arrivals if not each.stopped_by)
            return self._stats | {"waiting": self._stats["waiting"] + queued}

    def close(self) -> None:
        """Stop every request, wait for the call that is running, and free the cache."""
        with self._changed:
            self._closed = self._closed or GemmaJaxError("The engine was closed before the end.")
            self._changed.notify()
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_core(self, batch_size: int | None) -> EngineCore:
        return EngineCore(self._lineup.weights(), batch_size, cache_prompts=True)

    def _accept(self, order: Order, seed: int) -> Submitted:
        submitted: Submitted = Submitted(self._lineup, order, seed)
        submitted.job.check_room(self._core)
        return submitted

    def _queue(self, submitted: Submitted) -> Submitted:
        with self._changed:
            if self._closed:
                raise GemmaJaxError("This engine has been closed. Make another.")
            self._arrivals.append(submitted)
            self._changed.notify()
        return submitted

    def _hand_over(self, count: int) -> None:
        """Wait until this process has the leader's next `count` arrivals."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._arrivals) >= count or self._closed)

    def _serve(self) -> None:
        try:
            while self._take_in():
                self._core.step()
                self._core.scheduler.collect()
                self._publish()
                if not self._core.busy:  # An idle step forgets what the last requests needed.
                    self._core.step()
        except Exception as error:
            self._closed = GemmaJaxError(f"The engine failed: {error!r:.300}")
            self._closed.__cause__ = error
        with self._changed:
            self._closed = self._closed or GemmaJaxError("Process 0 closed the engine.")
            for submitted in [*self._active, *self._arrivals]:
                submitted.end(self._closed)
            self._active, self._arrivals = [], collections.deque()
            self._stats |= {"running": 0, "waiting": 0}
        self._core.close()

    def _take_in(self) -> bool:
        """Apply the leader's arrivals and cancellations. False once it has closed."""
        if processes.is_leader() and not self._core.busy:
            self._await_work()
        count = min(len(self._arrivals), max(0, LOOKAHEAD - self._core.waiting))
        known = self._active + [self._arrivals[index] for index in range(count)]
        cancelled = [index for index, each in enumerate(known) if each.stopped_by]
        closed, count, cancelled = processes.from_leader([bool(self._closed), count, cancelled])
        if closed:
            return False
        self._hand_over(count)
        with self._changed:
            new = [self._arrivals.popleft() for _ in range(count)]
            self._active += new
            for index in cancelled:
                self._active[index].cancel()
                self._active[index].withdraw()
            self._stats["waiting"] += sum(len(each.job.requests) for each in new)
        for submitted in new:
            submitted.start(self._core)
        return True

    def _await_work(self) -> None:
        """The rest of a burst gets a moment to arrive, so that the pool is made for it at once."""
        with self._changed:
            timeout = _HEARTBEAT_SECONDS if processes.several() else None
            self._changed.wait_for(lambda: self._arrivals or self._closed, timeout)
        for _ in range(_BURST_GAPS):
            before = len(self._arrivals)
            time.sleep(_BURST_GAP_SECONDS)
            if len(self._arrivals) == before:
                return

    def _publish(self) -> None:
        with self._changed:
            self._stats = self._core.stats()
        for submitted in self._active:
            if submitted.done:
                submitted.end()
            else:
                submitted.advance()
        self._active = [submitted for submitted in self._active if not submitted.done]
