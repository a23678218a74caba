"""What steering costs, and an activation-patching sweep beside torch hooks, on real weights."""

import argparse
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
import transformers

import gemma_jax as gj
from gemma_jax.devices.bench import seconds
from tests import real

CLEAN = "When Mary and John went to the store, John gave a drink to"
CORRUPTED = "When Mary and John went to the store, Mary gave a drink to"
ANSWER = " Mary"
STORY = "The history of the Roman Empire begins with"

# [layers, positions]: the answer's logit when that layer's output there is the clean prompt's.
Sweep = Callable[[], np.ndarray]


def in_turns(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    """The best time of each. They alternate, so that drift affects all."""
    rounds = [[seconds(call) for call in calls] for _ in range(repeats)]
    return np.min(rounds, 0).tolist()


def steering(model: gj.Model, new_tokens: int, repeats: int) -> None:
    vector = np.random.default_rng(0).normal(size=model.config.width).astype(np.float32)
    site = f"layers.{model.config.num_layers // 2}.output"
    options = {"max_new_tokens": new_tokens, "ignore_eos": True}

    def plain() -> gj.Completion:
        return model.generate(STORY, **options)

    def steered() -> gj.Completion:  # A new model each time, as in a sweep over strengths.
        edited = model.with_edits({site: lambda x, positions: x + 4.0 * vector})
        return edited.generate(STORY, **options)

    assert plain().logprobs != steered().logprobs
    without, with_it = in_turns([plain, steered], repeats)
    print("| Plain, tokens/s | Steered | Share of the speed |\n" + "|---" * 3 + "|")
    print(
        f"| {new_tokens / without:.1f} | {new_tokens / with_it:.1f} | {without / with_it:.0%} |\n"
    )


def with_hooks(theirs: torch.nn.Module, pair: np.ndarray, answer: int) -> Sweep:
    """One pass for each layer, with a row for each position, and only the last token's logits."""
    time, layers = pair.shape[1], theirs.model.layers
    rows, own = torch.tensor(pair[1]).expand(time, time), torch.arange(time)
    run = functools.partial(theirs, use_cache=False, logits_to_keep=1)

    @torch.inference_mode()
    def sweep() -> np.ndarray:
        clean: list[torch.Tensor] = []
        hooks = [each.register_forward_hook(lambda _, __, x: clean.append(x)) for each in layers]
        run(torch.tensor(pair[:1]))
        for hook in hooks:
            hook.remove()

        def patch(layer: int, _: object, __: object, x: torch.Tensor) -> None:
            x[own, own] = clean[layer][0]

        results = []
        for index, layer in enumerate(layers):
            with layer.register_forward_hook(functools.partial(patch, index)):
                results.append(run(rows).logits[:, 0, answer].float().numpy())
        return np.stack(results)

    return sweep


def with_edits(model: gj.Model, pair: np.ndarray, answer: int) -> Sweep:
    """The same passes as the hooks make."""
    trace = functools.partial(gj.trace, model.config, model.params, last_only=True)
    time = pair.shape[1]
    rows, own = np.tile(pair[1], (time, 1)), np.eye(time, dtype=bool)[..., None]

    def sweep() -> np.ndarray:
        clean = trace(pair[:1], "layers.*.output")[2]

        def patch(site: str, chosen: str) -> Callable[..., object]:
            return lambda x, positions: jnp.where(own & (site == chosen), clean[site], x)

        passes = [trace(rows, edit={site: patch(site, at) for site in clean}) for at in clean]
        return np.stack([logits[:, 0, answer] for logits, _, _ in passes])

    return sweep


def with_start(model: gj.Model, pair: np.ndarray, answer: int) -> Sweep:
    """Each pass begins at its patch, since the layers before it would give what they gave."""
    trace = functools.partial(gj.trace, model.config, model.params, last_only=True)
    time = pair.shape[1]
    rows, own = np.tile(pair[1], (time, 1)), np.eye(time, dtype=bool)[..., None]

    def sweep() -> np.ndarray:
        streams = trace(pair, "layers.*.output")[2].values()
        patched = [jnp.where(own, *stream) for stream in streams]
        passes = [trace(rows, start=start) for start in enumerate(patched, 1)]
        return np.stack([logits[:, 0, answer] for logits, _, _ in passes])

    return sweep


def patching(model: gj.Model, theirs: torch.nn.Module, repeats: int) -> None:
    clean, corrupted = model.encode(CLEAN), model.encode(CORRUPTED)
    pair = np.array([clean[: len(corrupted)], corrupted[: len(clean)]])
    answer = model.encode(CLEAN + ANSWER)[len(clean)]
    sweeps = {
        "torch hooks": with_hooks(theirs, pair, answer),
        "`edit`": with_edits(model, pair, answer),
        "`start`": with_start(model, pair, answer),
    }
    results = [sweep() for sweep in sweeps.values()]  # It compiles ours.
    times = in_turns(list(sweeps.values()), repeats)
    layers, positions = results[0].shape
    print(f"| {layers} layers × {positions} positions | Seconds | Speed | Largest difference |")
    print("|---" * 4 + "|")
    for name, result, taken in zip(sweeps, results, times, strict=True):
        difference = np.abs(result - results[0]).max()
        print(f"| {name} | {taken:.2f} | {times[0] / taken:.2f}× | {difference:.1e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face folder; default: the tests' Gemma 3 270M")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["steering", "patching"])
    args = parser.parse_args()
    source = args.model or real.gemma3_folder()
    model = gj.load(source, dtype=args.dtype)
    if args.only != "patching":
        steering(model, args.new_tokens, args.repeats)
    if args.only != "steering":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=args.dtype)
        patching(model, theirs, args.repeats)


if __name__ == "__main__":
    main()
