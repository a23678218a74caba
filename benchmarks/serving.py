"""The server with 1, 8 and 32 clients, beside the engine alone and `transformers serve`.

Also what a JSON schema and four adapters cost. All are greedy, in float32, with prefill included.
"""

import argparse
import contextlib
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import gemma_jax as gj
from benchmarks.adapters import write_random_adapter
from benchmarks.clients import Run, run_clients
from benchmarks.many_prompts import MODEL
from benchmarks.server_process import Server, started, until
from benchmarks.workloads import WORKLOADS
from gemma_jax.checkpoints.resolve import open_checkpoint

PARTS = ("server", "engine", "costs", "batching", "plain")
REQUESTS = {1: 4, 8: 16, 32: 48}  # By the count of clients.
RANKS = (8, 16, 16, 32)
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "count": {"type": "integer"}},
    "required": ["name", "count"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 20}  # It can't end within the limit.
PEERS = {
    "batching": "transformers serve --continuous-batching",
    "plain": "transformers serve",
}


@dataclass(frozen=True)
class Load:
    model: str
    texts: list[str]
    new_tokens: int
    requests: dict[int, int]

    def prompts(self, count: int, tag: object) -> list[str]:
        """They begin with `tag`, so that no run finds another's prompts in a cache."""
        return [f"{tag}\n{text}" for text in self.texts[:count]]

    def bodies(self, count: int, tag: object, **fields: Any) -> list[dict[str, Any]]:
        usual = {"model": self.model, "max_tokens": self.new_tokens, "temperature": 0}
        return [usual | {"prompt": prompt} | fields for prompt in self.prompts(count, tag)]


def main() -> None:
    args = parse_arguments()
    tokenizer = open_checkpoint(args.model).tokenizer
    assert tokenizer
    workload = WORKLOADS[args.workload](tokenizer)
    assert workload.new_tokens
    texts = list(map(tokenizer.decode, workload.timed))
    load = Load(args.model, texts, workload.new_tokens, REQUESTS)
    if args.smoke:
        load = Load(args.model, [text[-80:] for text in texts], 4, {1: 1, 4: 4})
    runs: dict[str, dict[int, Run]] = {}
    costs: dict[str, Run] = {}
    if {"server", "costs"} & set(args.parts):
        with our_server(load) as server:
            if "server" in args.parts:
                runs["gemma-jax serve"] = served(server, load)
            if "costs" in args.parts:
                costs["neither"] = full_length(server, load, "A", ignore_eos=True)
                costs["a JSON schema"] = full_length(server, load, "B", json_schema=SCHEMA)
    if "costs" in args.parts:
        costs["four adapters"] = with_adapters(load)
    for part, name in PEERS.items():
        if part in args.parts:
            with peer(shlex.split(args.python), load.model, part == "batching") as server:
                runs[name] = served(server, load)
    if "engine" in args.parts:  # Last, since this process keeps the memory.
        runs["the engine: generate"] = generated(load)
    report(runs, costs)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="the last two are transformers'")
    add("--model", default=MODEL)
    add("--workload", choices=("unrelated", "chats"), default="unrelated")
    add("--python", default=sys.executable, metavar="COMMAND", help="with transformers[serving]")
    add("--smoke", action="store_true", help="a few short requests, to see that all of it runs")
    return parser.parse_args()


@contextlib.contextmanager
def our_server(load: Load, *flags: str) -> Iterator[Server]:
    start, rows = time.perf_counter(), max(load.requests)
    usual = ("--dtype=float32", "--warm-up=600", f"--batch-size={rows}")
    with started("--model", load.model, *usual, *flags) as server:
        print(f"Ready in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        before = server.metric("gemma_jax_compilations_total")
        yield server
        if late := server.metric("gemma_jax_compilations_total") - before:
            print(f"{late:.0f} programs were compiled while it was timed.", file=sys.stderr)


@contextlib.contextmanager
def peer(python: list[str], model: str, batching: bool) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*python, "-m", "transformers.cli.transformers", "serve", model, "--dtype=float32"]
    command += ["--host=127.0.0.1", f"--port={port}", "--log-level=error"]
    if batching:  # Its cache would otherwise take most of the memory. This holds every request.
        command += ["--continuous-batching", "--cb-num-blocks=128", "--cb-max-batch-tokens=512"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, text=True, process_group=0
    ) as process:
        server = Server(process, port)

        def is_ready() -> bool:
            if process.poll() is not None:
                raise SystemExit(f"{command} ended early.")
            with contextlib.suppress(OSError, http.client.HTTPException):
                return server.ask("/health")[0] == 200
            return False

        try:
            until(is_ready)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its model is in a child process.


def served(server: Server, load: Load) -> dict[int, Run]:
    run_clients(server, load.bodies(2, "Warm", max_tokens=2), 2)
    return {
        clients: noted(run_clients(server, load.bodies(count, clients), clients))
        for clients, count in load.requests.items()
    }


def generated(load: Load) -> dict[int, Run]:
    """With all the prompts at once, and as many rows as there would be clients."""
    runs = {}
    model = gj.load(load.model, dtype="float32")
    for rows, count in load.requests.items():
        for _ in ("compiling", "timed"):  # Nothing is cached from one call to the next.
            start = time.perf_counter()
            prompts = load.prompts(count, rows)
            outs = model.generate(prompts, max_new_tokens=load.new_tokens, batch_size=rows)
        tokens = sum(len(out.tokens) for out in outs)
        runs[rows] = noted(Run(tokens, time.perf_counter() - start))
    return runs


def full_length(server: Server, load: Load, tag: str, **fields: Any) -> Run:
    """A full batch in which every request runs to its limit, so that the work is the same."""
    rows = max(load.requests)
    return noted(run_clients(server, load.bodies(rows, tag, **fields), rows))


def with_adapters(load: Load) -> Run:
    rows = max(load.requests)
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            f"--lora={number}={write_random_adapter(load.model, Path(folder, str(number)), rank)}"
            for number, rank in enumerate(RANKS)
        ]
        with our_server(load, *flags) as server:
            bodies = load.bodies(rows, "A", ignore_eos=True)
            mixed = [body | {"model": str(i % len(RANKS))} for i, body in enumerate(bodies)]
            return noted(run_clients(server, mixed, rows))


def noted(run: Run) -> Run:
    print(f"{run.tokens:,} tokens in {run.seconds:.1f} s", file=sys.stderr)
    return run


def report(runs: dict[str, dict[int, Run]], costs: dict[str, Run]) -> None:
    """Markdown tables."""
    ours = runs.get("gemma-jax serve")
    print("| Clients | | Tokens | Tokens/s | Ours to it | First token: median | 99th percentile |")
    print("|---" * 7 + "|")
    for clients in next(iter(runs.values()), {}):
        for name, by_clients in runs.items():
            run, waits = by_clients[clients], ["", ""]
            if run.first_token_seconds:
                waits = [f"{s:.2f} s" for s in np.percentile(run.first_token_seconds, (50, 99))]
            ratio = f"{ours[clients].rate / run.rate:.2f}×" if ours else ""
            cells = [str(clients), name, f"{run.tokens:,}", f"{run.rate:.1f}", ratio, *waits]
            print("|", " | ".join(cells), "|")
    if costs:
        print("\n| A full batch with | Tokens | Tokens/s | Cost |\n" + "|---" * 4 + "|")
    for name, run in costs.items():
        cost = 1 - run.rate / costs["neither"].rate
        print(f"| {name} | {run.tokens:,} | {run.rate:.1f} | {cost:.0%} |")


if __name__ == "__main__":
    main()
