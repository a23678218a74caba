"""Ways to watch what decoding does."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from gemma_jax.decode import steps
from gemma_jax.decode.context import Context


@contextlib.contextmanager
def compilations():
    """A list with an entry for each program that XLA compiles, however small."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def programs_run():
    """A list with each program's function and arguments, and the cache's lengths after it."""
    calls, run = [], Context.run

    def spy(context, function, *args, **static):
        result = run(context, function, *args, **static)
        length = np.array(context.cache.length)
        calls.append(SimpleNamespace(function=function, args=args, length=length))
        return result

    with mock.patch.object(Context, "run", spy):
        yield calls


def tokens_prefilled(calls):
    return sum(call.args[1].sum() for call in calls if call.function is steps.prefill)
