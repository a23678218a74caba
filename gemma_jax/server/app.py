"""The application: its routes, its middleware and its metrics. Read this file first."""

import hashlib
import hmac
import ipaddress
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator

import jax
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemma_jax.api.loaded import as_ids, tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.errors import GemmaJaxError
from gemma_jax.server.embeddings import EmbeddingService
from gemma_jax.server.options import ServerOptions
from gemma_jax.server.protocol import (
    APIError,
    bad_field,
    boolean_field,
    json_response,
    parse_fields,
    read_body,
)
from gemma_jax.server.requests import chat_messages, thinking_field
from gemma_jax.server.service import BaseService, CompletionService, Worker
from gemma_jax.text.chat_template import render_chat, render_prompt
from gemma_jax.text.messages import Json

_OPEN_PATH = "/health"
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]*))(?::\d*)?")
_CLIENT_LEFT = 499  # As nginx has it.

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
# The engine's counts of computed and of reused tokens are left out. How they change around a
# request would tell its client how much of the prompt another has sent.
_COUNTERS = {
    "embedded_tokens": "Tokens that an embedding model has read.",
    "new_tokens": "Tokens that were generated.",
    "row_steps": "Decode steps times their rows, idle ones included.",
}
_GAUGES = {"running": "Sequences in the batch.", "waiting": "Sequences in the queue."}


def make_app(service: BaseService, options: ServerOptions, local: bool) -> Starlette:
    """`local` says whether the server listens on loopback only."""
    metrics = Metrics(service.engine)
    middleware = [Middleware(ErrorMiddleware, metrics)]
    if options.allow_origin:  # Before the key's check, since a CORS preflight has no key.
        cors = Middleware(CORSMiddleware, options.allow_origin, ("GET", "POST"), ("*",))
        middleware.append(cors)
    middleware.append(Middleware(AuthMiddleware, options, local))
    app = Starlette(
        routes=ROUTES,
        middleware=middleware,
        exception_handlers={APIError: _api_error, HTTPException: _no_such_route},
    )
    app.router.redirect_slashes = False
    app.state.service, app.state.metrics, app.state.created = service, metrics, int(time.time())
    return app


async def chat_completions(request: Request) -> Response:
    return await _generate(request, chat=True)


async def completions(request: Request) -> Response:
    return await _generate(request, chat=False)


async def embeddings(request: Request) -> Response:
    service = _service(request)
    if not isinstance(service, EmbeddingService):
        advice = "Serve an embedding model, such as google/embeddinggemma-2."
        raise APIError(
            400, f"This model generates text, and gives no embeddings. {advice}", "model"
        )
    return await service.answer(request)


async def models(request: Request) -> Response:
    cards = [_card(request, name) for name in _service(request).models]
    return json_response({"object": "list", "data": cards})


async def model(request: Request) -> Response:
    return json_response(_card(request, request.path_params["name"]))


async def tokenize(request: Request) -> Response:
    return await _with_model(request, _tokenized)


async def detokenize(request: Request) -> Response:
    return await _with_model(request, _detokenized)


async def tokenizer_info(request: Request) -> Response:
    _, found = _service(request).find_model(dict(request.query_params))
    tokenizer = tokenizer_of(found, "Tokenising")
    special_tokens = {"eos_token": None, **tokenizer.special_tokens}
    return json_response(special_tokens | {"chat_template": tokenizer.chat_template})


async def health(request: Request) -> Response:
    """This route needs no key, so it doesn't say why the engine has stopped."""
    if _service(request).engine.stopped_by:
        return json_response({"status": "stopped"}, 503)
    return json_response({"status": "ok"})


async def metrics(request: Request) -> Response:
    text = prometheus.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/models", models),
    Route("/v1/models/{name:path}", model),
    Route("/tokenize", tokenize, methods=["POST"]),
    Route("/detokenize", detokenize, methods=["POST"]),
    Route("/tokenizer_info", tokenizer_info),
    Route("/health", health),
    Route("/metrics", metrics),
]


def _service(request: Request) -> BaseService:
    return request.app.state.service


