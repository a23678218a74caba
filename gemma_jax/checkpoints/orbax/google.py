"""Google's Orbax checkpoints: flat, nested, stacked, or inside a training run's state."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from gemma_jax.checkpoints.checkpoint import Checkpoint, Origin, assemble
from gemma_jax.checkpoints.files import parsing
from gemma_jax.checkpoints.orbax.arrays import Arrays
from gemma_jax.checkpoints.shapes import Shapes, config_for
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.config import MAX_LAYERS, ModelConfig
from gemma_jax.errors import GemmaJaxError, Option


class Layout(NamedTuple):
    """How one of Google's arrays in a layer holds our tensors."""

    parts: tuple[str, ...]  # Our names. Several are stacked along the first axis.
    axes: tuple[int, ...] = (0,)  # One part's axes, in the order that gives [out, in].
    out_axes: int = 1  # How many of those make up `out`.


_QUERY, _KEY, _VALUE = "attention.query", "attention.key", "attention.value"
LAYER = {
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
VISION = re.compile(r"SigLiPFromPatches_0|vision_encoder|embedder\.(_LoRAEinsum_)?mm_")
LORA_FACTOR = re.compile(r"(?P<einsum>.+)\.lora\.(?P<factor>\w+)")

_QUERY_EINSUM = re.compile(r"(layer_|stacked_layers\.).*\.q(kv)?_einsum")
_MODEL = {"embedder.input_embedding": "embedding", "final_norm": "final_norm"}
_IN_LAYER = re.compile(r"(?:layer_(\d+)|stacked_layers\.attention_type_(\d+))\.(.+)")


def read_google(folder: Path, given: ModelConfig | None) -> Checkpoint:
    """The text model, without any LoRA: `read_google_lora` reads that as an adapter."""
    arrays = Arrays(folder)
    names, found = parameter_names(arrays), read_weights(arrays)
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
    origin = Origin(skipped_towers=any(map(VISION.search, names)))
    return dataclasses.replace(assemble(config, found, lambda name: name), origin=origin)


def read_weights(arrays: Arrays) -> dict[str, Tensor]:
    """The text model's tensors, by our names. There are none if it holds only a LoRA's factors."""
    names = parameter_names(arrays)
    if names and all(map(LORA_FACTOR.fullmatch, names)):
        return {}
    names = {
        path: name
        for path, name in names.items()
        if not VISION.search(path) and not LORA_FACTOR.fullmatch(path)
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


def parameter_names(arrays: Arrays) -> dict[str, str]:
    """Each parameter's array name, by its `_path`. An optimizer's state is left out."""
    # No shape shows that a pair of factors was lost in a copy. Listed here, it fails to open.
    factors = filter(LORA_FACTOR.fullmatch, arrays.listed_names())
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
    if not match or match[3] not in LAYER:
        raise GemmaJaxError(
            f"The model has no place for the array {name} in {arrays.folder}. It is a variant of "
            "Gemma (quantised, or of another generation) that we don't read in this format."
        )
    parts, axes, out_axes = LAYER[match[3]]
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
