"""Admits a request: checks the queue, encodes its prompts on a thread, and queues them."""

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
from gemma_jax.errors import EngineError, GemmaJaxError, counted
from gemma_jax.server.options import MAX_LOGPROBS, MAX_SEQUENCES
from gemma_jax.server.protocol import APIError, bad_field, parse_fields, unavailable
from gemma_jax.server.requests import CompletionParams, chat_messages, completion_prompts
from gemma_jax.server.responses import ChatChoice, Choice, CompletionResponse, TextChoice
from gemma_jax.text.messages import Json

Result = TypeVar("Result")

_THREADS = 8
_MIN_OPEN_ENDED_TOKENS = 1024  # For a reply with no limit, even if that forces a smaller batch.


class Worker(Protocol):
    """What runs the model, on a thread of its own."""

    @property
    def stopped_by(self) -> GemmaJaxError | None: ...

    def stats(self) -> dict[str, int]: ...

    def stop(self, reason: EngineError) -> None: ...


class BaseService:
    """What serving any model needs: its names, a bounded queue, and threads to parse on."""

    def __init__(self, engine: Worker, models: Mapping[str, Model], max_queue: int) -> None:
        """`models` has each name that a request's `model` may have, the base's first."""
        self.engine, self.models, self._max_queue = engine, models, max_queue
        self._preparing = 0
        # Two pools, so that chats which wait for a slow template can't take every thread.
        self._threads = {templated: ThreadPoolExecutor(_THREADS) for templated in (False, True)}

    def find_model(self, fields: Json) -> tuple[str, Model]:
        """A name is only ever looked up. With none, the model is the base."""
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
        """Refuse a request that couldn't be queued, before any work is spent on it."""
        self.check_running()
        if self.engine.stats()["waiting"] >= self._max_queue:
            raise self._queue_full()

    async def in_thread(self, work: Callable[[], Result], templated: bool) -> Result:
        """Parsing, templates, tokenising and grammars would each hold up every stream."""
        if self._preparing >= self._max_queue:
            raise self._queue_full()
        self._preparing += 1
        try:
            return await asyncio.wrap_future(self._threads[templated].submit(work))
        finally:
            self._preparing -= 1

    def _queue_full(self) -> APIError:
        message = f"The queue of {counted(self._max_queue, 'sequence')} is full. Try again soon."
        return APIError(429, message, code="queue_full")


class CompletionService(BaseService):
    """Serves /v1/completions and /v1/chat/completions."""

    engine: Engine

    def __init__(self, engine: Engine, name: str, max_queue: int) -> None:
        names = [lora or name for lora in engine.loras.names]
        models = dict(zip(names, engine.loras.models, strict=True))
        super().__init__(engine, models, max_queue)

    async def start(self, body: bytearray, chat: bool) -> CompletionResponse:
        self.check_room()
        return await self.in_thread(lambda: self._start(parse_fields(body), chat), templated=chat)

    def _start(self, fields: Json, chat: bool) -> CompletionResponse:
        name, model = self.find_model(fields)
        context = model.config.context_length
        if chat:
            prompts: Json = {"messages": chat_messages(fields, context)}
        else:
            prompts = completion_prompts(fields, context)
        params = CompletionParams(fields, model, chat)
        self._check_count(params, len(prompts))
        requests = [self._request(params, name, where, prompt) for where, prompt in prompts.items()]
        _check_logprobs(params, requests)
        self._queue(params, requests)
        choices: list[Choice] = []
        for request, prompt in zip(requests, prompts.values(), strict=True):
            for sequence in request.sequences[: params.options.num_return or 1] * params.repeats:
                parts = (len(choices), params, request, sequence)
                choices.append(ChatChoice(*parts) if chat else TextChoice(*parts, prompt))
        return CompletionResponse(name, params, requests, choices)

    def _check_count(self, params: CompletionParams, prompts: int) -> None:
        count = prompts * params.options.copies * params.repeats
        if count > (limit := min(MAX_SEQUENCES, self._max_queue)):
            field = "prompt" if prompts > 1 else params.field_of("num_return")
            problem = f"asks for {counted(count, 'sequence')}; the limit is {limit:,}"
            raise bad_field(field, f"{problem}. Split the request.")

    def _request(self, params: CompletionParams, name: str, where: str, prompt: object) -> Request:
        model, options = self.models[name], params.options
        try:
            if isinstance(prompt, str) and not params.adds_bos:
                prompt = tokenizer_of(model, "The server").encode(prompt)
            ids = prompt_ids(model, prompt, options.tools, options.thinking)
            if params.open_ended:
                room = room_after(self.engine.scheduler_config, len(ids))
                max_new_tokens = max(room, options.max_new_tokens)
                options = dataclasses.replace(options, max_new_tokens=max_new_tokens)
            return Request(
                model,
                ids,
                options,
                streamed=True,
                adapter=list(self.models).index(name),
                cache_salt=params.cache_salt,
                scored_from=1 if params.echo and params.logprobs else None,
                add_bos=params.adds_bos,  # lm-eval sends ids with none.
            )
        except GemmaJaxError as error:
            raise params.api_error(error, where) from None

    def _queue(self, params: CompletionParams, requests: list[Request]) -> None:
        try:
            queued = self.engine.add(requests, self._max_queue)
        except GemmaJaxError as error:
            self.check_running()
            raise params.api_error(error) from None
        if not queued:
            raise self._queue_full()


def room_after(limits: SchedulerConfig, prompt_tokens: int) -> int:
    """For a reply with no limit: the rest of the context, unless that forces a smaller batch."""
    length = limits.cache_length(prompt_tokens + _MIN_OPEN_ENDED_TOKENS)
    rows = limits.running_rows(length)
    while length < limits.context_length and limits.fitting_rows(2 * length) >= rows:
        length = limits.cache_length(2 * length)
    return length - prompt_tokens


def _check_logprobs(params: CompletionParams, requests: list[Request]) -> None:
    tokens = sum(each.options.max_new_tokens + params.echo * len(each.prompt) for each in requests)
    count = tokens * params.options.copies * params.repeats * (1 + params.options.top_logprobs)
    if params.logprobs and count > MAX_LOGPROBS:
        raise bad_field(
            "logprobs",
            f"could need {count:,} values; the limit is {MAX_LOGPROBS:,}. Lower max_tokens, or "
            "split the request.",
        )
