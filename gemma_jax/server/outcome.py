"""The outermost layer: it turns each exception into an answer, and counts how requests end."""

import sys
import time
import traceback

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemma_jax.server.metrics import Metrics
from gemma_jax.server.wire import APIError

_CLIENT_LEFT = 499  # As nginx has it.


class ErrorMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), None

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            log_fault("A request failed", error)
            if status is None:
                refusal = APIError(500, "The server failed at this request. Its log says where.")
                await refusal.response()(scope, receive, send)
            status = 500
        route = getattr(scope.get("endpoint"), "__name__", "none")
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(time.monotonic() - began)


def log_fault(what: str, error: BaseException) -> None:
    """Its type and its place, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"{what} with {type(error).__name__}:\n{frames}", end="", file=sys.stderr, flush=True)
