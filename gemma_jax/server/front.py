"""What the service of a generator and that of an embedding model share."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from gemma_jax.api.model import Model
from gemma_jax.errors import EngineError, GemmaJaxError, counted
from gemma_jax.server.wire import APIError, bad_field, unavailable
from gemma_jax.text.messages import Json

Result = TypeVar("Result")

_THREADS = 8


class Worker(Protocol):
    """What runs the model, on a thread of its own."""

    @property
    def stopped_by(self) -> GemmaJaxError | None: ...

    def stats(self) -> dict[str, int]: ...

    def stop(self, reason: EngineError) -> None: ...


class BaseService:
    engine: Worker

    def __init__(self, models: Mapping[str, Model], max_queue: int) -> None:
        """`models` has each name that a request's `model` may have, the base's first."""
        self.models, self._max_queue = models, max_queue
        self._preparing = 0
        # Apart, so that chats which wait for a slow template can't take every thread.
        self._threads = {templated: ThreadPoolExecutor(_THREADS) for templated in (False, True)}

    def model_of(self, fields: Json) -> tuple[str, Model]:
        """A name is only ever looked up. With none, it is the base."""
        name = fields.get("model", next(iter(self.models)))
        if not isinstance(name, str):
            raise bad_field("model", f"must be a name, not {name!r:.80}.")
        if name not in self.models:
            known = ", ".join(map(repr, self.models))
            message = f"There is no model {name!r:.80} here. This server has {known}."
            raise APIError(404, message, "model", "model_not_found")
        return name, self.models[name]

    def check_running(self) -> None:
        if self.engine.stopped_by:
            raise unavailable(self.engine.stopped_by)

    def check_room(self) -> None:
        """Before any work is spent on a request."""
        self.check_running()
        if self.engine.stats()["waiting"] >= self._max_queue:
            raise self._full()

    async def off_the_loop(self, work: Callable[[], Result], templated: bool) -> Result:
        """Parsing, templates, tokenising and grammars would each hold up every stream."""
        if self._preparing >= self._max_queue:
            raise self._full()
        self._preparing += 1
        try:
            return await asyncio.wrap_future(self._threads[templated].submit(work))
        finally:
            self._preparing -= 1

    def _full(self) -> APIError:
        message = f"The queue of {counted(self._max_queue, 'sequence')} is full. Try again soon."
        return APIError(429, message, code="queue_full")
