"""The application: its routes and its middleware. Read this file first."""

import time
from collections.abc import Callable

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gemma_jax.api.loaded import as_ids, tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.errors import GemmaJaxError
from gemma_jax.server.embeddings import EmbeddingService
from gemma_jax.server.metrics import Metrics
from gemma_jax.server.middleware import AuthMiddleware, ErrorMiddleware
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
from gemma_jax.server.service import BaseService, CompletionService
from gemma_jax.text.chat_template import render_chat, render_prompt
from gemma_jax.text.messages import Json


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
