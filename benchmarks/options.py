"""What top-p and speculation cost or save, on the tests' real weights."""

import argparse
import functools
import inspect
import json.decoder

import gemma_jax as gj
from gemma_jax.devices.measure import seconds
from tests import real

CODE = inspect.getsource(json.decoder.py_scanstring)[:1200]
TASKS = {
    "copies its prompt": f"# decoder.py\n{CODE}\n\n# A copy of decoder.py\n{CODE[:60]}",
    "free text": "The history of the Roman Empire begins with",
}
NEW = 128


def compare(model: gj.Model, label: str, prompt: str, repeats: int, **options: object) -> None:
    """Time whole calls with and without `options`, in turns, so that drift affects both."""
    plain = functools.partial(model.generate, prompt, max_new_tokens=NEW, ignore_eos=True)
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
    print("| Option | Greedy, tokens/s | With it | Speed | Same tokens |\n" + "|---" * 5 + "|")
    compare(model, "`top_p=0.9`", TASKS["free text"], args.repeats, top_p=0.9, seed=0)
    for task, prompt in TASKS.items():
        compare(model, f'`draft="prompt"`, {task}', prompt, args.repeats, draft="prompt")


if __name__ == "__main__":
    main()
