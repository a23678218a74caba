"""From a request's body to its place in the engine's queue."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from gemma_jax.api.engine import Engine
from gemma_jax.api.loaded import prompt_ids, tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.request import Request
from gemma_jax.engine.buckets import SchedulerConfig
from gemma_jax.errors import ContextLengthError, EngineError, GemmaJaxError, counted
from gemma_jax.server.options import MAX_LOGPROBS, MAX_SEQUENCES
from gemma_jax.server.protocol import TOO_LONG, APIError, bad_field, parsed, unavailable
from gemma_jax.server.requests import CompletionRequest, chat_prompts, completion_prompts
from gemma_jax.server.responses import ChatChoice, Choice, CompletionResponse, TextChoice
from gemma_jax.text.messages import Json

Result = TypeVar("Result")

_THREADS = 8

_MIN_OPEN_REPLY = 1024  # Tokens for a reply with no limit, even if that forces a smaller batch.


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


class CompletionService(BaseService):
    engine: Engine

    def __init__(self, engine: Engine, name: str, max_queue: int) -> None:
        names = [lora or name for lora in engine.loras.names]
        models = dict(zip(names, engine.loras.models, strict=True))
        super().__init__(models, max_queue)
        self.engine = engine

    async def start(self, body: bytearray, chat: bool) -> CompletionResponse:
        self.check_room()
        return await self.off_the_loop(lambda: self._start(parsed(body), chat), templated=chat)

    def _start(self, fields: Json, chat: bool) -> CompletionResponse:
        name, model = self.model_of(fields)
        prompts = (chat_prompts if chat else completion_prompts)(
            fields, model.config.context_length
        )
        asked = CompletionRequest(fields, model, chat)
        self._check_count(asked, len(prompts))
        requests = [self._request(asked, name, where, prompt) for where, prompt in prompts.items()]
        _check_logprobs(asked, requests)
        self._queue(asked, requests)
        tokenizer = tokenizer_of(model, "The server")
        choices: list[Choice] = []
        for request, prompt in zip(requests, prompts.values(), strict=True):
            for sequence in request.sequences[: asked.options.num_return or 1] * asked.repeats:
                parts = (len(choices), asked, request, sequence, tokenizer)
                choices.append(ChatChoice(*parts) if chat else TextChoice(*parts, prompt))
        return CompletionResponse(name, asked, requests, choices)

    def _check_count(self, asked: CompletionRequest, prompts: int) -> None:
        count = prompts * asked.options.copies * asked.repeats
        if count > (most := min(MAX_SEQUENCES, self._max_queue)):
            raise bad_field(
                "prompt" if prompts > 1 else asked.field_of("num_return"),
                f"asks for {counted(count, 'sequence')}; the limit is {most:,}. Split the request.",
            )

    def _request(self, asked: CompletionRequest, name: str, where: str, prompt: object) -> Request:
        model, options = self.models[name], asked.options
        try:
            if isinstance(prompt, str) and not asked.adds_bos:
                prompt = tokenizer_of(model, "The server").encode(prompt)
            ids = prompt_ids(model, prompt, options.tools, options.thinking)
            if asked.open_ended:
                room = max(
                    room_after(self.engine.scheduler_config, len(ids)), options.max_new_tokens
                )
                options = dataclasses.replace(options, max_new_tokens=room)
            return Request(
                model,
                ids,
                options,
                streamed=True,
                adapter=list(self.models).index(name),
                cache_salt=asked.cache_salt,
                scored_from=1 if asked.echo and asked.logprobs else None,
                add_bos=asked.adds_bos,  # lm-eval sends ids with none.
            )
        except GemmaJaxError as error:
            refusal = asked.refusal(error, where)
            if isinstance(error, ContextLengthError):
                refusal.code = TOO_LONG
            raise refusal from None

    def _queue(self, asked: CompletionRequest, requests: list[Request]) -> None:
        try:
            queued = self.engine.add(requests, self._max_queue)
        except GemmaJaxError as error:
            self.check_running()
            raise asked.refusal(error) from None
        if not queued:
            raise self._full()


def room_after(limits: SchedulerConfig, prompt_tokens: int) -> int:
    """For a reply with no limit: the rest of the context, unless that forces a smaller batch."""
    length = limits.cache_length(prompt_tokens + _MIN_OPEN_REPLY)
    rows = limits.running_rows(length)
    while length < limits.context_length and limits.fitting_rows(2 * length) >= rows:
        length = limits.cache_length(2 * length)
    return length - prompt_tokens


def _check_logprobs(asked: CompletionRequest, requests: list[Request]) -> None:
    tokens = sum(each.options.max_new_tokens + asked.echo * len(each.prompt) for each in requests)
    count = tokens * asked.options.copies * asked.repeats * (1 + asked.options.top_logprobs)
    if asked.logprobs and count > MAX_LOGPROBS:
        raise bad_field(
            "logprobs",
            f"could need {count:,} values; the limit is {MAX_LOGPROBS:,}. Lower max_tokens, or "
            "split the request.",
        )
