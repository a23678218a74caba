"""Sends the engine the commonest kinds of request, so that no client waits for their compiling.

They are real requests, so they have the shardings of later ones and reach every process.
"""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.orders import Order
from gemma_jax.api.relay import RelayEngine
from gemma_jax.engine.prefixes import MIN_SHARED_PREFIX
from gemma_jax.errors import GemmaJaxError


def warm_up(engine: RelayEngine, seconds: float) -> None:
    """No round begins after `seconds`. The next start gets further, from the programs on disk."""
    deadline = time.monotonic() + seconds
    _prepare_text(engine)
    for orders in _rounds(engine):
        for submitted in engine.place(orders) or []:
            submitted.result()
        if time.monotonic() > deadline:
            return


def _prepare_text(engine: RelayEngine) -> None:
    """Start the template's process, and index the vocabulary for grammars."""
    options = GenerationOptions(max_new_tokens=1, regex="a")
    for adapter in engine.lineup.names:
        with contextlib.suppress(GemmaJaxError):  # The model may have no template.
            Order.of(engine.lineup, [{"role": "user", "content": "a"}], options, adapter)


def _rounds(engine: RelayEngine) -> Iterator[list[Order]]:
    """The most needed come first."""
    limits, pool = engine.limits, engine.limits.reserved_shape
    longest = (pool.length or limits.context_length) - 2
    tokens = itertools.cycle(range(engine.lineup.find(None)[1].config.vocab_size))

    def order(length: int, **options: Any) -> Order:
        """No two begin alike, so each is computed."""
        prompt = [next(tokens)] * max(1, min(length, longest))
        return Order(prompt, GenerationOptions(max_new_tokens=2, ignore_eos=True, **options))

    yield [order(2, temperature=1.0)]
    yield [order(2), order(2)]  # They are packed into one call.
    yield [
        order(2 * MIN_SHARED_PREFIX, temperature=1.0, num_return=2)
    ]  # One row is copied to another.
    for width in reversed(limits.widths(pool)):
        yield [order(2) for _ in range(min(width, limits.max_rows))]
    yield [order(limits.single_chunks[-1].length)]
    yield [order(2, temperature=1.0, top_p=0.5)]
    yield [dataclasses.replace(order(2, top_logprobs=1), scores_prompt=True)]
