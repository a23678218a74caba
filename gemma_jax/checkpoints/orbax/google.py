"""Google's Orbax checkpoints: flat, nested, stacked, or inside a training run's state.

A LoRA from Google's `gemma` library is read as the PEFT adapter that computes the same thing. The
library keeps two factors beside each einsum: `a` has the input axes and then the rank, and `b` has
the rank and then the output axes. It adds their product with no scale. A checkpoint holds them
alone (`peft.split_params`) or among the base's weights.
"""

import dataclasses
import math
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint, Origin, assemble, first_few
from gemma_jax.checkpoints.files import parsing
from gemma_jax.checkpoints.orbax.arrays import Arrays, find_orbax
from gemma_jax.checkpoints.peft.config import LORA_MODULES, SETTINGS
from gemma_jax.checkpoints.peft.read import Adapter, Module
from gemma_jax.checkpoints.shapes import Shapes, config_for
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.config import MAX_LAYERS, ModelConfig
from gemma_jax.errors import GemmaJaxError, Option, warn


class Layout(NamedTuple):
    """How one of Google's arrays in a layer holds our tensors."""

    parts: tuple[str, ...]  # Our names. Several are stacked along the first axis.
    axes: tuple[int, ...] = (0,)  # One part's axes, in the order that gives [out, in].
    out_axes: int = 1  # How many of those make up `out`.


_QUERY, _KEY, _VALUE = "attention.query", "attention.key", "attention.value"
_LAYER = {
    "attn.qkv_einsum": Layout((_QUERY, _KEY, _VALUE), (0, 2, 1), 2),
    "attn.q_einsum": Layout((_QUERY,), (0, 2, 1), 2),
    "attn.kv_einsum": Layout((_KEY, _VALUE), (0, 2, 1), 2),
    "attn.attn_vec_einsum": Layout(("attention.output",), (2, 0, 1)),
    "attn._query_norm": Layout(("attention.query_norm",)),
    "attn._key_norm": Layout(("attention.key_norm",)),
    "mlp.gating_einsum": Layout(("mlp.gate", "mlp.up"), (1, 0)),
    "mlp.linear": Layout(("mlp.down",), (1, 0)),
    "pre_attention_norm": Layout(("pre_attention_norm",)),
    "post_attention_norm": Layout(("post_attention_norm",)),
    "pre_ffw_norm": Layout(("pre_mlp_norm",)),
    "post_ffw_norm": Layout(("post_mlp_norm",)),
}
_VISION = re.compile(r"SigLiPFromPatches_0|vision_encoder|embedder\.(_LoRAEinsum_)?mm_")
_LORA_FACTOR = re.compile(r"(?P<einsum>.+)\.lora\.(?P<factor>\w+)")

_QUERY_EINSUM = re.compile(r"(layer_|stacked_layers\.).*\.q(kv)?_einsum")
_MODEL = {"embedder.input_embedding": "embedding", "final_norm": "final_norm"}
_IN_LAYER = re.compile(r"(?:layer_(\d+)|stacked_layers\.attention_type_(\d+))\.(.+)")
# The library names the wrapper in one way for attention's einsums, and in another for the MLP's.
_WRAPPED_EINSUM = re.compile(
    r"layer_(\d+)\.(?:(attn\.\w+_einsum)\._LoRAEinsum_0|mlp\._LoRAEinsum_(gating_einsum|linear))"
)
_BFLOAT16_STEP = 2.0**-7
_NEAR_ZERO = 1e-6  # Covers float16's subnormals, and the 1 that GGUF adds to a norm's weight.


def read_google(folder: Path, given: ModelConfig | None) -> Checkpoint:
    """The text model, without any LoRA: `read_google_lora` reads that as an adapter."""
    arrays = Arrays(folder)
    names, found = _parameter_names(arrays), _read_weights(arrays)
    if not found:
        raise GemmaJaxError(
            f"{folder} holds a LoRA but not its base. Name the base as the source, and this "
            "folder with the option ",
            Option("adapter"),
            ".",
        )
    with parsing(folder):
        vocab_size, width = found["embedding"].shape
        shapes = Shapes(
            layers=sum(name.endswith(".mlp.down") for name in found),
            width=width,
            mlp_width=found["layers.0.mlp.up"].shape[0],
            query_rows=found["layers.0.attention.query"].shape[0],
            key_rows=found["layers.0.attention.key"].shape[0],
            post_norms="layers.0.post_mlp_norm" in found,
            query_key_norms="layers.0.attention.query_norm" in found,
        )
        # The query projection keeps its heads apart, so its last axis is one head.
        query = next(path for path in names if _QUERY_EINSUM.fullmatch(path))
        config = config_for(shapes, vocab_size, given, arrays.open(names[query]).shape[-1])
    origin = Origin(skipped_towers=any(map(_VISION.search, names)))
    return dataclasses.replace(assemble(config, found, lambda name: name), origin=origin)


