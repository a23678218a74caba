"""A LoRA from Google's `gemma` library, read as the PEFT adapter that computes the same thing.

The library keeps two factors beside each einsum: `a` has the input axes and then the rank, and `b`
has the rank and then the output axes. It adds their product with no scale. A checkpoint holds them
alone (`peft.split_params`) or among the base's weights.
"""

import re
import statistics
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few
from gemma_jax.checkpoints.files import parsing
from gemma_jax.checkpoints.orbax import google
from gemma_jax.checkpoints.orbax.arrays import Arrays, find_orbax
from gemma_jax.checkpoints.peft.config import LORA_MODULES, SETTINGS
from gemma_jax.checkpoints.peft.read import Adapter, Module
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.errors import GemmaJaxError, Option, warn

# The library names the wrapper in one way for attention's einsums, and in another for the MLP's.
_WRAPPED_EINSUM = re.compile(
    r"layer_(\d+)\.(?:(attn\.\w+_einsum)\._LoRAEinsum_0|mlp\._LoRAEinsum_(gating_einsum|linear))"
)
_BFLOAT16_STEP = 2.0**-7
_NEAR_ZERO = 1e-6  # Covers float16's subnormals, and the 1 that GGUF adds to a norm's weight.


def find_google_lora(path: Path) -> Adapter | None:
    """The LoRA in the Orbax checkpoint at `path`, or None if there is no such checkpoint."""
    folder = None if (path / SETTINGS).exists() else find_orbax(path)
    if folder is None:
        return None
    if adapter := read_google_lora(folder):
        return adapter
    raise GemmaJaxError(
        f"{path} is an Orbax checkpoint with no LoRA factors. If it is a whole model, name it as "
        "the source."
    )


def read_google_lora(folder: Path) -> Adapter | None:
    """The LoRA in an Orbax checkpoint, or None if it has no factors for the text model."""
    arrays = Arrays(folder)
    factors: dict[str, dict[str, str]] = {}
    for path, name in google.parameter_names(arrays).items():
        if match := google.LORA_FACTOR.fullmatch(path):
            factors.setdefault(match["einsum"], {})[match["factor"]] = name
    in_tower = [factors.pop(einsum) for einsum in list(factors) if google.VISION.search(einsum)]
    if any("b" in pair and arrays.tensor(pair["b"]).whole().any() for pair in in_tower):
        warn(
            f"The LoRA in {folder} also trains the vision tower or its projector. Those factors "
            "are left out, which changes nothing for text."
        )
    if not factors:
        return None

    modules: dict[str, Module] = {}
    with parsing(folder):
        for einsum, names in factors.items():
            modules |= _modules(arrays, einsum, names)
    ranks = {key: module.a.shape[0] for key, module in modules.items() if module.a}
    rank = statistics.mode(ranks.values())
    other_ranks = {key: each for key, each in ranks.items() if each != rank}
    # PEFT's scale is alpha / rank.
    settings = {
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_ranks,
    }
    return Adapter(folder, settings, modules)


def check_same_base(checkpoint: Checkpoint, adapter: Adapter) -> None:
    """Refuse to take only the factors of a checkpoint whose other weights aren't this base's.

    They differ if the base is the wrong one, or if training updated more than the factors.
    """
    if (adapter.folder / SETTINGS).exists() or adapter.folder in checkpoint.files[:1]:
        return
    saved = google.read_weights(Arrays(adapter.folder))
    different = []
    for name in sorted(saved.keys() & checkpoint.tensors.keys()):
        ours = checkpoint.tensors[name].base or checkpoint.tensors[name]
        if not ours.bits and not _same_in_bfloat16(saved[name], ours):
            different.append(name)
    if different:
        raise GemmaJaxError(
            f"{adapter.folder} holds a whole model beside its LoRA, and its weights differ from "
            f"this base's in {first_few(different)}. So the factors alone wouldn't give the model "
            "that was trained. Use the base that it was trained on, or name it as the source, "
            "with no ",
            Option("adapter"),
            ".",
        )


def _modules(arrays: Arrays, einsum: str, names: dict[str, str]) -> dict[str, Module]:
    """One for each projection that the einsum computes. Fused projections share their `a`."""
    match = _WRAPPED_EINSUM.fullmatch(einsum)
    layout = google.LAYER.get(match[2] or f"mlp.{match[3]}") if match else None
    if not match or not layout:
        raise GemmaJaxError(
            f"{arrays.folder} has LoRA factors on {einsum}, which Gemma 1 to 3 don't have. Add "
            "their product to the weights in the program that trained them, and save those."
        )
    if names.keys() != {"a", "b"}:
        raise GemmaJaxError(
            f"{arrays.folder} should have the LoRA factors a and b for {einsum}, but has "
            f"{first_few(names)}. Save it again."
        )
    a, b = (arrays.tensor(names[factor]).whole() for factor in "ab")
    rank = a.shape[-1]
    are_floats = all(jnp.issubdtype(factor.dtype, jnp.floating) for factor in (a, b))
    if not are_floats or min(a.ndim, b.ndim) < 2 or len(b) != rank:
        raise ValueError(f"{einsum} has factors {a.dtype} {a.shape} and {b.dtype} {b.shape}")
    lora_a = Tensor.from_array(names["a"], a.reshape(-1, rank).T.copy())
    b = b.reshape(rank, len(layout.parts), -1)
    modules = {}
    for index, part in enumerate(layout.parts):
        block = "mlp" if part.startswith("mlp.") else "self_attn"
        key = f"layers.{match[1]}.{block}.{LORA_MODULES[part]}"
        lora_b = Tensor.from_array(names["b"], b[:, index].T.copy())
        modules[key] = Module(f"model.{key}", a=lora_a, b=lora_b)
    return modules


def _same_in_bfloat16(first: Tensor, second: Tensor) -> bool:
    """Over the rows that both have, since Hugging Face's Gemma 3 pads its embedding."""
    if first.shape[1:] != second.shape[1:]:
        return False
    shorter = min(first, second, key=lambda tensor: tensor.shape[0])
    return all(
        np.allclose(first.floats(rows), second.floats(rows), _BFLOAT16_STEP, _NEAR_ZERO)
        for rows in shorter.blocks()
    )
