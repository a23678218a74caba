"""What quantisation costs on real weights, beside llama.cpp's Q4_0 of the same weights.

The text is from Python's language reference. llama.cpp makes the Q4_0 file and gemma-jax runs it
in float32, so that row leaves out what llama.cpp loses by rounding activations as well.
Calibration reads other text: docstrings of the standard library.
"""

import argparse
import ast
import functools
import pydoc_data.topics
import random
import shlex
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gemma_jax as gj
from benchmarks import engines
from benchmarks.gguf_file import write_gguf
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import real

ROW = 256


def logprobs(model: gj.Model, ids: np.ndarray) -> jax.Array:
    cache = gj.init_cache(model.config, 1, ROW, model.cache_dtype)
    return jax.nn.log_softmax(gj.forward(model.config, model.params, ids[None], cache=cache)[0][0])


@jax.jit
def compare(exact: jax.Array, rounded: jax.Array, targets: jax.Array) -> jax.Array:
    """KL divergence, top-1 agreement and loss, as means over a row."""
    divergence = (jnp.exp(exact) * (exact - rounded)).sum(-1)
    loss = -jnp.take_along_axis(rounded, targets[:, None], 1)[:, 0]
    return jnp.stack([divergence, exact.argmax(-1) == rounded.argmax(-1), loss]).mean(1)


def calibration_rows(model: gj.Model, tokens: int) -> list[dict[str, str]]:
    """The starts of long docstrings, drawn at random until they have so many tokens."""
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                texts.append(" ".join((ast.get_docstring(node) or "").split())[:1500])
    texts = [text for text in texts if len(text) > 500]
    random.Random(0).shuffle(texts)
    totals = np.cumsum([len(model.encode(text)) for text in texts])
    return [{"text": text} for text in texts[: np.searchsorted(totals, tokens) + 1]]


def report(source: str, rows: int, tokens: int, llama_python: list[str], folder: Path) -> None:
    load = functools.partial(gj.load, source)
    models = {"float32": load(dtype="float32"), "int8": load(quantize="int8")}
    models["int8, int8 cache"] = load(quantize="int8", cache_dtype="int8")
    models["int4"] = load(quantize="int4")
    full = write_gguf(open_checkpoint(source), folder / "f32.gguf")
    with engines.start(llama_python, "llama_cpp", full, "Q4_0", folder / "q4.gguf"):
        models["llama.cpp Q4_0"] = gj.load(folder / "q4.gguf", dtype="float32")
    data = calibration_rows(models["float32"], tokens)
    start = time.process_time()
    gj.convert(source, folder / "calibrated", quantize="int4", calibrate=data)
    minutes = (time.process_time() - start) / 60
    models["int4, calibrated"] = gj.load(folder / "calibrated")
    sizes = {name: sum(x.nbytes for x in jax.tree.leaves(m.params)) for name, m in models.items()}
    sizes["llama.cpp Q4_0"] = (folder / "q4.gguf").stat().st_size

    exact = models["float32"]
    texts = (" ".join(text.split()) for _, text in sorted(pydoc_data.topics.topics.items()))
    passages = [ids[: ROW + 1] for ids in map(exact.encode, texts) if len(ids) > ROW][:rows]
    sums = dict.fromkeys(models, np.zeros(3))
    for ids in np.array(passages):
        expected = logprobs(exact, ids[:-1])
        for name, model in models.items():
            found = expected if model is exact else logprobs(model, ids[:-1])
            sums[name] = sums[name] + np.asarray(compare(expected, found, ids[1:])) / len(passages)

    print(f"\n{Path(source).name}, {len(passages)} passages of {ROW} tokens")
    print(f"Calibrating on {tokens:,} tokens took {minutes:.1f} CPU minutes.\n")
    print("| Weights | MB | KL divergence | Top-1 agreement | Perplexity |\n" + "|---" * 5 + "|")
    for name, (divergence, agreement, loss) in sums.items():
        change = np.exp(loss - sums["float32"][2]) - 1
        print(
            f"| {name} | {sizes[name] / 1e6:.0f} | {divergence:.4f} | {agreement:.1%} "
            f"| {np.exp(loss):.2f} ({change:+.2%}) |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: the tests' Gemma 3 270M and SmolLM2")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--python", default=sys.executable, help="one that has llama-cpp-python")
    args = parser.parse_args()
    for source in args.models or [str(real.gemma3_folder()), real.SMOLLM]:
        with tempfile.TemporaryDirectory() as folder:
            python = shlex.split(args.python)
            report(source, args.passages, args.calibration_tokens, python, Path(folder))


if __name__ == "__main__":
    main()
