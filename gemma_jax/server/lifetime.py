"""Runs the server until a signal, and then ends it cleanly."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import cast

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from gemma_jax.api.engine import Engine
from gemma_jax.errors import EngineError
from gemma_jax.server.front import Worker
from gemma_jax.server.outcome import log_fault

_LAST_WORDS_SECONDS = 1.5  # For clients to take their errors. One that doesn't read is dropped.
_IDLE_SECONDS = 75  # Above clients' own limits, so that none sends on a connection as it closes.
_LEADER_SECONDS = 60  # That process 0 may take to finish its call and say that it has closed.

_TICKS_A_SECOND = 10  # Uvicorn's.
MAX_STALLED_SECONDS = 30
_MIN_PROGRESS_BYTES = 16 << 10  # Of a request, in that time. A trickle can't hold a connection.


class Connection(H11Protocol):
    """Drops a client that stops sending its request or reading the reply.

    Uvicorn's only limit is on the wait between two requests.
    """

    _stalled_seconds = 0
    _received = 0  # Bytes, since the client last made progress.
    _unsent = 0  # Bytes, a second ago.

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._stalled_seconds = self._received = 0
        super().on_response_complete()

    def count_second(self) -> None:
        """Counted and not timed, so that a pause of the server's own isn't held against clients."""
        unsent = self.transport.get_write_buffer_size()
        between_requests = self.timeout_keep_alive_task is not None
        owes_request = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not between_requests
        progressed = self._received >= _MIN_PROGRESS_BYTES or unsent < self._unsent
        self._unsent = unsent
        if progressed or not (owes_request or unsent):
            self._stalled_seconds = self._received = 0
            return
        self._stalled_seconds += 1
        if self._stalled_seconds >= MAX_STALLED_SECONDS:
            self.transport.abort()  # `close` would wait for the client to read.


class Server(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, engine: Worker, grace: float, on_ready: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            # Its logs would have what clients put in a URL.
            access_log=False,
            log_config=None,
            log_level="critical",
        )
        super().__init__(config)
        self._engine, self._grace, self._on_ready = engine, grace, on_ready
        self._deadline = 0.0  # For the requests that are running, once there was a signal.
        self.interrupted = self.failed = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        if self._engine.stopped_by and not self.failed:
            self.failed = True
            log_fault("The engine failed", self._engine.stopped_by.__cause__ or Exception())
        if counter % _TICKS_A_SECOND == 0:
            for connection in list(self.server_state.connections):
                cast(Connection, connection).count_second()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the grace."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._grace)
        self.should_exit, self.interrupted = True, sig == signal.SIGINT

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and time.monotonic() < self._deadline:
            await asyncio.wait([closing], timeout=0.1)
        self._engine.stop(EngineError("The server is shutting down. Send the request again."))
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True
        await closing


def follow(engine: Engine, grace: float) -> None:
    """On the other hosts. They get a signal when process 0 does, which needs them to finish."""

    def leave_later(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        timer = threading.Timer(grace + _LEADER_SECONDS, os.kill, (os.getpid(), number))
        timer.daemon = True
        timer.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, leave_later)
    engine.follow()
