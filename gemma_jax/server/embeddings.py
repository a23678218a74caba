"""/v1/embeddings, and its worker thread. Each batch has texts of every request, so none starves."""

import asyncio
import base64
import collections
import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Self

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from gemma_jax.api.embedding import Embedder, EmbeddingOptions
from gemma_jax.api.loaded import split_prompts
from gemma_jax.api.model import Model
from gemma_jax.engine.embedding import LENGTHS, ONE_ROW, vectors
from gemma_jax.errors import ContextLengthError, EngineError, GemmaJaxError, counted
from gemma_jax.server.protocol import (
    APIError,
    bad_field,
    parse_fields,
    read_body,
    rejected,
    to_json,
    unless_disconnected,
)
from gemma_jax.server.requests import refuse_unsupported
from gemma_jax.server.service import BaseService
from gemma_jax.text.messages import Json

MAX_TEXTS, MAX_TOKENS = 2048, 300_000  # In a request. They are OpenAI's.

# Other servers' fields, with the neutral values at which each is accepted.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("normalize", "add_special_tokens"), (True,)),
    **dict.fromkeys(("input_type", "prompt_name", "task_type", "instruction", "messages"), ()),
    **dict.fromkeys(("output_dimension", "output_dtype", "embed_dtype", "endianness"), ()),
    "stream": (False,),
}


@dataclass(frozen=True)
class _EmbeddingParams:
    name: str
    embedder: Embedder
    texts: list[list[int]]
    as_base64: bool


class EmbeddingService(BaseService):
    engine: "EmbeddingWorker"

    async def answer(self, request: Request) -> Response:
        body = await read_body(request)
        self.check_room()
        params = await self.in_thread(lambda: self._read(parse_fields(body)), templated=False)
        future = self.engine.submit(params.texts, self._max_queue)
        if future is None:
            raise self._queue_full()
        try:
            found = await unless_disconnected(asyncio.wrap_future(future), request.receive)
        except GemmaJaxError as error:
            raise APIError(503, str(error)) from None
        return await asyncio.to_thread(_response, params, found)

    def _read(self, fields: Json) -> _EmbeddingParams:
        name, model = self.find_model(fields)
        refuse_unsupported(fields, _NEUTRAL)
        encoding = fields.get("encoding_format", "float")
        if encoding not in ("float", "base64"):
            raise bad_field(
                "encoding_format", f'must be "float" or "base64", not {encoding!r:.80}.'
            )
        given, many = split_prompts(fields.get("input", []))
        if not given:
            raise bad_field("input", "must be a string, a list of ids, or a list of either.")
        if len(given) > (limit := min(MAX_TEXTS, self._max_queue)):
            count = counted(len(given), "text")
            raise bad_field("input", f"has {count}; the limit is {limit:,}. Split the request.")
        options = {key: fields[key] for key in EmbeddingOptions.specs() if key in fields}
        texts, tokens = [], 0
        try:
            embedder = Embedder(model, EmbeddingOptions(**options))
            for index, text in enumerate(given):
                texts.append(embedder.encode(text, f"input[{index}]" if many else "input"))
                tokens += len(texts[-1])
                if tokens > MAX_TOKENS:
                    raise bad_field("input", f"has over {MAX_TOKENS:,} tokens. Split the request.")
        except ContextLengthError as error:
            raise rejected(error, "input") from None
        except GemmaJaxError as error:
            raise rejected(error, next(error.option_names(), "input")) from None
        return _EmbeddingParams(name, embedder, texts, encoding == "base64")


class _Pending:
    """A request's texts, and their vectors as they are computed."""

    def __init__(self, texts: list[list[int]]) -> None:
        self.texts = texts
        self.waiting = collections.deque(sorted(range(len(texts)), key=lambda i: len(texts[i])))
        self._vectors: dict[int, np.ndarray] = {}
        self.future: Future[np.ndarray] = Future()

    def take(self, room: float) -> int | None:
        """The index of its longest text if that fits in `room`, or else of its shortest."""
        for end, pop in ((-1, self.waiting.pop), (0, self.waiting.popleft)):
            if self.waiting and len(self.texts[self.waiting[end]]) <= room:
                return pop()
        return None

    def record(self, index: int, vector: np.ndarray) -> None:
        self._vectors[index] = vector
        if len(self._vectors) == len(self.texts):
            with contextlib.suppress(InvalidStateError):  # Its client has left.
                self.future.set_result(np.stack([self._vectors[i] for i in range(len(self.texts))]))


