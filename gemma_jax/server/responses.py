"""The response to a completion or a chat: its choices, its body, and sending it as it comes.

The engine never waits for a client: tokens stay with their request until they are read here.
"""

import asyncio
import contextlib
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemma_jax.api.outputs import Delta
from gemma_jax.api.request import Request
from gemma_jax.engine.sequence import Sequence
from gemma_jax.errors import GemmaJaxError, NonFiniteError
from gemma_jax.server.protocol import APIError, encoded, json_response, unavailable
from gemma_jax.server.requests import CompletionRequest
from gemma_jax.text.messages import Json
from gemma_jax.text.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # As OpenAI's. JSON has no infinity.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Rated(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]

    @classmethod
    def of(cls, sequence: Sequence, index: int) -> "Rated":
        top = sequence.top_logprobs[index] if sequence.sampling.top_logprobs else {}
        likeliest = {token: max(value, _MIN_LOGPROB) for token, value in top.items()}
        return cls(sequence.tokens[index], max(sequence.logprobs[index], _MIN_LOGPROB), likeliest)


class Choice(ABC):
    """Its tokens are read once: as the parts of a stream, or whole."""

    def __init__(
        self,
        index: int,
        asked: CompletionRequest,
        request: Request,
        sequence: Sequence,
        tokenizer: Tokenizer,
    ) -> None:
        self.request, self.sequence = request, sequence
        self._index, self._asked, self._tokenizer = index, asked, tokenizer
        self._reader = request.reader(sequence)
        self._begun = False

    @property
    def ended(self) -> bool:
        return self._reader.ended

    def parts(self) -> list[tuple[Json, int]]:
        """What has come since the last call, each with the count of tokens that it adds."""
        scoring = self.request.scored
        if self.ended or (scoring and not scoring.finish_reason):
            return []
        deltas = self._reader.read()
        if (deltas or self.ended) and self.request.error:
            raise self.request.error
        tokens = [delta for delta in deltas if delta.index is not None]
        parts = [(self._part([delta], last=False), 1) for delta in tokens]
        if self.ended:
            parts.append((self._part(deltas[len(tokens) :], last=True), 0))
        return parts

    def whole(self) -> Json:
        """Once the request has ended well."""
        return self._part(self._reader.read(), last=True)

    def _part(self, deltas: abc.Sequence[Delta], last: bool) -> Json:
        rated = None
        if self._asked.logprobs:
            rated = [Rated.of(self.sequence, d.index) for d in deltas if d.index is not None]
        fields = self._fields(deltas, rated)
        self._begun = True
        return {"index": self._index, **fields, "finish_reason": self._reason() if last else None}

    @abstractmethod
    def _fields(self, deltas: abc.Sequence[Delta], rated: list[Rated] | None) -> Json: ...

    def _reason(self) -> str:
        return self._reader.finish_reason

    def _name(self, token: int) -> str:
        spelling = self._tokenizer.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # It is a part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatChoice(Choice):
    _calls = 0

    def _fields(self, deltas: abc.Sequence[Delta], rated: list[Rated] | None) -> Json:
        message: Json = {} if self._begun else {"role": "assistant"}
        text = "".join(delta.text for delta in deltas)
        calls = [self._call(call) for delta in deltas for call in delta.tool_calls]
        if text or not self._begun:
            message["content"] = text or (None if calls else "")
        if thought := "".join(delta.thought for delta in deltas):
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        logprobs = None if rated is None else self._logprobs(rated)
        return {"delta" if self._asked.stream else "message": message, "logprobs": logprobs}

    def _call(self, call: Json) -> Json:
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        place = {"index": self._calls} if self._asked.stream else {}
        self._calls += 1
        error = {"error": call["error"]} if "error" in call else {}
        return {
            **place,
            "id": call.get("id") or f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
            **error,
        }

    def _logprobs(self, rated: list[Rated]) -> Json:
        """Of the message's own tokens, so not of the one that ends it."""

        def entry(token: int, logprob: float) -> Json:
            spelling = list(self._tokenizer.spelling(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": spelling}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in likeliest.items()]}
            for token, logprob, likeliest in rated
            if token not in self.sequence.sampling.stop_ids
        ]
        return {"content": content, "refusal": None}

    def _reason(self) -> str:
        reason = super()._reason()
        return "tool_calls" if self._calls and reason == "stop" else reason


class TextChoice(Choice):
    def __init__(
        self,
        index: int,
        asked: CompletionRequest,
        request: Request,
        sequence: Sequence,
        tokenizer: Tokenizer,
        prompt: str | list[int],
    ) -> None:
        super().__init__(index, asked, request, sequence, tokenizer)
        self._prompt = prompt
        self._decode = tokenizer.decoder(continuing=True)
        self._offset = 0  # Of the next token's text. As OpenAI's, it counts the prompt's.

    def _fields(self, deltas: abc.Sequence[Delta], rated: list[Rated] | None) -> Json:
        text = "".join(delta.text for delta in deltas)
        if not self._begun and (self._asked.echo or rated is not None):
            prompt = self._prompt_text()
            self._offset = len(prompt)
            text = prompt + text if self._asked.echo else text
        return {"text": text, "logprobs": None if rated is None else self._logprobs(rated)}

    def _logprobs(self, rated: list[Rated]) -> Json:
        """The ending token has an entry too, since lm-eval drops the last one unseen."""
        scoring = None if self._begun else self.request.scored
        offsets = self._prompt_offsets() if scoring else []
        for each in rated:
            offsets.append(self._offset)
            self._offset += len(self._decode(each.token))
        first = []
        if scoring:
            rated = [Rated.of(scoring, index) for index in range(len(scoring.tokens))] + rated
            # A client that sent ids finds them by position, so a BOS that we added has no entry.
            if len(self._echoed_ids()) > len(scoring.tokens):
                first = [self._name(scoring.prompt[0])]
        unrated = [None] * len(first)  # Nothing predicts the first token.
        return {
            "tokens": first + [self._name(each.token) for each in rated],
            "token_logprobs": [*unrated, *(each.logprob for each in rated)],
            "top_logprobs": [*unrated, *map(self._likeliest, rated)],
            "text_offset": offsets,
        }

    def _likeliest(self, rated: Rated) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stays."""
        by_name: dict[str, float] = {}
        for token, logprob in [*rated.likeliest.items(), (rated.token, rated.logprob)]:
            by_name.setdefault(self._name(token), logprob)
        return by_name

    def _prompt_text(self) -> str:
        prompt = self._prompt
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _echoed_ids(self) -> list[int]:
        return self.sequence.prompt if isinstance(self._prompt, str) else self._prompt

    def _prompt_offsets(self) -> list[int]:
        ids, tokenizer = self._echoed_ids(), self._tokenizer
        bos_was_added = (
            isinstance(self._prompt, str)
            and ids[0] == tokenizer.bos_id
            and not self._prompt.startswith(tokenizer.piece(ids[0]))
        )
        offsets, offset, decode = [0] if bos_was_added else [], 0, tokenizer.decoder()
        for token in ids[len(offsets) :]:
            offsets.append(offset)
            offset += len(decode(token))
        return offsets


class CompletionResponse:
    def __init__(
        self, model: str, asked: CompletionRequest, requests: list[Request], choices: list[Choice]
    ) -> None:
        self.asked, self.requests, self.choices = asked, requests, choices
        chat_object = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if asked.chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if asked.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self.prompt_tokens = sum(len(each.prompt) for each in requests)
        self._streamed_tokens = 0

    def check(self) -> None:
        """Raise a refusal if any of it has failed."""
        for request in self.requests:
            if request.stopped_by:
                raise unavailable(request.stopped_by)
            if error := request.error:
                if isinstance(error, NonFiniteError):
                    raise APIError(500, str(error))
                raise self.asked.refusal(error)

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self.choices]
        tokens = sum(len(choice.sequence.tokens) for choice in self.choices)
        return self._head | {"choices": choices, "usage": self._usage(tokens)}

    def new_events(self, choice: Choice) -> bytes:
        """One for each new token, even if its text is held back: load generators time them."""
        events = []
        for part, tokens in choice.parts():
            self._streamed_tokens += tokens
            chunk = self._head | {"choices": [part]}
            if self.asked.usage_at_end:
                throughout = self.asked.usage_throughout
                chunk["usage"] = self._usage(self._streamed_tokens) if throughout else None
            events.append(event(chunk))
        return b"".join(events)

    def last_events(self) -> bytes:
        usage = self._head | {"choices": [], "usage": self._usage(self._streamed_tokens)}
        return (event(usage) if self.asked.usage_at_end else b"") + b"data: [DONE]\n\n"

    def _usage(self, new_tokens: int) -> Json:
        details = {}
        if self.asked.cache_salt:  # Without one, the count would tell what others have sent.
            # A prompt that is scored is always computed, and only then reused.
            firsts = [each.sequences[0] for each in self.requests if not each.scored]
            details["cached_tokens"] = sum(each.cached_tokens for each in firsts)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": self.prompt_tokens + new_tokens,
            "prompt_tokens_details": details,
        }


def event(data: Json) -> bytes:
    return b"data: " + encoded(data) + b"\n\n"


class ResponseWriter(Response):
    def __init__(self, exchange: CompletionResponse, on_first_token: Callable[[], None]) -> None:
        super().__init__()
        self._exchange = exchange
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._listen_to_engine()
        stream = self._exchange.asked.stream
        sending = asyncio.create_task(
            self._send_events(send) if stream else self._send_whole(scope, receive, send)
        )
        leaving = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not sending.done():
                raise ClientDisconnect
            sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._exchange.cancel()

    def _listen_to_engine(self) -> None:
        loop, changed = asyncio.get_running_loop(), self._changed

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        for request in self._exchange.requests:
            request.on_change = wake
        changed.set()  # For all that has happened until now.

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        self._exchange.check()
        if self._on_first_token and any(each.sequence.tokens for each in self._exchange.choices):
            self._on_first_token()
            self._on_first_token = None

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        await self._next_change()
        while not all(request.ended for request in exchange.requests):
            await self._next_change()
        exchange.check()
        response = await asyncio.to_thread(lambda: json_response(exchange.whole()))
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        exchange = self._exchange
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not all(choice.ended for choice in exchange.choices):
                await self._next_change()
                await self._send_new(send)
            ending = exchange.last_events()
        except APIError as refusal:
            ending = event(refusal.as_json())
        await send({"type": "http.response.body", "body": ending})

    async def _send_new(self, send: Send) -> None:
        for choice in self._exchange.choices:
            try:
                events = self._exchange.new_events(choice)
            except GemmaJaxError:
                self._exchange.check()  # It has failed just now, and this says how.
                raise
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                await asyncio.sleep(0)  # Sending needn't pause, and other clients want their turn.


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
