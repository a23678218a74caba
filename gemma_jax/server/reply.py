"""Sends an exchange's answer as it comes, and frees its rows as soon as the client leaves.

The engine never waits for a client: tokens stay with their request until they are read here.
"""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemma_jax.errors import GemmaJaxError
from gemma_jax.server.exchange import CompletionResponse, event
from gemma_jax.server.wire import APIError, json_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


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
