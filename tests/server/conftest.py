import contextlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from unittest import mock

import pytest

from benchmarks.server_process import Server
from gemma_jax.cli import command
from gemma_jax.server import lifecycle


@contextlib.contextmanager
def in_a_thread(*flags, status=0):
    """`gemma-jax serve` in this process, which has imported JAX and compiled the demo already."""
    args, ready = command.parse(["serve", "--port=0", *map(str, flags)]), Future()

    class Watched(lifecycle.Server):
        async def startup(self, sockets):
            await super().startup(sockets)
            ready.set_result((self, sockets[0].getsockname()[1]))

    with ThreadPoolExecutor(1) as thread:
        with mock.patch.object(lifecycle, "Server", Watched):
            ended = thread.submit(args.run, args)
            wait([ready, ended], return_when=FIRST_COMPLETED)
        server, port = ready.result() if ready.done() else ended.result()
        try:
            yield Server(None, port)
        finally:
            server.should_exit = True
    assert ended.result() == status


@pytest.fixture(scope="session")
def serving():
    return in_a_thread
