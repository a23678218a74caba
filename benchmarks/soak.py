"""Mixed requests to the demo's server, a fifth of them bad or abandoned.

Each good one must equal the same request sent alone, and the server's memory must stay flat.
"""

import argparse
import contextlib
import functools
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.adapters import write_random_adapter
from benchmarks.server_process import Server, events, started, until
from gemma_jax.checkpoints.sources import DEMO

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"temperature": 2, "top_p": 0.95, "n": 2},
    {"temperature": 2, "top_k": 5, "presence_penalty": 1.5},
    {"temperature": 0, "stop": ["ine", "en, e"]},
    {"logit_bias": {"300": 8}, "min_tokens": 2, "frequency_penalty": 0.5},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"choices": ["yes", "no", "🙂"]},
    {"logprobs": True},
]
BAD: list[tuple[Any, int]] = [
    (b'{"prompt": "one', 400),
    ({"prompt": [2, -1]}, 400),
    ({"prompt": "one", "logit_bias": {"512": 1}}, 400),
    ({"prompt": "one", "max_tokens": 10**6}, 400),
    ({"prompt": "one", "model": "absent"}, 404),
    ({"prompt": "one", "n": 10**6}, 400),
    ({"prompt": "one", "json_schema": {"not": {"type": "string"}}}, 400),
    ({"prompt": "\ud800"}, 400),
]
MAX_GROWTH = 0.05  # Of the memory, from the end of the first fifth to the end.
_LOGPROB_TOLERANCE = 1e-3  # Products round differently at each width of a step.


@dataclass(frozen=True)
class Report:
    good: int
    bad: int
    abandoned: int
    faults: list[str]
    memory: list[float]  # Resident bytes, after each fifth.


def good_request(rng: random.Random, models: list[str]) -> tuple[str, dict[str, Any]]:
    body = {
        "model": rng.choice(models),
        "seed": rng.randrange(99),
        "max_tokens": rng.randint(2, 24),
    }
    body |= rng.choice(OPTIONS)
    first, last = sorted(rng.sample(range(len(WORDS)), 2))
    if rng.random() < 0.5:
        turn = {"role": "user", "content": f"Count from {WORDS[first]} to {WORDS[last]}."}
        return CHAT, body | {"messages": [turn]}
    if "logprobs" in body:
        body |= {"logprobs": 2, "echo": True}
    # Some share a start that is long enough to wrap the demo's ring.
    start = " ".join(WORDS * rng.choice((0, 0, 2, 16)))
    return TEXT, body | {"prompt": f"{start} {', '.join(WORDS[first:last])},"}


def outcome(server: Server, path: str, body: dict[str, Any]) -> tuple[Any, list[float]]:
    """What must be equal, plain or streamed; and the log-probabilities, which must be close."""
    status, reply = server.ask(path, body)
    if status != 200:
        return (status, reply), []
    texts, reasons, logprobs = {}, {}, []
    for chunk in reply if body.get("stream") else [reply]:
        for choice in chunk["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            text = choice.get("text") or message.get("content") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + text
            reasons[choice["index"]] = choice["finish_reason"]
            rated = choice["logprobs"] or {}
            logprobs += [value or 0 for value in rated.get("token_logprobs", ())]
            logprobs += [entry["logprob"] for entry in rated.get("content", ())]
    return (status, texts, reasons), logprobs


def check_good(server: Server, path: str, body: dict[str, Any], alone: Any) -> str | None:
    found, logprobs = outcome(server, path, body)
    if found == alone[0] and found[0] == 200:
        pairs = zip(logprobs, alone[1], strict=True)
        if all(abs(ours - theirs) < _LOGPROB_TOLERANCE for ours, theirs in pairs):
            return None
    return f"{json.dumps(body):.400} gave {found, logprobs}, but alone {alone}."


def check_bad(server: Server, body: Any, expected: int) -> str | None:
    status, reply = server.ask(TEXT, body)
    return None if status == expected else f"{body} gave {status} and {reply}."


def abandon(server: Server, stream: bool) -> None:
    body = {"prompt": "one two", "max_tokens": 900, "ignore_eos": True, "stream": stream}
    with contextlib.closing(server.send(TEXT, body)) as connection:
        if stream:
            next(events(connection.getresponse()))


def soak(server: Server, requests: int, distinct: int, clients: int) -> Report:
    rng = random.Random(0)
    models = [card["id"] for card in server.ask("/v1/models")[1]["data"]]
    kinds = [good_request(rng, models) for _ in range(distinct)]
    known = [(path, body, outcome(server, path, body)) for path, body in kinds]
    tenth = requests // 10
    tasks = [functools.partial(check_bad, server, *rng.choice(BAD)) for _ in range(tenth)]
    tasks += [functools.partial(abandon, server, rng.random() < 0.5) for _ in range(tenth)]
    for path, body, alone in rng.choices(known, k=requests - 2 * tenth):
        sent = body | {"stream": rng.random() < 0.5}
        tasks.append(functools.partial(check_good, server, path, sent, alone))
    rng.shuffle(tasks)
    faults, memory = [], []
    with ThreadPoolExecutor(clients) as threads:
        for fifth in range(5):
            faults += filter(None, threads.map(lambda task: task(), tasks[fifth::5]))
            until(server.is_idle)
            memory.append(server.metric("process_resident_memory_bytes"))
    return Report(requests - 2 * tenth, tenth, tenth, faults, memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--distinct", type=int, default=500, help="good requests to draw from")
    parser.add_argument("--clients", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loras = [
            f"--lora=rank{rank}={write_random_adapter(DEMO, Path(folder, str(rank)), rank)}"
            for rank in (2, 8)
        ]
        with started(*loras) as server:
            report = soak(server, args.requests, args.distinct, args.clients)
    growth = report.memory[-1] / report.memory[0] - 1
    print(f"{report.good:,} good, {report.bad:,} bad and {report.abandoned:,} abandoned")
    print(f"{len(report.faults):,} faults", *report.faults[:10], sep="\n")
    print("MiB after each fifth:", *(f"{size / 2**20:.0f}" for size in report.memory))
    sys.exit(1 if report.faults or growth > MAX_GROWTH else 0)


if __name__ == "__main__":
    main()