class EmbeddingWorker:
    """Runs the model on a thread of its own, as `Engine` does for a model that generates."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._changed = threading.Condition()  # Guards all of the below.
        self._queue: list[_Pending] = []  # The next batch begins with the first.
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
        """The vectors, before truncation and normalising; None if the queue is full."""
        pending = _Pending(texts)
        with self._changed:
            if self.stopped_by:
                pending.future.set_exception(self.stopped_by)
            elif self.stats()["waiting"] + len(texts) > max_waiting:
                return None
            else:
                self._queue.append(pending)
                self._changed.notify()
        return pending.future

    def stats(self) -> dict[str, int]:
        with self._changed:
            waiting = sum(
                len(pending.waiting) for pending in self._queue if not pending.future.done()
            )
            return {"embedded_tokens": self._tokens, "running": self._running, "waiting": waiting}

    def stop(self, reason: EngineError) -> None:
        """End every request now."""
        with self._changed:
            self.stopped_by = self.stopped_by or reason
            for pending in self._queue:
                with contextlib.suppress(InvalidStateError):  # Its client has left.
                    pending.future.set_exception(self.stopped_by)
            self._changed.notify()

    def _serve(self) -> None:
        try:
            while batch := self._next_batch():
                found = self._vectors([pending.texts[index] for pending, index in batch])
                with self._changed:
                    self._running = 0
                    for place, (pending, index) in enumerate(batch):
                        self._tokens += len(pending.texts[index])
                        pending.record(index, found[place])
        except Exception as error:
            reason = EngineError("The model failed. The server's log says where.")
            reason.__cause__ = error
            self.stop(reason)

    def _next_batch(self) -> list[tuple[_Pending, int]]:
        """Texts for about one row, from each request in turn. Empty once it has stopped."""
        with self._changed:
            while True:
                self._queue = [pending for pending in self._queue if not pending.future.done()]
                if self.stopped_by:
                    return []
                if self._queue:
                    break
                self._changed.wait()
            batch: list[tuple[_Pending, int]] = []
            room, candidates = ONE_ROW, collections.deque(self._queue)
            while candidates:
                pending = candidates.popleft()
                if (index := pending.take(room if batch else np.inf)) is not None:
                    batch.append((pending, index))
                    room -= len(pending.texts[index])
                    candidates.append(pending)
            served = {pending for pending, _ in batch}
            self._queue = [*self._queue[1:], self._queue[0]]
            self._queue.sort(key=lambda pending: pending in served)
            self._running = len(batch)
            return batch

    def _vectors(self, texts: list[list[int]]) -> dict[int, np.ndarray]:
        model, found = self._model, dict[int, np.ndarray]()
        for indices, rows in vectors(model.config, model.params, model.target, texts):
            kept = rows.copy()  # A view would keep all of the call's result.
            found.update(zip(indices, kept, strict=True))
        return found


def _response(params: _EmbeddingParams, found: np.ndarray) -> Response:
    def entry(index: int, vector: np.ndarray) -> bytes:
        data = vector.astype("<f4").tobytes()
        value = base64.b64encode(data).decode() if params.as_base64 else vector.tolist()
        return to_json({"object": "embedding", "index": index, "embedding": value})

    # One at a time, since a single call for all of them would keep the GIL for a second.
    entries = b",".join(entry(*pair) for pair in enumerate(params.embedder.normalized(found)))
    tokens = sum(map(len, params.texts))
    usage = to_json({"prompt_tokens": tokens, "total_tokens": tokens})
    parts = (entries, to_json(params.name), usage)
    body = b'{"object":"list","data":[%b],"model":%b,"usage":%b}' % parts
    return Response(body, media_type="application/json")
