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
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.outputs import Delta
from gemma_jax.api.request import Request
from gemma_jax.engine.sequence import Sequence
from gemma_jax.errors import GemmaJaxError, NonFiniteError
from gemma_jax.server.protocol import (
    APIError,
    json_response,
    to_json,
    unavailable,
    unless_disconnected,
)
from gemma_jax.server.requests import CompletionParams
from gemma_jax.text.messages import Json

Result = TypeVar("Result")

# Reading a tool call checks it against its schema, which can take seconds. That must hold up
# neither the event loop nor the threads that read other replies.
_TOOL_THREADS = ThreadPoolExecutor(32, "gemma-jax tool calls")

_MIN_LOGPROB = -9999.0  # As OpenAI's. JSON has no infinity.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class CompletionResponse(Response):
    """Waits for the engine and sends one body or a stream of events. A hang-up cancels it."""

    def __init__(
        self, model: str, params: CompletionParams, requests: list[Request], choices: list["Choice"]
    ) -> None:
        super().__init__()
        self._params, self._requests, self._choices = params, requests, choices
        chat_object = "chat.completion.chunk" if params.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if params.chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if params.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.on_first_token: Callable[[], None] | None = None
        self._streamed_tokens = 0
        self._changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._listen_to_engine()
        try:
            if self._params.stream:
                await unless_disconnected(self._stream(send), receive)
            else:
                response = await unless_disconnected(self._whole(), receive)
                await response(scope, receive, send)
        finally:
            for request in self._requests:
                request.cancel()

    async def _whole(self) -> Response:
        await self._next_change()
        while not all(request.ended for request in self._requests):
            await self._next_change()
        self._raise_any_error()
        return await self._in_thread(self._whole_response)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not all(choice.ended for choice in self._choices):
                await self._next_change()
                for choice in self._choices:
                    await self._send_new_events(choice, send)
            ending = self._last_events()
        except APIError as error:
            ending = _event(error.as_json())
        await send({"type": "http.response.body", "body": ending})

    async def _send_new_events(self, choice: "Choice", send: Send) -> None:
        try:
            if self._params.options.tools:
                events = await self._in_thread(lambda: self._new_events(choice))
            else:  # It takes less time than going to a thread.
                events = self._new_events(choice)
        except GemmaJaxError:
            self._raise_any_error()  # It has failed just now, and this says how.
            raise
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": True})
            await asyncio.sleep(0)  # Sending needn't pause, and other clients want their turn.

    async def _in_thread(self, read: Callable[[], Result]) -> Result:
        threads = _TOOL_THREADS if self._params.options.tools else None
        return await asyncio.get_running_loop().run_in_executor(threads, read)

    def _listen_to_engine(self) -> None:
        loop, changed = asyncio.get_running_loop(), self._changed

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        for request in self._requests:
            request.on_change = wake
        changed.set()  # For all that has happened until now.

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        self._raise_any_error()
        if self.on_first_token and any(choice.sequence.tokens for choice in self._choices):
            self.on_first_token()
            self.on_first_token = None

    def _raise_any_error(self) -> None:
        for request in self._requests:
            if request.stopped_by:
                raise unavailable(request.stopped_by)
            if isinstance(request.error, NonFiniteError):
                raise APIError(500, str(request.error))
            if request.error:
                raise self._params.api_error(request.error)

    def _whole_response(self) -> Response:
        choices = [choice.whole() for choice in self._choices]
        tokens = sum(len(choice.sequence.tokens) for choice in self._choices)
        return json_response(self._head | {"choices": choices, "usage": self._usage(tokens)})

    def _new_events(self, choice: "Choice") -> bytes:
        """An event for each new token, even if its text is held back: load tests time them."""
        events = []
        for part, tokens in choice.parts():
            self._streamed_tokens += tokens
            chunk = self._head | {"choices": [part]}
            if self._params.usage_at_end:
                throughout = self._params.usage_throughout
                chunk["usage"] = self._usage(self._streamed_tokens) if throughout else None
            events.append(_event(chunk))
        return b"".join(events)

    def _last_events(self) -> bytes:
        usage = self._head | {"choices": [], "usage": self._usage(self._streamed_tokens)}
        return (_event(usage) if self._params.usage_at_end else b"") + b"data: [DONE]\n\n"

    def _usage(self, new_tokens: int) -> Json:
        details = {}
        if self._params.cache_salt:  # Without one, the count would tell what others have sent.
            # A prompt that is scored is always computed, and only then reused.
            firsts = [each.sequences[0] for each in self._requests if not each.scored]
            details["cached_tokens"] = sum(each.cached_tokens for each in firsts)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": self.prompt_tokens + new_tokens,
            "prompt_tokens_details": details,
        }


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]

    @classmethod
    def of(cls, sequence: Sequence, index: int) -> "TokenLogprobs":
        top = sequence.top_logprobs[index] if sequence.sampling.top_logprobs else {}
        top = {token: max(value, _MIN_LOGPROB) for token, value in top.items()}
        return cls(sequence.tokens[index], max(sequence.logprobs[index], _MIN_LOGPROB), top)


