"""/v1/embeddings, and the thread that embeds. Requests share its calls, so none holds up another."""

import asyncio
import base64
import collections
import contextlib
import json
import threading
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gemma_jax.api.embedding import Embedder, EmbeddingOptions
from gemma_jax.api.loaded import split_prompts
from gemma_jax.api.model import Model
from gemma_jax.engine.embedding import LENGTHS, ONE_ROW, vectors
from gemma_jax.errors import ContextLengthError, EngineError, GemmaJaxError, Option, counted
from gemma_jax.server.protocol import TOO_LONG, APIError, bad_field, encoded, parsed, read_body
from gemma_jax.server.requests import refuse_unsupported
from gemma_jax.server.service import BaseService
from gemma_jax.text.messages import Json

MAX_TEXTS, MAX_TOKENS = 2048, 300_000  # In a request. They are OpenAI's.

# Other servers' fields, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("normalize", "add_special_tokens"), (True,)),
    **dict.fromkeys(("input_type", "prompt_name", "task_type", "instruction", "messages"), ()),
    **dict.fromkeys(("output_dimension", "output_dtype", "embed_dtype", "endianness"), ()),
    "stream": (False,),
}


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


@dataclass(frozen=True)
class _Asked:
    name: str
    embedder: Embedder
    texts: list[list[int]]
    as_base64: bool


class EmbeddingService(BaseService):
    engine: EmbeddingWorker

    def __init__(self, engine: EmbeddingWorker, model: Model, name: str, max_queue: int) -> None:
        super().__init__({name: model}, max_queue)
        self.engine = engine

    async def answer(self, request: Request) -> Response:
        body = await read_body(request)
        self.check_room()
        asked = await self.off_the_loop(lambda: self._read(parsed(body)), templated=False)
        future = self.engine.submit(asked.texts, self._max_queue)
        if future is None:
            raise self._full()
        computing = asyncio.wrap_future(future)
        leaving = asyncio.ensure_future(request.receive())  # After the body, only a hang-up comes.
        try:
            either: list[asyncio.Future[Any]] = [computing, leaving]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not computing.done():
                raise ClientDisconnect
            found = computing.result()
        except GemmaJaxError as error:
            raise APIError(503, str(error)) from None
        finally:
            computing.cancel()
            leaving.cancel()
        return await asyncio.to_thread(_response, asked, found)

    def _read(self, fields: Json) -> _Asked:
        name, model = self.model_of(fields)
        refuse_unsupported(fields, _NEUTRAL)
        form = fields.get("encoding_format", "float")
        if form not in ("float", "base64"):
            raise bad_field("encoding_format", f'must be "float" or "base64", not {form!r:.80}.')
        given, many = split_prompts(fields.get("input", []))
        if not given:
            raise bad_field("input", "must be a string, a list of ids, or a list of either.")
        if len(given) > (most := min(MAX_TEXTS, self._max_queue)):
            count = counted(len(given), "text")
            raise bad_field("input", f"has {count}; the limit is {most:,}. Split the request.")
        options = {key: fields[key] for key in EmbeddingOptions.specs() if key in fields}
        texts, tokens = [], 0
        try:
            embedder = Embedder(model, model.embedding_settings, EmbeddingOptions(**options))
            for index, text in enumerate(given):
                texts.append(embedder.encode(text, f"input[{index}]" if many else "input"))
                tokens += len(texts[-1])
                if tokens > MAX_TOKENS:
                    raise bad_field("input", f"has over {MAX_TOKENS:,} tokens. Split the request.")
        except GemmaJaxError as error:
            raise _refusal(error) from None
        return _Asked(name, embedder, texts, form == "base64")


def _refusal(error: GemmaJaxError) -> APIError:
    def spell(option: Option) -> str:
        value = "" if option.value is None else f"={json.dumps(option.value):.80}"
        return option.name + value

    if isinstance(error, ContextLengthError):
        return APIError(400, error.spelled(spell), "input", TOO_LONG)
    field = next((part.name for part in error.args if isinstance(part, Option)), "input")
    return APIError(400, error.spelled(spell), field)


def _response(asked: _Asked, found: np.ndarray) -> Response:
    def entry(index: int, vector: np.ndarray) -> bytes:
        data = vector.astype("<f4").tobytes()
        value = base64.b64encode(data).decode() if asked.as_base64 else vector.tolist()
        return encoded({"object": "embedding", "index": index, "embedding": value})

    # One at a time, since a single call for all of them would keep the GIL for a second.
    entries = b",".join(entry(*pair) for pair in enumerate(asked.embedder.finished(found)))
    tokens = sum(map(len, asked.texts))
    usage = encoded({"prompt_tokens": tokens, "total_tokens": tokens})
    parts = (entries, encoded(asked.name), usage)
    body = b'{"object":"list","data":[%b],"model":%b,"usage":%b}' % parts
    return Response(body, media_type="application/json")
