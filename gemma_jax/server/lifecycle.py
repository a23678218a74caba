"""Runs the server: takes the port, warms up, serves until a signal, and shuts down cleanly."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import cast

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from gemma_jax import processes
from gemma_jax.api.engine import Engine
from gemma_jax.api.generation_config import check_settings, options_for
from gemma_jax.api.model import Model
from gemma_jax.errors import EngineError, GemmaJaxError, GemmaJaxWarning, Option
from gemma_jax.server.app import make_app
from gemma_jax.server.embeddings import EmbeddingService, EmbeddingWorker
from gemma_jax.server.middleware import log_error
from gemma_jax.server.options import ServerOptions
from gemma_jax.server.service import BaseService, CompletionService, Worker
from gemma_jax.server.warmup import warm_up

_BACKLOG = 2048
_FLUSH_SECONDS = 1.5  # For clients to take their errors. One that doesn't read is dropped.
_KEEP_ALIVE_SECONDS = 75  # Above clients' limits, so that none sends on a closing connection.
_LEADER_SECONDS = 60  # That process 0 may take to finish its call and say that it has closed.
_TICKS_PER_SECOND = 10  # How often uvicorn calls `on_tick`.
MAX_STALLED_SECONDS = 30
_MIN_PROGRESS_BYTES = 16 << 10  # Of a request, in that time. A trickle can't hold a connection.


def serve_completions(
    engine: Engine, name: str, options: ServerOptions, listener: "Listener | None"
) -> int:
    """Serve until a signal, and return the exit status. Only process 0 has a `listener`."""
    for model in engine.loras.models:  # Only the operator can fix a generation_config.json.
        check_settings(model, options_for(model, {}))
    if listener is None:
        _follow(engine, options.grace)
        return 0
    if options.warm_up_seconds:
        warm_up(engine, options.warm_up_seconds)
    return _serve(CompletionService(engine, name, options.max_queue), options, listener)


def serve_embeddings(model: Model, name: str, options: ServerOptions, listener: "Listener") -> int:
    with EmbeddingWorker(model) as worker:
        worker.warm_up(options.warm_up_seconds)
        return _serve(EmbeddingService(worker, {name: model}, options.max_queue), options, listener)


def _serve(service: BaseService, options: ServerOptions, listener: "Listener") -> int:
    ready_line = f"Serving {', '.join(service.models)} at {listener.url}/v1"
    app = make_app(service, options, listener.is_local)
    server = Server(app, service.engine, options.grace, ready_line)
    # A warning about a request may quote it, and nothing of a request may be logged. Those of the
    # engine's own thread, such as a kernel that fails to compile, point at `threading`.
    warnings.filterwarnings("ignore", category=GemmaJaxWarning, module="(?!threading$)")
    listener.open()
    server.run([listener.socket])
    if server.interrupted:
        raise KeyboardInterrupt
    return 1 if server.failed else 0


def _follow(engine: Engine, grace: float) -> None:
    """Run on the other hosts. A signal doesn't end them at once, since process 0 needs them."""

    def leave_later(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        timer = threading.Timer(grace + _LEADER_SECONDS, os.kill, (os.getpid(), number))
        timer.daemon = True
        timer.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, leave_later)
    engine.follow()


@contextlib.contextmanager
def listening(
    options: ServerOptions, spell: Callable[[Option], str]
) -> Iterator["Listener | None"]:
    """Only process 0 listens. If it can't, the others must hear of it or they would wait."""
    listener, problem = None, None
    if processes.is_leader():
        try:
            listener = Listener(options.host, options.port)
        except GemmaJaxError as error:
            problem = error.spelled(spell)
    if problem := processes.from_leader(problem):
        raise GemmaJaxError(problem)
    with listener.socket if listener else contextlib.nullcontext():
        yield listener


class Listener:
    """It takes the port at once, so that a clash shows before the model is loaded."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            self.socket = socket.socket(family, kind, protocol)
        except (OSError, UnicodeError) as error:
            raise _listen_error(host, port, error) from None
        try:
            # Or the closed connections of an earlier run would hold the port for a minute.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            self.socket.bind(address)
        except OSError as error:
            self.socket.close()
            raise _listen_error(host, port, error) from None

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def open(self) -> None:
        """Start to accept connections, which were refused until now."""
        try:
            self.socket.listen(_BACKLOG)
        except OSError as error:  # Another server was started with this one, and was ready first.
            host, port = self.socket.getsockname()[:2]
            raise _listen_error(host, port, error) from None


class Server(uvicorn.Server):
    """Uvicorn's server, with a grace period for running requests and a watch on the engine."""

    def __init__(self, app: ASGIApp, engine: Worker, grace: float, ready_line: str) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            # Its logs would have what clients put in a URL.
            access_log=False,
            log_config=None,
            log_level="critical",
        )
        super().__init__(config)
        self._engine, self._grace, self._ready_line = engine, grace, ready_line
        self._deadline = 0.0  # For the requests that are running, once there was a signal.
        self.interrupted = self.failed = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(self._ready_line, flush=True)

    async def on_tick(self, counter: int) -> bool:
        if self._engine.stopped_by and not self.failed:
            self.failed = True
            log_error("The engine failed", self._engine.stopped_by.__cause__ or Exception())
        if counter % _TICKS_PER_SECOND == 0:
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
        await asyncio.wait([closing], timeout=_FLUSH_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True
        await closing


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


def _listen_error(host: str, port: int, error: Exception) -> GemmaJaxError:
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