class Choice(ABC):
    """One entry of a response's `choices`. It is read once: as the parts of a stream, or whole."""

    def __init__(
        self, index: int, params: CompletionParams, request: Request, sequence: Sequence
    ) -> None:
        self.request, self.sequence = request, sequence
        self._index, self._params = index, params
        self._tokenizer = tokenizer_of(request.model, "The server")
        self._reader = request.reader(sequence)
        self._started = False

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
        """The entire choice. Call this once the request has ended without an error."""
        return self._part(self._reader.read(), last=True)

    def _part(self, deltas: abc.Sequence[Delta], last: bool) -> Json:
        logprobs = None
        if self._params.logprobs:
            logprobs = [
                TokenLogprobs.of(self.sequence, d.index) for d in deltas if d.index is not None
            ]
        fields = self._fields(deltas, logprobs)
        self._started = True
        return {
            "index": self._index,
            **fields,
            "finish_reason": self._finish_reason() if last else None,
        }

    @abstractmethod
    def _fields(
        self, deltas: abc.Sequence[Delta], logprobs: list[TokenLogprobs] | None
    ) -> Json: ...

    def _finish_reason(self) -> str:
        return self._reader.finish_reason

    def _token_name(self, token: int) -> str:
        spelling = self._tokenizer.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # It is a part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatChoice(Choice):
    _calls = 0

    def _fields(self, deltas: abc.Sequence[Delta], logprobs: list[TokenLogprobs] | None) -> Json:
        message: Json = {} if self._started else {"role": "assistant"}
        text = "".join(delta.text for delta in deltas)
        calls = [self._call(call) for delta in deltas for call in delta.tool_calls]
        if text or not self._started:
            message["content"] = text or (None if calls else "")
        if thought := "".join(delta.thought for delta in deltas):
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        return {
            "delta" if self._params.stream else "message": message,
            "logprobs": None if logprobs is None else self._logprobs(logprobs),
        }

    def _call(self, call: Json) -> Json:
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        place = {"index": self._calls} if self._params.stream else {}
        self._calls += 1
        error = {"error": call["error"]} if "error" in call else {}
        return {
            **place,
            "id": call.get("id") or f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
            **error,
        }

    def _logprobs(self, logprobs: list[TokenLogprobs]) -> Json:
        """Of the message's own tokens, so not of the one that ends it."""

        def entry(token: int, logprob: float) -> Json:
            spelling = list(self._tokenizer.spelling(token))
            return {"token": self._token_name(token), "logprob": logprob, "bytes": spelling}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
            for token, logprob, top in logprobs
            if token not in self.sequence.sampling.stop_ids
        ]
        return {"content": content, "refusal": None}

    def _finish_reason(self) -> str:
        reason = super()._finish_reason()
        return "tool_calls" if self._calls and reason == "stop" else reason


class TextChoice(Choice):
    def __init__(
        self,
        index: int,
        params: CompletionParams,
        request: Request,
        sequence: Sequence,
        prompt: str | list[int],
    ) -> None:
        super().__init__(index, params, request, sequence)
        self._prompt = prompt
        self._decode = self._tokenizer.decoder(continuing=True)
        self._offset = 0  # Of the next token's text. As OpenAI's, it counts the prompt's.

    def _fields(self, deltas: abc.Sequence[Delta], logprobs: list[TokenLogprobs] | None) -> Json:
        text = "".join(delta.text for delta in deltas)
        if not self._started and (self._params.echo or logprobs is not None):
            prompt = self._prompt_text()
            self._offset = len(prompt)
            text = prompt + text if self._params.echo else text
        return {"text": text, "logprobs": None if logprobs is None else self._logprobs(logprobs)}

    def _logprobs(self, logprobs: list[TokenLogprobs]) -> Json:
        """The ending token has an entry too, since lm-eval drops the last one unseen."""
        scoring = None if self._started else self.request.scored
        offsets = self._prompt_offsets() if scoring else []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += len(self._decode(each.token))
        first = []
        if scoring:
            logprobs = [
                TokenLogprobs.of(scoring, index) for index in range(len(scoring.tokens))
            ] + logprobs
            # A client that sent ids finds them by position, so a BOS that we added has no entry.
            if len(self._echoed_ids()) > len(scoring.tokens):
                first = [self._token_name(scoring.prompt[0])]
        nulls = [None] * len(first)  # Nothing predicts the first token.
        return {
            "tokens": first + [self._token_name(each.token) for each in logprobs],
            "token_logprobs": [*nulls, *(each.logprob for each in logprobs)],
            "top_logprobs": [*nulls, *map(self._top_by_name, logprobs)],
            "text_offset": offsets,
        }

    def _top_by_name(self, logprobs: TokenLogprobs) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stays."""
        by_name: dict[str, float] = {}
        for token, logprob in [*logprobs.top.items(), (logprobs.token, logprobs.logprob)]:
            by_name.setdefault(self._token_name(token), logprob)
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


def _event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