async def _generate(request: Request, chat: bool) -> Response:
    began, metrics = time.monotonic(), request.app.state.metrics
    service = _service(request)
    if not isinstance(service, CompletionService):
        raise APIError(400, "This is an embedding model. Use /v1/embeddings.", "model")
    response = await service.start(await read_body(request), chat)
    metrics.prompt_tokens.inc(response.prompt_tokens)
    response.on_first_token = lambda: metrics.first_token.observe(time.monotonic() - began)
    return response


async def _with_model(request: Request, answer: Callable[[Model, Json], Json]) -> Response:
    service, body = _service(request), await read_body(request)

    def work() -> Response:
        fields = parse_fields(body)
        return json_response(answer(service.find_model(fields)[1], fields))

    return await service.in_thread(work, templated=True)


def _card(request: Request, name: str) -> Json:
    _, found = _service(request).find_model({"model": name})
    return {
        "id": name,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "gemma-jax",
        "max_model_len": found.config.context_length,
    }


async def _api_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, APIError)
    return error.response()


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = ", ".join(route.path_format for route in ROUTES)
    message = f"There is no {request.method} {request.scope['path']!r:.80}. The routes: {routes}."
    return json_response(
        APIError(error.status_code, message).as_json(), error.status_code, error.headers
    )


def _tokenized(model: Model, fields: Json) -> Json:
    tokenizer, context = tokenizer_of(model, "Tokenising"), model.config.context_length
    field = "messages" if "messages" in fields else "prompt"
    tools, thinking = fields.get("tools"), thinking_field(fields) is not None
    try:
        if field == "prompt":
            add_bos = boolean_field(fields, "add_special_tokens", default=True)
            ids = tokenizer.encode(fields.get("prompt"), add_bos)  # type: ignore[arg-type]
        elif boolean_field(fields, "add_generation_prompt", default=True):
            ids = render_prompt(tokenizer, _messages(fields, context), tools, thinking)
        else:
            ids = render_chat(tokenizer, _messages(fields, context), False, tools, thinking)
    except GemmaJaxError as error:
        raise APIError(400, f"In {field}: {error}", field) from None
    return {"tokens": ids, "count": len(ids), "max_model_len": context}


def _detokenized(model: Model, fields: Json) -> Json:
    tokens = fields.get("tokens")
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise bad_field("tokens", "must be a list of token ids.")
    try:
        ids = as_ids(model.config, tokens)
    except GemmaJaxError as error:
        raise APIError(400, f"In tokens: {error}", "tokens") from None
    return {"prompt": tokenizer_of(model, "Tokenising").decode(ids)}


def _messages(fields: Json, context: int) -> list[Json]:
    others = {name: value for name, value in fields.items() if name != "add_generation_prompt"}
    return chat_messages(others, context)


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

    def __init__(self, app: ASGIApp, metrics: "Metrics") -> None:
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


class Metrics(Collector):
    """What /metrics shows. No label comes from a request."""

    def __init__(self, engine: Worker) -> None:
        self._engine, self._after_warm_up = engine, engine.stats()
        self.registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter(
            "gemma_jax_requests",
            "Requests that have ended. 499 is for a client that left.",
            ("route", "status"),
            registry=registry,
        )
        self.seconds = prometheus.Histogram(
            "gemma_jax_request_seconds",
            "From a request's arrival to its end.",
            ("route",),
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = prometheus.Histogram(
            "gemma_jax_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.prompt_tokens = prometheus.Counter(
            "gemma_jax_prompt_tokens",
            "Tokens in the prompts that were queued, cached or not.",
            registry=registry,
        )
        self._compilations = prometheus.Counter(
            "gemma_jax_compilations",
            "Programs compiled, or read from disk, since the warm-up.",
            registry=registry,
        )
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, about in _COUNTERS.items():
            if name in stats:  # Each kind of model has only its own.
                count = stats[name] - self._after_warm_up[name]
                yield CounterMetricFamily(f"gemma_jax_{name}", about, count)
        for name, about in _GAUGES.items():
            yield GaugeMetricFamily(f"gemma_jax_{name}", about, stats[name])

    def _on_jax_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            self._compilations.inc()
