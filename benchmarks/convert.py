"""Merging a LoRA adapter into a bfloat16 checkpoint of a real shape, beside peft.

The weights are random. Each conversion is a process of its own, timed from start to exit, and
writes bfloat16. Ours includes reading the result back.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import gemma_jax as gj
from gemma_jax.checkpoints.save import write_checkpoint
from gemma_jax.checkpoints.tensor_names import hf_module
from gemma_jax.devices.bench import random_checkpoint

RANK = 16
OURS = """
from gemma_jax.cli.main import main
imported = time.perf_counter()
flags = ["--adapter", adapter, "--dtype", "bfloat16", "--format", "{}"]
assert main(["convert", base, out, *flags]) == 0
"""
PROGRAMS = {
    "peft": """
import peft, transformers
imported = time.perf_counter()
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
""",
    "ours, hf": OURS.format("hf"),
    "ours, orbax": OURS.format("orbax"),
    "ours, gguf": OURS.format("gguf"),
}
BEFORE = "import sys, time; base, adapter, out = sys.argv[1:]"
AFTER = """
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(time.perf_counter() - imported, peak)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="gemma2-2b")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in PROGRAMS}
    with tempfile.TemporaryDirectory() as temporary:
        paths = [Path(temporary, name) for name in ("base", "adapter", "out")]
        write_inputs(gj.ModelConfig.preset(args.preset), *paths[:2])
        for _ in range(args.repeats):
            for name, program in PROGRAMS.items():
                runs[name].append(run(program, paths))
                print(name, runs[name][-1], file=sys.stderr)
    print("| | seconds | after imports | peak GB |\n|---|---|---|---|")
    theirs = min(runs["peft"])
    for name, (whole, work, peak) in ((name, min(each)) for name, each in runs.items()):
        times = f"{whole:.1f} ({theirs[0] / whole:.1f}×) | {work:.1f} ({theirs[1] / work:.1f}×)"
        print(f"| {name} | {times} | {peak / 1e9:.2f} |")


def write_inputs(config: gj.ModelConfig, base: Path, adapter: Path) -> None:
    """The adapter is on every matrix of every layer."""
    checkpoint, rng = random_checkpoint(config, "base"), np.random.default_rng(0)
    write_checkpoint(checkpoint, base, "hf", "bfloat16")
    tensors, targets = {}, set()
    for name, tensor in checkpoint.tensors.items():
        if name.startswith("layers.") and len(tensor.shape) == 2:
            module = hf_module(config, name)
            targets.add(module.rpartition(".")[2])
            for part, shape in {"A": (RANK, tensor.shape[1]), "B": (tensor.shape[0], RANK)}.items():
                values = rng.normal(0, 0.02, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = values
    adapter.mkdir()
    safetensors.numpy.save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": [*targets]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))


def run(program: str, paths: list[Path]) -> tuple[float, ...]:
    os.sync()  # Or this run would pay for the last one's writing.
    start = time.perf_counter()
    command = [sys.executable, "-c", BEFORE + program + AFTER, *paths]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.stderr)
    if paths[-1].is_dir():
        shutil.rmtree(paths[-1])
    else:
        paths[-1].unlink()
    return seconds, *map(float, done.stdout.split()[-2:])


if __name__ == "__main__":
    main()
