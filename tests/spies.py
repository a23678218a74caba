"""Ways to watch what decoding does."""

import contextlib

import jax

import gemma_jax as gj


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


def named(events, *stages):
    """How many of those programs are one of the engine's `stages`."""
    return sum(event.get("fun_name") in {f"jit({stage})" for stage in stages} for event in events)


def counted(model, prompt, **options):
    """One request's result, and the counters of the engine that ran it."""
    with gj.Engine(model, batch_size=options.pop("batch_size", None)) as engine:
        return engine.submit(prompt, **options).result(), engine.stats()
