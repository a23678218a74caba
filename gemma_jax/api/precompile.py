"""Compiles a call's programs before the weights are there.

The call gets a dry run as far as its first token: the real scheduler drives a runner that compiles
each program and runs none. JAX keeps what it compiled, and the real call finds it.
"""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from gemma_jax.api.generation import default_batch_size, make_requests
from gemma_jax.api.loaded import LoadedModel
from gemma_jax.api.options import GenerationOptions
from gemma_jax.devices.placement import free_memory
from gemma_jax.devices.plan import device_bytes
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.runner import DryRunner, Weights
from gemma_jax.engine.scheduler import Decode, Result, Scheduler


class FirstCall(NamedTuple):
    prompt: list[int]
    options: GenerationOptions
    streamed: bool


@contextlib.contextmanager
def precompiling(model: LoadedModel, call: FirstCall) -> Iterator[None]:
    """Compile for an abstract model on another thread. Leaving the block waits for it."""
    runner = _UntilFirstToken(_weights_to_come(model))
    with ThreadPoolExecutor(1) as thread:
        dry_run = thread.submit(_dry_run, runner, model, call)
        try:
            yield
            wait([dry_run])  # Any error is dropped, since the real call will meet it too.
        finally:
            runner.over.set()


class _UntilFirstToken(DryRunner):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.over = threading.Event()

    def decode(self, call: Decode) -> Result:
        self.over.set()  # What follows depends on the tokens.
        return super().decode(call)


def _dry_run(runner: _UntilFirstToken, model: LoadedModel, call: FirstCall) -> None:
    options = call.options
    if options.num_beams > 1:  # A search has a loop of its own, which no scheduler drives.
        return
    if options.draft is not None:  # Up to the first token, every source of guesses is alike.
        options = dataclasses.replace(options, draft="prompt")
    (request,) = make_requests(model, [call.prompt], options, call.streamed)
    core = EngineCore(runner.weights, default_batch_size(options, None))
    core.scheduler = Scheduler(runner, core.limits)
    request.check_room(core)
    request.start(core)
    core.run_until(lambda: not core.busy or runner.over.is_set())


def _weights_to_come(model: LoadedModel) -> Weights:
    """With the memory that will be free once they are loaded."""
    device = next(iter(model.params.final_norm.sharding.device_set))
    memory = min(free_memory(device) - device_bytes(model.params), sys.maxsize)
    return Weights(model.config, model.params, model.target, model.cache_dtype, memory)
