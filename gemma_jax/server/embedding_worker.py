"""The thread that embeds. Requests share its calls in turn, so a large one holds up no other."""

import collections
import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError
from typing import Self

import numpy as np

from gemma_jax.api.model import Model
from gemma_jax.engine.embedding import vectors
from gemma_jax.engine.packing import LENGTHS, ONE_ROW
from gemma_jax.errors import EngineError, GemmaJaxError


class _Job:
    def __init__(self, texts: list[list[int]]) -> None:
        self.texts = texts
        self.waiting = collections.deque(sorted(range(len(texts)), key=lambda i: len(texts[i])))
        self.found: dict[int, np.ndarray] = {}
        self.future: Future[np.ndarray] = Future()

    def take(self, room: float) -> int | None:
        """Its longest text if that fits, or else its shortest if that does."""
        for end, pop in ((-1, self.waiting.pop), (0, self.waiting.popleft)):
            if self.waiting and len(self.texts[self.waiting[end]]) <= room:
                return pop()
        return None


class EmbeddingWorker:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._changed = threading.Condition()  # Guards all of the below.
        self._jobs: list[_Job] = []  # The next turn begins with the first.
        self._tokens = self._running = 0
        self.stopped_by: GemmaJaxError | None = None
        self._thread = threading.Thread(target=self._serve, name="gemma-jax embedding")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop(EngineError("The server has closed."))
        self._thread.join()

    def warm_up(self, seconds: float) -> None:
        """Compile for the shortest rows first, and start on no more after `seconds`."""
        deadline = time.monotonic() + seconds
        for length in LENGTHS:
            if length <= ONE_ROW and time.monotonic() < deadline:
                self._vectors([[0] * length])

    def submit(self, texts: list[list[int]], max_waiting: int) -> Future[np.ndarray] | None:
        """For vectors of full size and no set length; None if there is no room. It can cancel."""
        job = _Job(texts)
        with self._changed:
            if self.stopped_by:
                job.future.set_exception(self.stopped_by)
            elif self.stats()["waiting"] + len(texts) > max_waiting:
                return None
            else:
                self._jobs.append(job)
                self._changed.notify()
        return job.future

    def stats(self) -> dict[str, int]:
        with self._changed:
            waiting = sum(len(job.waiting) for job in self._jobs if not job.future.done())
            return {"embedded_tokens": self._tokens, "running": self._running, "waiting": waiting}

    def stop(self, reason: EngineError) -> None:
        """End every request now."""
        with self._changed:
            self.stopped_by = self.stopped_by or reason
            for job in self._jobs:
                with contextlib.suppress(InvalidStateError):  # Its client has left.
                    job.future.set_exception(self.stopped_by)
            self._changed.notify()

    def _serve(self) -> None:
        try:
            while turn := self._next_turn():
                found = self._vectors([job.texts[index] for job, index in turn])
                with self._changed:
                    self._running = 0
                    for place, (job, index) in enumerate(turn):
                        self._tokens += len(job.texts[index])
                        _record(job, index, found[place])
        except Exception as error:
            reason = EngineError("The model failed. The server's log says where.")
            reason.__cause__ = error
            self.stop(reason)

    def _next_turn(self) -> list[tuple[_Job, int]]:
        """Texts for about one row, from each request in turn. Empty once it has stopped."""
        with self._changed:
            while True:
                self._jobs = [job for job in self._jobs if not job.future.done()]
                if self.stopped_by:
                    return []
                if self._jobs:
                    break
                self._changed.wait()
            turn: list[tuple[_Job, int]] = []
            room, asking = ONE_ROW, collections.deque(self._jobs)
            while asking:
                job = asking.popleft()
                if (index := job.take(room if turn else np.inf)) is not None:
                    turn.append((job, index))
                    room -= len(job.texts[index])
                    asking.append(job)
            served = {job for job, _ in turn}
            self._jobs = [*self._jobs[1:], self._jobs[0]]
            self._jobs.sort(key=lambda job: job in served)
            self._running = len(turn)
            return turn

    def _vectors(self, texts: list[list[int]]) -> dict[int, np.ndarray]:
        model, found = self._model, dict[int, np.ndarray]()
        for indices, rows in vectors(model.config, model.params, model.target, texts):
            kept = rows.copy()  # A view would keep all of the call's result.
            found.update(zip(indices, kept, strict=True))
        return found


def _record(job: _Job, index: int, vector: np.ndarray) -> None:
    job.found[index] = vector
    if len(job.found) == len(job.texts):
        with contextlib.suppress(InvalidStateError):
            job.future.set_result(np.stack([job.found[i] for i in range(len(job.texts))]))
