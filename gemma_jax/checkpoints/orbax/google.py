"""Google's Orbax checkpoints: flat, nested, stacked, or inside a training run's state."""

import math
import re
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.checkpoint import Checkpoint, assemble
from gemma_jax.checkpoints.files import parsing
from gemma_jax.checkpoints.orbax.arrays import Arrays
from gemma_jax.checkpoints.shapes import Shapes, config_for
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.config import MAX_LAYERS, ModelConfig
from gemma_jax.errors import GemmaJaxError

_MODEL = {"embedder.input_embedding": "embedding", "final_norm": "final_norm"}
# Theirs: (ours, one for each slice of the first axis if there are several; their axes, in the
# order that gives [out, in]; how many of those make up `out`).
_LAYER: dict[str, tuple[str, tuple[int, ...], int]] = {
    "attn.qkv_einsum": ("attention.query attention.key attention.value", (0, 2, 1), 2),
    "attn.q_einsum": ("attention.query", (0, 2, 1), 2),
    "attn.kv_einsum": ("attention.key attention.value", (0, 2, 1), 2),
    "attn.attn_vec_einsum": ("attention.output", (2, 0, 1), 1),
    "attn._query_norm": ("attention.query_norm", (0,), 1),
    "attn._key_norm": ("attention.key_norm", (0,), 1),
    "mlp.gating_einsum": ("mlp.gate mlp.up", (1, 0), 1),
    "mlp.linear": ("mlp.down", (1, 0), 1),
    "pre_attention_norm": ("pre_attention_norm", (0,), 1),
    "post_attention_norm": ("post_attention_norm", (0,), 1),
    "pre_ffw_norm": ("pre_mlp_norm", (0,), 1),
    "post_ffw_norm": ("post_mlp_norm", (0,), 1),
}
_IGNORED = re.compile(r"SigLiPFromPatches_0|vision_encoder|embedder\.mm_")
_IN_LAYER = re.compile(r"(?:layer_(\d+)|stacked_layers\.attention_type_(\d+))\.(.+)")


def read_google(folder: Path, given: ModelConfig | None) -> Checkpoint:
    arrays = Arrays(folder)
    names = {_path(name): name for name in arrays.drivers}
    if any(path.startswith("params.") for path in names):  # The rest is the optimiser's state.
        names = {p[len("params.") :]: name for p, name in names.items() if p.startswith("params.")}
    names = {path: name for path, name in names.items() if not _IGNORED.search(path)}
    if "embedder.input_embedding" not in names:
        raise GemmaJaxError(
            f"{folder} is an Orbax checkpoint, but has no embedder/input_embedding as Google's "
            "Gemma does. If gemma-jax wrote it, name the folder that holds gemma_jax.json."
        )
    with parsing(folder):
        found = {_MODEL[path]: arrays.tensor(names.pop(path)) for path in _MODEL}
        vocab_size, width = found["embedding"].shape
        matches = filter(None, map(_IN_LAYER.match, names))
        period = len({match[2] for match in matches if match[2]})  # Of stacked layers' kinds.
        for path, name in names.items():
            found |= _layer_tensors(arrays, path, name, period, width)
        shapes = Shapes(
            layers=sum(name.endswith(".mlp.down") for name in found),
            width=width,
            mlp_width=found["layers.0.mlp.up"].shape[0],
            query_rows=found["layers.0.attention.query"].shape[0],
            key_rows=found["layers.0.attention.key"].shape[0],
            post_norms="layers.0.post_mlp_norm" in found,
            query_key_norms="layers.0.attention.query_norm" in found,
        )
        config = config_for(shapes, vocab_size, given)
    return assemble(config, found, lambda name: name)


def _path(name: str) -> str:
    """One spelling for every layout: "layer_0.attn.q_einsum"."""
    return re.sub(r"transformer\.|\.(w|scale)$", "", name.replace("/", "."))


def _layer_tensors(
    arrays: Arrays, path: str, name: str, period: int, width: int
) -> dict[str, Tensor]:
    match = _IN_LAYER.fullmatch(path)
    if not match or match[3] not in _LAYER:
        raise GemmaJaxError(
            f"The model has no place for the array {name}: this is a variant of Gemma (quantised, "
            "with unmerged LoRA, or of another generation) that we don't implement."
        )
    ours, axes, out_axes = _LAYER[match[3]]
    parts = ours.split()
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
