"""What a decode step costs at each count of rows, and where its time goes, on real weights."""

import argparse
import collections
import gzip
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

import gemma_jax as gj
from benchmarks.many_prompts import MODEL
from gemma_jax.api.loaded import weights_of
from gemma_jax.devices.bench import best_of, seconds
from gemma_jax.engine.buckets import Shape
from gemma_jax.engine.runner import Runner
from gemma_jax.engine.scheduler import Decode
from gemma_jax.engine.sequence import MAX_STEPS, Sequence

LENGTH, SHARED = 540, 480  # Tokens in each row, as in the middle of the chats of many_prompts.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    runner = Runner(weights_of(gj.load(MODEL, dtype=args.dtype)))
    runner.allocate(Shape(max(args.rows), 768))
    print("| Rows | Step, ms | A row, ms | Attention's share | Step with no shared prefix, ms |")
    print("|---" * 5 + "|")
    for rows in args.rows:
        sharing, apart = (steps(runner, rows, shared) for shared in (SHARED, 0))
        step, unshared = (best_of(2, seconds, call) / MAX_STEPS for call in (sharing, apart))
        share = loop_seconds(sharing) / MAX_STEPS
        cells = f"{step * 1e3:.0f} | {step / rows * 1e3:.1f} | {share / step:.0%}"
        print(f"| {rows} | {cells} | {unshared * 1e3:.0f} |", flush=True)


def steps(runner: Runner, rows: int, shared: int) -> Callable[[], object]:
    sequences = {row: Sequence([5] * LENGTH, MAX_STEPS) for row in range(rows)}
    call = Decode(sequences, rows, MAX_STEPS, min_live=0, shared=shared, top_logprobs=0)
    return lambda: runner.decode(call)()


def loop_seconds(call: Callable[[], object]) -> float:
    """The profiler's time in the loops inside a step, which on a CPU are those of attention."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            call()
        trace = next(Path(folder).rglob("perfetto_trace.json.gz"))
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    loops = collections.defaultdict(list)
    for event in events:
        if re.fullmatch(r"while[.\d]*", event.get("name", "")) and "dur" in event:
            loops[event["name"]].append(event["dur"] / 1e6)
    return sum(sum(times) for times in loops.values() if len(times) > 1)


if __name__ == "__main__":
    main()
