"""What top-p and speculation cost or save, on the tests' real weights."""

import argparse
import functools
import inspect
import json.decoder
from collections.abc import Callable
from typing import Any

import gemma_jax as gj
from gemma_jax.devices.bench import seconds
from tests import real

CODE = inspect.getsource(json.decoder.py_scanstring)[:1200]
COPY = f"# decoder.py\n{CODE}\n\n# A copy of decoder.py\n{CODE[:60]}"
FREE = "The history of the Roman Empire begins with"
NEW = 128


def compare(label: str, plain: Callable[..., Any], repeats: int, **options: object) -> None:
    """Time whole calls with and without `options`, in turns, so that drift affects both."""
    other = functools.partial(plain, **options)
    same = plain().tokens == other().tokens
    times = [(seconds(plain), seconds(other)) for _ in range(repeats)]
    without, with_them = map(min, zip(*times, strict=True))
    cells = f"{NEW / without:.1f} | {NEW / with_them:.1f} | {without / with_them:.2f}×"
    print(f"| {label} | {cells} | {'yes' if same else 'no'} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: the tests' Gemma 3 270M")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = gj.load(args.model or real.gemma3_folder(), dtype=args.dtype)
    print("| Option | Without it, tokens/s | With it | Speed | Same tokens |\n" + "|---" * 5 + "|")
    task = functools.partial(functools.partial, model.generate, max_new_tokens=NEW, ignore_eos=True)
    compare("`top_p=0.9`, against greedy", task(FREE), args.repeats, top_p=0.9, seed=0)
    compare('`draft="prompt"`, copying code', task(COPY), args.repeats, draft="prompt")
    sampled = task(FREE, temperature=0.8, seed=0)
    compare('`draft="prompt"`, sampling free text', sampled, args.repeats, draft="prompt")


if __name__ == "__main__":
    main()
