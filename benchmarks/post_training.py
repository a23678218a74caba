"""GRPO, DPO and packing on SmolLM2-135M-Instruct, beside TRL: what is learned, and a step's cost.

Each run has a process of its own, trains a LoRA of rank 8 on all seven projections, and otherwise
has its library's defaults. A step's time is the median of all but the first. TRL takes `--timed`
steps; our GRPO and DPO runs go on to `--steps`, to be evaluated. We skip the gradient of a group
whose rewards are all equal, so our GRPO steps with such a group aren't counted.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = """
    apple river stone cloud tiger bread chair green house water music paper horse table light glass
    ocean plant train smile night money dream earth fruit heart knife lemon mouse piano queen radio
    sheep sugar tower voice wheel zebra beach brush candy dance eagle flame grape honey juice magic
    nurse olive pearl robot snake storm truck whale world youth cabin coast crown field ghost hotel
""".split()  # noqa: SIM905
RUNS = {"grpo": ("ours", "trl"), "dpo": ("ours", "trl"), "sft": ("packed", "ours", "trl")}
BATCH_SIZES = {"grpo": 16, "dpo": 8, "sft": 16}
NEW_TOKENS = 12


def says_the_word(completions: list[Any], word: list[str], **_: Any) -> list[bool]:
    """The whole reply must be the word, but for case, quotes and a full stop."""
    replies = [completion[0]["content"].strip(" \n.\"'").lower() for completion in completions]
    return [reply == expected for reply, expected in zip(replies, word, strict=True)]


def rows_for(method: str) -> list[dict[str, Any]]:
    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    draw = random.Random(0)
    if method == "grpo":
        return [{"prompt": turn("user", f"Repeat this word: {w}"), "word": w} for w in WORDS]
    if method == "dpo":  # The preferred answer is polite.
        sentences = [f"It is {' and '.join(draw.sample(WORDS, draw.randint(1, 8)))}" for _ in WORDS]
        return [
            {
                "prompt": turn("user", f"What goes with {word}?"),
                "chosen": turn("assistant", f"{sentence}, my friend."),
                "rejected": turn("assistant", f"{draw.choice(sentences)}, of course."),
            }
            for word, sentence in zip(WORDS, sentences, strict=True)
        ]
    lengths = [min(120, 4 + int(draw.expovariate(1 / 32))) for _ in range(256)]
    return [{"text": " ".join(draw.choices(WORDS, k=length))} for length in lengths]


class Clock:
    """Call it as each step ends."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float, bool]] = []

    def __call__(self, counts: bool = True) -> None:
        self.readings.append((time.perf_counter(), time.process_time(), counts))

    def report(self) -> dict[str, float]:
        pairs = [(a, b) for a, b in itertools.pairwise(self.readings) if b[2]]
        wall, cpu = (statistics.median(b[i] - a[i] for a, b in pairs) for i in (0, 1))
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        return {
            "steps": len(pairs),
            "seconds": wall,
            "cpu_seconds": cpu,
            "peak_gb": peak * 1024 / 1e9,
        }


def ours(method: str, args: argparse.Namespace, output: str) -> dict[str, float]:
    import gemma_jax as gj

    rows, clock = rows_for(method), Clock()
    options: dict[str, Any] = {"steps": args.timed, "pack": args.engine == "packed"}
    if method != "sft" and args.steps > args.timed:
        rows, held_out = rows[16:], rows[:16] * (4 if method == "grpo" else 1)
        options = {"steps": args.steps, "eval_data": held_out}
    if method == "grpo":
        options |= {"rewards": says_the_word, "max_new_tokens": NEW_TOKENS}

    def on_step(line: dict[str, float]) -> None:
        print(line, file=sys.stderr)
        if "loss" in line:
            clock(counts=not line.get("frac_reward_zero_std"))

    model = gj.load(MODEL, dtype=args.dtype)
    options |= {"method": method, "batch_size": BATCH_SIZES[method], "progress": False}
    run = gj.finetune(model, rows, output=output, on_step=on_step, **options)
    name = "reward" if method == "grpo" else "rewards/accuracies"
    scores = {f"held_out_at_{each.step}": each.metrics[name] for each in run.evaluations}
    return clock.report() | scores


def theirs(method: str, args: argparse.Namespace, output: str) -> dict[str, float]:
    # On some CPUs, importing bitsandbytes would look for a kernel on the hub.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        import bitsandbytes  # noqa: F401
    import datasets
    import peft
    import transformers
    import trl

    clock = Clock()

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock()

    name = method.upper()
    is_grpo = method == "grpo"
    config = getattr(trl, f"{name}Config")(
        output,
        max_steps=args.timed,
        per_device_train_batch_size=BATCH_SIZES[method],
        use_cpu=True,
        bf16=args.dtype == "bfloat16",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **({"max_completion_length": NEW_TOKENS} if is_grpo else {}),
    )
    getattr(trl, f"{name}Trainer")(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=args.dtype),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows_for(method)),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Timing()],
        **({"reward_funcs": says_the_word} if is_grpo else {}),
    ).train()
    return clock.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(RUNS), help=f"of {', '.join(RUNS)}")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--steps", type=int, default=40, help="of our GRPO and DPO runs")
    parser.add_argument("--timed", type=int, default=8)
    parser.add_argument("--engine", choices=RUNS["sft"], help="run only this one, in this process")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    for method in args.methods:
        if args.engine:
            with tempfile.TemporaryDirectory() as output:
                result = (theirs if args.engine == "trl" else ours)(method, args, output)
            print(json.dumps(result))
            continue
        flags = [f"--dtype={args.dtype}", f"--steps={args.steps}", f"--timed={args.timed}"]
        for engine in RUNS[method]:
            command = [sys.executable, "-m", __spec__.name, method, *flags, f"--engine={engine}"]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
            print(method, engine, done.stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