def _read_weights(arrays: Arrays) -> dict[str, Tensor]:
    """The text model's tensors, by our names. There are none if it holds only a LoRA's factors."""
    names = _parameter_names(arrays)
    if names and all(map(_LORA_FACTOR.fullmatch, names)):
        return {}
    names = {
        path: name
        for path, name in names.items()
        if not _VISION.search(path) and not _LORA_FACTOR.fullmatch(path)
    }
    if "embedder.input_embedding" not in names:
        raise GemmaJaxError(
            f"{arrays.folder} is an Orbax checkpoint, but has no embedder/input_embedding as "
            "Google's Gemma does. If gemma-jax wrote it, name the folder that holds gemma_jax.json."
        )
    with parsing(arrays.folder):
        found = {ours: arrays.tensor(names.pop(path)) for path, ours in _MODEL.items()}
        _, width = found["embedding"].shape
        matches = filter(None, map(_IN_LAYER.match, names))
        period = len({match[2] for match in matches if match[2]})  # Of stacked layers' kinds.
        for path, name in names.items():
            found |= _layer_tensors(arrays, path, name, period, width)
    return found


def _parameter_names(arrays: Arrays) -> dict[str, str]:
    """Each parameter's array name, by its `_path`. An optimizer's state is left out."""
    # No shape shows that a pair of factors was lost in a copy. Listed here, it fails to open.
    factors = filter(_LORA_FACTOR.fullmatch, arrays.listed_names())
    names = {_path(name): name for name in (*factors, *arrays.drivers)}
    in_state = [path for path in names if path.startswith("params.")]
    return {path.removeprefix("params."): names[path] for path in in_state or names}


def _path(name: str) -> str:
    """One spelling for every layout: "layer_0.attn.q_einsum"."""
    return re.sub(r"transformer\.|\.(w|scale)$", "", name.replace("/", "."))


def _layer_tensors(
    arrays: Arrays, path: str, name: str, period: int, width: int
) -> dict[str, Tensor]:
    match = _IN_LAYER.fullmatch(path)
    if not match or match[3] not in _LAYER:
        raise GemmaJaxError(
            f"The model has no place for the array {name} in {arrays.folder}. It is a variant of "
            "Gemma (quantised, or of another generation) that we don't read in this format."
        )
    parts, axes, out_axes = _LAYER[match[3]]
    array = arrays.open(name)
    if match[3] == "mlp.gating_einsum" and array.shape[-2] != width:
        axes = (0, 1)  # Gemma 2 9B and later store it the other way round.
    if match[1]:
        layers = {int(match[1]): array}
    else:
        slices = range(min(array.shape[0], MAX_LAYERS))
        layers = {index * period + int(match[2]): array[index] for index in slices}
    tensors = {}
    for index, layer in layers.items():
        views = [layer[at] for at in range(layer.shape[0])] if len(parts) > 1 else [layer]
        for part, view in zip(parts, views, strict=True):
            key = f"layers.{index}.{part}"
            tensors[key] = _reshaped(arrays, f"{name} (as {key})", view.transpose(axes), out_axes)
    return tensors


def _reshaped(arrays: Arrays, label: str, view: Any, out_axes: int) -> Tensor:
    shape: tuple[int, ...] = (math.prod(view.shape[:out_axes]),)
    if view.ndim > out_axes:
        shape += (math.prod(view.shape[out_axes:]),)
    dtype = view.dtype.numpy_dtype
    return Tensor(
        label, shape, dtype, lambda rows: arrays.read_once(label, view).reshape(shape)[rows]
    )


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
    for path, name in _parameter_names(arrays).items():
        if match := _LORA_FACTOR.fullmatch(path):
            factors.setdefault(match["einsum"], {})[match["factor"]] = name
    in_tower = [factors.pop(einsum) for einsum in list(factors) if _VISION.search(einsum)]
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
            modules |= _lora_modules(arrays, einsum, names)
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
    saved = _read_weights(Arrays(adapter.folder))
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


def _lora_modules(arrays: Arrays, einsum: str, names: dict[str, str]) -> dict[str, Module]:
    """One for each projection that the einsum computes. Fused projections share their `a`."""
    match = _WRAPPED_EINSUM.fullmatch(einsum)
    layout = _LAYER.get(match[2] or f"mlp.{match[3]}") if match else None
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
