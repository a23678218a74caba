"""The engine behind a server: only process 0 gets requests, and it hands them to the others."""

import itertools

from gemma_jax import processes
from gemma_jax.api.lineup import Adapters, Lineup
from gemma_jax.api.model import Model
from gemma_jax.api.orders import Order, Submitted
from gemma_jax.api.threaded import Engine
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.limits import SchedulerConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops import mmap_limit

_MIN_OPEN_REPLY = 1024  # Tokens for a reply with no limit, even if that costs others their rows.
# Clients can ask for over a thousand shapes, and each of even the demo's programs holds 5 MiB.
MAX_PROGRAMS = 256


class RelayEngine(Engine):
    """With `reserved_tokens`, the pool keeps one shape for as long as the requests fit in it."""

    def __init__(
        self,
        model: Model,
        batch_size: int | None = None,
        adapters: Adapters | None = None,
        reserved_tokens: int = 0,
    ) -> None:
        self._standing_tokens = reserved_tokens
        super().__init__(model, batch_size, adapters)

    @property
    def lineup(self) -> Lineup:
        return self._lineup

    @property
    def limits(self) -> SchedulerConfig:
        return self._core.limits

    @property
    def stopped_by(self) -> GemmaJaxError | None:
        """Why it takes no more requests, once it doesn't."""
        return self._closed

    def room_after(self, prompt_tokens: int) -> int:
        """For a reply with no limit: the rest of the context, as far as that costs no row."""
        limits = self.limits
        length = limits.cache_length(prompt_tokens + _MIN_OPEN_REPLY)
        rows = limits.running_rows(length)
        while length < limits.context_length and limits.fitting_rows(2 * length) >= rows:
            length = limits.cache_length(2 * length)
        return length - prompt_tokens

    def place(self, orders: list[Order], max_waiting: int | None = None) -> list[Submitted] | None:
        """Queue all, or none if more sequences would then wait. Only for process 0."""
        accepted = [self._accept(order, next(self._seeds)) for order in orders]
        sequences = sum(order.options.copies for order in orders)
        with self._changed:
            if max_waiting is not None and self.stats()["waiting"] + sequences > max_waiting:
                return None
            return list(map(self._queue, accepted))

    def stop(self, reason: GemmaJaxError) -> None:
        """End every request now. Unlike `close`, this doesn't wait for the call that is running."""
        with self._changed:
            self._closed = self._closed or reason
            for submitted in [*self._active, *self._arrivals]:
                submitted.end(self._closed)
            self._changed.notify()

    def follow(self) -> None:
        """Return once process 0 has closed its engine. If this one fails, raise that."""
        self._thread.join()
        if self._closed and self._closed.__cause__:
            raise self._closed

    def _new_core(self, batch_size: int | None) -> EngineCore:
        weights, reserved_shape = self._lineup.weights(), self._standing_tokens
        return EngineCore(weights, batch_size, cache_prompts=True, reserved_tokens=reserved_shape)

    def _take_in(self) -> bool:
        mmap_limit.keep_at_most(MAX_PROGRAMS)
        return super()._take_in()

    def _hand_over(self, count: int) -> None:
        if not count or not processes.several():
            return
        with self._changed:
            arrivals = list(itertools.islice(self._arrivals, count))
        orders = processes.from_leader([(each.order.to_json(), each.seed) for each in arrivals])
        if not processes.is_leader():
            for fields, seed in orders:
                self._queue(self._accept(Order.from_json(fields), seed))
