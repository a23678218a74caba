"""Serve a model and its adapters to OpenAI's clients.

examples:
  gemma-jax serve
  gemma-jax serve --model google/gemma-2-2b-it --lora french=out/french --lora sql=out/sql
  gemma-jax serve --model google/embeddinggemma-2
  GEMMA_JAX_API_KEY=secret gemma-jax serve --model ./tuned --host 0.0.0.0
"""

import argparse
import dataclasses
import importlib.util
import os
import re
import secrets

from gemma_jax import processes
from gemma_jax.api.engine import Engine
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import ListOptions
from gemma_jax.cli import flags
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.progress import note
from gemma_jax.server.options import KEY_VARIABLE, ServerOptions

_EXTRA = ("starlette", "uvicorn", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    flags.add_flags(group, ServerOptions)
    flags.add_flags(group, ListOptions, only=["batch_size"])
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise GemmaJaxError(
            f"Serving needs {', '.join(missing)}. Run: pip install 'gemma-jax[server]'"
        )
    from gemma_jax.server import lifecycle  # Not at the top, since --help needs no extra.

    options = _options(args)
    batch_size = ListOptions.of(flags.given(args, ListOptions)).batch_size
    name = options.name or args.model or "demo"
    adapters = _adapters(options, name)
    with lifecycle.listening(options, flags.spelling(args)) as listener:
        model = flags.load_model(args, loras=list(adapters.values()))
        tokenizer_of(model, "The server")
        if listener and not listener.is_local:
            options = _with_key(options, listener.url)
        if model.config.embedding_size:
            _check_for_embedding(args, model)
            assert listener
            return lifecycle.serve_embeddings(model, name, options, listener)
        with Engine(model, batch_size, adapters, _reserved_tokens=options.pool_tokens) as engine:
            return lifecycle.serve_completions(engine, name, options, listener)


def _check_for_embedding(args: argparse.Namespace, model: Model) -> None:
    for name in ("lora", "batch_size", "pool_tokens"):
        if getattr(args, name) is not None:
            model.config.check_generates(Option(name))
    if processes.several():
        raise GemmaJaxError("An embedding model is served by one process. Start a server on each.")


def _with_key(options: ServerOptions, url: str) -> ServerOptions:
    if options.api_key or options.no_api_key:
        return options
    key = secrets.token_urlsafe(32)
    note(
        f"Other machines can reach {url}, so clients need a key. Set {KEY_VARIABLE} to keep one "
        f"between runs. The key for this run: {key}"
    )
    return dataclasses.replace(options, api_key=key)


def _options(args: argparse.Namespace) -> ServerOptions:
    given = {"api_key": os.environ.get(KEY_VARIABLE)} | flags.given(args, ServerOptions)
    # An empty key is most often a variable that wasn't set, and must not leave the server open.
    if given["api_key"] is not None and not re.fullmatch(r"[!-~]+", given["api_key"]):
        raise GemmaJaxError(
            f"The key in --api-key or {KEY_VARIABLE} is empty, or has a space or a character "
            "outside ASCII. Give another."
        )
    if given["api_key"] and args.no_api_key:
        raise GemmaJaxError(
            Option("no_api_key"), f" can't go with a key in --api-key or {KEY_VARIABLE}. Drop one."
        )
    origins = [origin.rstrip("/").lower() for origin in args.allow_origin or ()]
    for origin in origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
            raise GemmaJaxError(
                Option("allow_origin", origin), " must look like http://localhost:3000."
            )
    return ServerOptions.of(given | {"allow_origin": tuple(origins)})


def _adapters(options: ServerOptions, base: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in options.lora:
        name, _, path = pair.partition("=")
        if not name or not path:
            raise GemmaJaxError(Option("lora", pair), " must look like french=out/lora.")
        if name == base or name in adapters:
            raise GemmaJaxError(f"Two models are named {name!r}. Give each --lora its own name.")
        adapters[name] = path
    return adapters
