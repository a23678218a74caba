"""Many prompts at once on real weights: tokens a second with prefill included, or scored requests.

Each engine runs in a process of its own, in turn. It warms up on one round and is timed on another.
"""

import argparse
import dataclasses
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import engines
from benchmarks.gguf_file import write_gguf
from benchmarks.workloads import WORKLOADS, Workload
from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.resolve import open_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "ours:float32 transformers:8 transformers:32"
PEERS = ("release", "transformers", "llama_cpp")


@dataclass(frozen=True)
class Result:
    count: int  # New tokens, or scored requests.
    seconds: float

    @property
    def rate(self) -> float:
        return self.count / self.seconds


def main() -> None:
    args = parse_arguments()
    checkpoint = open_checkpoint(MODEL)
    assert checkpoint.tokenizer
    workload = WORKLOADS[args.workload](checkpoint.tokenizer)
    if args.smoke:
        workload = shrunk(workload)
    pythons = dict(choice.split("=", 1) for choice in args.python)
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        for name in args.engines:
            engine = name.partition(":")[0]
            python = shlex.split(pythons[engine]) if engine in pythons else [sys.executable]
            command = engine_command(name, workload, checkpoint, args.release, Path(temporary))
            # Only gemma-jax compiles. The others need no more than to touch their weights.
            warming = workload if engine in ("ours", "release") else shrunk(workload)
            with engines.start(python, *command) as timed:
                timed(warming.warm_up, warming.new_tokens)
                seconds = timed(workload.timed, workload.new_tokens)
                results[name] = Result(timed.count, seconds)
            print(name, results[name], file=sys.stderr)
    report(args.workload, workload, results)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add(
        "engines",
        nargs="*",
        default=DEFAULT.split(),
        help=f"default: {DEFAULT}, where the number is a batch size. Also ours:bfloat16, "
        "ours:int8, release:float32, and to generate, transformers:generate_batch, llama_cpp:F16 "
        "and llama_cpp:Q8_0",
    )
    add("--release", type=Path, metavar="PATH", help="the checkout that `release` imports")
    add("--python", action="append", default=[], metavar="ENGINE=COMMAND", help="its interpreter")
    add("--smoke", action="store_true", help="a few short requests, to see that the engines run")
    args = parser.parse_intermixed_args()
    for name in args.engines:
        engine, _, kind = name.partition(":")
        if engine not in ("ours", *PEERS) or not kind:
            parser.error(f"there is no engine {name}")
        if engine == "release" and args.release is None:
            parser.error(f"{name} needs --release")
        if args.workload == "choices" and (engine == "llama_cpp" or kind == "generate_batch"):
            parser.error(f"{name} only generates")
    return args


def shrunk(workload: Workload) -> Workload:
    new_tokens = None if workload.new_tokens is None else 4
    return dataclasses.replace(
        workload, warm_up=workload.warm_up[:2], timed=workload.timed[:2], new_tokens=new_tokens
    )


def engine_command(
    name: str, workload: Workload, checkpoint: Checkpoint, release: Path, folder: Path
) -> tuple[str, *tuple[object, ...]]:
    """A module of `engines`, and its arguments."""
    engine, _, kind = name.partition(":")
    job = "score" if workload.new_tokens is None else "generate"
    if engine == "transformers":
        return "many_transformers", job, MODEL, kind
    if engine == "llama_cpp":
        source = write_gguf(checkpoint, folder / "f32.gguf")
        (end,) = checkpoint.stop_ids
        return "many_llama_cpp", source, kind, folder / kind, end
    checkout = release if engine == "release" else Path(__file__).parents[1]
    return "many_ours", job, MODEL, kind, checkout.resolve()


def report(title: str, workload: Workload, results: dict[str, Result]) -> None:
    """A Markdown table. Our speeds have their ratio to each peer at its best."""
    if workload.new_tokens is None:
        unit = "requests"
        print(f"{title}: {len(workload.timed)} questions of four choices\n")
    else:
        unit = "new tokens"
        prompt_tokens = sum(map(len, workload.timed))
        print(f"{title}: {len(workload.timed)} prompts, {prompt_tokens:,} tokens in all\n")
    best: dict[str, float] = {}
    for name, result in results.items():
        engine = name.partition(":")[0]
        if engine in PEERS:
            best[engine] = max(best.get(engine, 0), result.rate)
    columns = ["engine", f"{unit}/s", unit, "seconds", *(f"to {peer}" for peer in best)]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for name, result in results.items():
        engine, _, kind = name.partition(":")
        figures = [f"{result.rate:.1f}", f"{result.count:,}", f"{result.seconds:.1f}"]
        ratios = [
            f"{result.rate / rate:.2f}×" if engine == "ours" else "" for rate in best.values()
        ]
        print("|", " | ".join([f"{engine} {kind}", *figures, *ratios]), "|")


if __name__ == "__main__":
    main()
