"""Authentication, and turning each exception into a response."""

import hashlib
import hmac
import ipaddress
import re
import sys
import time
import traceback

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemma_jax.server.metrics import Metrics
from gemma_jax.server.options import ServerOptions
from gemma_jax.server.protocol import APIError

_OPEN_PATH = "/health"
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]*))(?::\d*)?")
_CLIENT_LEFT = 499  # As nginx has it.


class AuthMiddleware:
    """Checks the Host and Origin headers, and the API key."""

    def __init__(self, app: ASGIApp, options: ServerOptions, local: bool) -> None:
        """`local` says whether the server listens on loopback only."""
        self._app, self._local = app, local
        self._key = options.api_key and _digest(options.api_key.encode())
        self._hosts = {"localhost", *map(_host_name, (options.host, *options.allow_host))}
        self._origins = set(options.allow_origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check(Headers(scope=scope), scope["path"])
        await (rejection.response() if rejection else self._app)(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> APIError | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._is_own_host(_host_name(host)):
            message = f"This server isn't {host!r:.80}. If it is, start it with --allow-host."
            return APIError(403, message, code="host_not_allowed")
        # Browsers send one with every request that a page could read or put a body in.
        if origin not in (None, f"http://{host}") and not self._origins & {origin, "*"}:
            message = f"A page at {origin!r:.80} may not call this server. See --allow-origin."
            return APIError(403, message, code="origin_not_allowed")
        if self._key and path != _OPEN_PATH:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = _digest(key.strip().encode("latin-1"))
            if not hmac.compare_digest(given, self._key) or scheme.lower() != "bearer":
                message = 'The key is missing or wrong. Send "Authorization: Bearer KEY".'
                return APIError(401, message, code="invalid_api_key")
        return None

    def _is_own_host(self, name: str) -> bool:
        """A site can point its own name at this machine, and its pages then count as ours."""
        if name in self._hosts or (self._key and not self._local):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._local
        except ValueError:  # No site has a name without a dot, but containers do.
            return not self._local and bool(name) and "." not in name


def _host_name(authority: str) -> str:
    parts = _AUTHORITY.fullmatch(authority.lower())
    return (parts["v6"] or parts["name"]) if parts else authority.lower()


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them doesn't tell the key's."""
    return hashlib.sha256(key).digest()


class ErrorMiddleware:
    """Answers 500 for an unexpected exception, and counts every request in the metrics."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), None

        async def send_and_record(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            log_error("A request failed", error)
            if status is None:
                failure = APIError(500, "The server failed at this request. Its log says where.")
                await failure.response()(scope, receive, send)
            status = 500
        route = getattr(scope.get("endpoint"), "__name__", "none")
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(time.monotonic() - began)


def log_error(what: str, error: BaseException) -> None:
    """Print its type and traceback, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"{what} with {type(error).__name__}:\n{frames}", end="", file=sys.stderr, flush=True)
