"""The time and peak memory of one LoRA step, beside peft, at a real model's shape.

Each engine trains rank 8 on all seven projections with clipped AdamW, on one row whose every token
is learned, in a process of its own. The weights are random.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gemma_jax as gj
from benchmarks import engines
from gemma_jax.checkpoints.save import write_checkpoint
from gemma_jax.devices import bench

DEFAULT = "ours:float32 peft:float32 ours:bfloat16 peft:bfloat16"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("preset", help="such as gemma3-270m")
    about = f"default: {DEFAULT}. Also ours:int8, ours:int4, and any with -remat after it"
    add("engines", nargs="*", default=DEFAULT.split(), help=about)
    add("--tokens", type=int, default=1024)
    add("--repeats", type=int, default=2, help="steps timed, after one that isn't")
    args = parser.parse_args()

    config = gj.ModelConfig.preset(args.preset)
    rows, results = bench.random_prompts(config.vocab_size, [args.tokens + 1]), {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "hf")
        checkpoint = bench.random_checkpoint(config, args.preset)
        write_checkpoint(checkpoint, folder, "hf", "bfloat16", None, progress=False)
        for name in args.engines:
            engine, kind = name.split(":")
            with engines.start([sys.executable], f"lora_{engine}", folder, kind) as timed:
                first, *later = (timed(rows, 0) for _ in range(1 + args.repeats))
                results[name] = first, min(later), timed.peak_bytes / 1e9
            print(name, results[name], file=sys.stderr)

    print("| engine | first step s | step s | peak GB | speed against peft | memory against peft |")
    print("|---" * 6 + "|")
    for name, (first, step, peak) in results.items():
        peer = results.get(name.replace("ours", "peft")) if name.startswith("ours") else None
        ratios = f"{peer[1] / step:.2f}× | {peak / peer[2]:.0%}" if peer else "|"
        print(f"| {name.replace(':', ' ')} | {first:.1f} | {step:.1f} | {peak:.2f} | {ratios} |")


if __name__ == "__main__":
    main()
