"""The server's life: its socket, its warm-up, running until a signal, and a clean end.

They are real requests, so they have the shardings of later ones and reach every process.
"""

import asyncio
import contextlib
import errno
import ipaddress
import itertools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self, cast

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from gemma_jax.api.engine import Engine
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.request import Request
from gemma_jax.engine.prefix_cache import MIN_SHARED_PREFIX
from gemma_jax.errors import EngineError, GemmaJaxError, Option
from gemma_jax.server.middleware import log_fault
from gemma_jax.server.service import Worker

_BACKLOG = 2048

_LAST_WORDS_SECONDS = 1.5  # For clients to take their errors. One that doesn't read is dropped.
_IDLE_SECONDS = 75  # Above clients' own limits, so that none sends on a connection as it closes.
_LEADER_SECONDS = 60  # That process 0 may take to finish its call and say that it has closed.

_TICKS_A_SECOND = 10  # Uvicorn's.
MAX_STALLED_SECONDS = 30
_MIN_PROGRESS_BYTES = 16 << 10  # Of a request, in that time. A trickle can't hold a connection.


class Listener:
    """It takes the port at once, so that a clash shows before the model is loaded."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            self.socket = socket.socket(family, kind, protocol)
        except (OSError, UnicodeError) as error:
            raise _unusable(host, port, error) from None
        try:
            # Or the closed connections of an earlier run would hold the port for a minute.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            self.socket.bind(address)
        except OSError as error:
            self.socket.close()
            raise _unusable(host, port, error) from None

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def open(self) -> None:
        """Until now, connections were refused."""
        try:
            self.socket.listen(_BACKLOG)
        except OSError as error:  # Another server was started with this one, and was ready first.
            host, port = self.socket.getsockname()[:2]
            raise _unusable(host, port, error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()


def _unusable(host: str, port: int, error: Exception) -> GemmaJaxError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return GemmaJaxError(
            f"Port {port} of {host} is in use. Pass another, or ",
            Option("port", 0),
            " for any that is free.",
        )
    cause = getattr(error, "strerror", None) or error
    return GemmaJaxError(
        f"Can't listen on port {port} of {host!r:.80} ({cause}). Check ",
        Option("host"),
        " and ",
        Option("port"),
        ".",
    )


def warm_up(engine: Engine, seconds: float) -> None:
    """No round begins after `seconds`. The next start gets further, from the programs on disk."""
    deadline = time.monotonic() + seconds
    _prepare_text(engine)
    for requests in _rounds(engine):
        engine.add(requests)
        for request in requests:
            request.result()
        if time.monotonic() > deadline:
            return


def _prepare_text(engine: Engine) -> None:
    """Start the template's process, and index the vocabulary for grammars."""
    options = GenerationOptions(max_new_tokens=1, regex="a")
    for model in engine.loras.models:
        with contextlib.suppress(GemmaJaxError):  # The model may have no template.
            Request(model, [{"role": "user", "content": "a"}], options)


def _rounds(engine: Engine) -> Iterator[list[Request]]:
    """The most needed come first."""
    limits, pool = engine.scheduler_config, engine.scheduler_config.reserved_shape
    longest = (pool.length or limits.context_length) - 2
    model = engine.loras.models[0]
    tokens = itertools.cycle(range(model.config.vocab_size))

    def request(length: int, scored_from: int | None = None, **options: Any) -> Request:
        """No two begin alike, so each is computed."""
        prompt = [next(tokens)] * max(1, min(length, longest))
        checked = GenerationOptions(max_new_tokens=2, ignore_eos=True, **options)
        return Request(model, prompt, checked, streamed=True, scored_from=scored_from)

    yield [request(2, temperature=1.0)]
    yield [request(2), request(2)]  # They are packed into one call.
    yield [
        request(2 * MIN_SHARED_PREFIX, temperature=1.0, num_return=2)
    ]  # One row is copied to another.
    for width in reversed(limits.widths(pool)):
        yield [request(2) for _ in range(min(width, limits.max_rows))]
    yield [request(limits.single_chunks[-1].length)]
    yield [request(2, temperature=1.0, top_p=0.5)]
    yield [request(2, scored_from=1, top_logprobs=1)]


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
