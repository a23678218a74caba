"""From a request's body to its place in the engine's queue."""

import dataclasses

from gemma_jax.api.engine import Engine
from gemma_jax.api.loaded import prompt_ids, tokenizer_of
from gemma_jax.api.request import Request
from gemma_jax.engine.limits import SchedulerConfig
from gemma_jax.errors import ContextLengthError, GemmaJaxError, counted
from gemma_jax.server.choices import ChatChoice, Choice, TextChoice
from gemma_jax.server.exchange import CompletionResponse
from gemma_jax.server.fields import CompletionRequest
from gemma_jax.server.front import BaseService
from gemma_jax.server.options import MAX_LOGPROBS, MAX_SEQUENCES
from gemma_jax.server.prompts import chat_prompts, completion_prompts
from gemma_jax.server.wire import TOO_LONG, bad_field, parsed
from gemma_jax.text.messages import Json

_MIN_OPEN_REPLY = 1024  # Tokens for a reply with no limit, even if that forces a smaller batch.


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
