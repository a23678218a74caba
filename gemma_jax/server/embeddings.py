"""/v1/embeddings: from a request's body to its answer."""

import asyncio
import base64
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gemma_jax.api.embedding import Embedder, EmbeddingOptions
from gemma_jax.api.loaded import split_prompts
from gemma_jax.api.model import Model
from gemma_jax.errors import ContextLengthError, GemmaJaxError, Option, counted
from gemma_jax.server.embedding_worker import EmbeddingWorker
from gemma_jax.server.front import BaseService
from gemma_jax.server.unsupported import refuse_unsupported
from gemma_jax.server.wire import TOO_LONG, APIError, bad_field, encoded, parsed, read_body
from gemma_jax.text.messages import Json

MAX_TEXTS, MAX_TOKENS = 2048, 300_000  # In a request. They are OpenAI's.

# Other servers' fields, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("normalize", "add_special_tokens"), (True,)),
    **dict.fromkeys(("input_type", "prompt_name", "task_type", "instruction", "messages"), ()),
    **dict.fromkeys(("output_dimension", "output_dtype", "embed_dtype", "endianness"), ()),
    "stream": (False,),
}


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
