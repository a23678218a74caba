"""What a fresh process waits for, with no compiled program on disk, beside another checkout.

    git worktree add ../before 8fa2e59
    python -m benchmarks.start --before ../before

Times are CPU seconds after `load`, but for the long generation's, which are wall seconds of its
second run. The server's warm-up is its start less a start with `--warm-up 0`.
"""

import argparse
import dataclasses
import math
import os
import subprocess
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
LONG_TOKENS = 1000


def first_token(model) -> float:
    began = time.process_time()
    next(model.stream(PROMPT, max_new_tokens=20))
    return time.process_time() - began


def five_calls(model) -> float:
    """A stream, four samples, eight prompts, a score, and a prompt of 550 tokens."""
    began, few = time.process_time(), {"max_new_tokens": 20}
    list(model.stream(PROMPT, **few))
    model.generate(PROMPT, temperature=0.8, top_p=0.95, num_return=4, seed=0, **few)
    model.generate([f"{number} times {number} is" for number in range(8)], **few)
    model.score(PROMPT, " Paris")
    model.generate(list(range(100, 650)), **few)
    return time.process_time() - began


def long_generation(model) -> float:
    for _ in range(2):
        began = time.perf_counter()
        model.generate(PROMPT, max_new_tokens=LONG_TOKENS, ignore_eos=True)
    return time.perf_counter() - began


def with_layers(model, count: int):
    """Its first layer, repeated."""
    config = dataclasses.replace(model.config, layer_kinds=("global",) * count)
    params = dataclasses.replace(model.params, layers=model.params.layers[:1] * count)
    return model.replace(config=config, params=params)


JOBS = {
    "first-token": first_token,
    "five-calls": five_calls,
    "6-layers": lambda model: first_token(with_layers(model, 6)),
    "42-layers": lambda model: first_token(with_layers(model, 42)),
    "long-generation": long_generation,
}


def server_start(checkout: Path, environment: dict[str, str], warm_up: str) -> float:
    command = ["serve", "--model", MODEL, "--dtype", "float32", "--port", "0", "--warm-up", warm_up]
    with subprocess.Popen(
        [sys.executable, "-m", "gemma_jax", *command],
        cwd=checkout,
        env=environment,
        stdout=subprocess.PIPE,
    ) as server:
        assert server.stdout and server.stdout.readline().startswith(b"Serving")
        server.kill()
        _, _, usage = os.wait4(server.pid, 0)
    return usage.ru_utime + usage.ru_stime


def measured(job: str, checkout: Path) -> float:
    environment = os.environ | {"GEMMA_JAX_CACHE": "", "PYTHONPATH": str(checkout)}
    if job == "server":
        whole, bare = (server_start(checkout, environment, limit) for limit in ("3600", "0"))
        print(f"{checkout}: the whole start takes {whole:.1f} s", file=sys.stderr)
        return whole - bare
    command = [sys.executable, __file__, "--here", job]
    return float(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "server"])
    parser.add_argument("--before", type=Path, help="another checkout, to compare with")
    parser.add_argument("--repeats", type=int, default=1, help="take the best of so many turns")
    parser.add_argument("--here", action="store_true", help="run one job in this process")
    args = parser.parse_args()
    if args.here:
        import gemma_jax as gj

        print(JOBS[args.jobs[0]](gj.load(MODEL, dtype="float32")))
        return
    print("| Work | Seconds | Before | Ratio |\n|---|---|---|---|")
    for job in args.jobs:
        now = before = math.inf
        for _ in range(args.repeats):
            now = min(now, measured(job, Path(__file__).parents[1]))
            before = min(before, measured(job, args.before.resolve())) if args.before else math.nan
        print(f"| {job} | {now:.2f} | {before:.2f} | {before / now:.2f} |", flush=True)


if __name__ == "__main__":
    main()
