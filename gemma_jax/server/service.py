"""From a request's body to its place in the engine's queue."""

import dataclasses

from gemma_jax.api.jobs import Repeats
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.orders import Order, Submitted
from gemma_jax.api.relay import RelayEngine
from gemma_jax.errors import GemmaJaxError, counted
from gemma_jax.server.choices import ChatChoice, Choice, TextChoice
from gemma_jax.server.exchange import CompletionResponse
from gemma_jax.server.fields import CompletionRequest
from gemma_jax.server.front import BaseService
from gemma_jax.server.options import MAX_LOGPROBS, MAX_SEQUENCES
from gemma_jax.server.prompts import chat_prompts, completion_prompts
from gemma_jax.server.wire import TOO_LONG, bad_field, parsed
from gemma_jax.text.messages import Json


class CompletionService(BaseService):
    engine: RelayEngine

    def __init__(self, engine: RelayEngine, name: str, max_queue: int) -> None:
        self._adapters = {name: None} | {lora: lora for lora in engine.lineup.names if lora}
        models = {name: engine.lineup.find(lora)[1] for name, lora in self._adapters.items()}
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
        orders = [self._order(asked, name, where, prompt) for where, prompt in prompts.items()]
        _check_logprobs(asked, orders)
        placed = self._place(asked, _with_own_samples(orders))
        tokenizer = tokenizer_of(model, "The server")
        choices: list[Choice] = []
        for submitted, prompt in zip(placed, prompts.values(), strict=True):
            for request in submitted.job.requests[: asked.options.num_return or 1] * asked.repeats:
                parts = (len(choices), asked, submitted, request, tokenizer)
                choices.append(ChatChoice(*parts) if chat else TextChoice(*parts, prompt))
        return CompletionResponse(name, asked, placed, choices)

    def _check_count(self, asked: CompletionRequest, prompts: int) -> None:
        count = prompts * asked.options.copies * asked.repeats
        if count > (most := min(MAX_SEQUENCES, self._max_queue)):
            raise bad_field(
                "prompt" if prompts > 1 else asked.field_of("num_return"),
                f"asks for {counted(count, 'sequence')}; the limit is {most:,}. Split the request.",
            )

    def _order(self, asked: CompletionRequest, name: str, where: str, prompt: object) -> Order:
        tokenizer = tokenizer_of(self.models[name], "The server")
        try:
            if isinstance(prompt, str) and not asked.adds_bos:
                prompt = tokenizer.encode(prompt)
            order = Order.of(self.engine.lineup, prompt, asked.options, self._adapters[name])
        except GemmaJaxError as error:
            refusal = asked.refusal(error, where)
            if refusal.param == asked.field_of("max_new_tokens"):  # By now, only if it won't fit.
                refusal.code = TOO_LONG
            raise refusal from None
        ids, options = order.prompt, order.options
        # lm-eval sends ids with no BOS, and may fill the context with them. This one more still
        # fits, since a row never holds its last token.
        if asked.adds_bos and tokenizer.bos_id is not None and ids[0] != tokenizer.bos_id:
            ids = [tokenizer.bos_id, *ids]
        if asked.open_ended:
            room = max(self.engine.room_after(len(order.prompt)), options.max_new_tokens)
            options = dataclasses.replace(options, max_new_tokens=room)
        scored = asked.echo and asked.logprobs
        return dataclasses.replace(
            order, prompt=ids, options=options, scores_prompt=scored, cache_salt=asked.cache_salt
        )

    def _place(self, asked: CompletionRequest, orders: list[Order]) -> list[Submitted]:
        try:
            placed = self.engine.place(orders, self._max_queue)
        except GemmaJaxError as error:
            self.check_running()
            raise asked.refusal(error) from None
        if placed is None:
            raise self._full()
        return placed


def _with_own_samples(orders: list[Order]) -> list[Order]:
    """Under one seed, a prompt that is in the list twice would otherwise get one sample twice."""
    repeats = Repeats()
    return [
        dataclasses.replace(order, first_sample=repeats.first_sample(order.prompt, order.options))
        for order in orders
    ]


def _check_logprobs(asked: CompletionRequest, orders: list[Order]) -> None:
    tokens = sum(order.options.max_new_tokens + asked.echo * len(order.prompt) for order in orders)
    count = tokens * asked.options.copies * asked.repeats * (1 + asked.options.top_logprobs)
    if asked.logprobs and count > MAX_LOGPROBS:
        raise bad_field(
            "logprobs",
            f"could need {count:,} values; the limit is {MAX_LOGPROBS:,}. Lower max_tokens, or "
            "split the request.",
        )
