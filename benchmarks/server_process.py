"""A server in a process of its own on loopback, and a plain client for it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

COMMAND = (sys.executable, "-m", "gemma_jax")
PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str] | None  # None for a server on a thread of this process.
    port: int
    key: str | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, path: str, body: Any = None, **headers: str) -> http.client.HTTPConnection:
        """A GET if there is no body. Closing the connection hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        usual = {"Content-Type": "application/json"}
        if self.key:
            usual["Authorization"] = f"Bearer {self.key}"
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, usual | headers)
        return connection

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        """The status, and the JSON of the answer or a list of its events."""
        return answer(self.send(path, body, **headers))

    def metric(self, name: str, **labels: str) -> float:
        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def is_idle(self) -> bool:
        return not self.metric("gemma_jax_running") and not self.metric("gemma_jax_waiting")


def until(is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_so():
        if time.monotonic() > deadline:
            raise TimeoutError(f"It wasn't so after {PATIENCE_SECONDS} seconds.")
        time.sleep(0.05)


def answer(connection: http.client.HTTPConnection) -> tuple[int, Any]:
    with contextlib.closing(connection):
        response = connection.getresponse()
        if response.headers.get_content_type() == "text/event-stream":
            return response.status, list(events(response))
        return response.status, _strict_json(response.read())


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line.startswith(b"data: ") and line.strip() != b"data: [DONE]":
            yield _strict_json(line.removeprefix(b"data: "))


@contextlib.contextmanager
def started(
    *flags: object, key: str | None = None, command: tuple[str, ...] = COMMAND, **popen: Any
) -> Iterator[Server]:
    """`gemma-jax serve` on a free port, once it is ready. `key` is what its client will send."""
    words = [*command, "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            assert process.stdout
            port = re.search(r":(\d+)/v1$", process.stdout.readline())
            if port is None:
                raise RuntimeError(f"{words} ended with status {process.wait()}.")
            yield Server(process, int(port[1]), key)
        finally:
            process.kill()


def _strict_json(data: bytes) -> Any:
    def refuse(name: str) -> None:
        raise ValueError(f"JSON has no {name}.")

    return json.loads(data, parse_constant=refuse)
