"""Compiles the programs that ordinary traffic needs, before the server says that it is ready.

It sends real requests, so they have the shardings of later ones and reach every process.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

from gemma_jax.api.engine import Engine
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.request import Request
from gemma_jax.engine.prefix_cache import MIN_SHARED_PREFIX
from gemma_jax.errors import GemmaJaxError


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
