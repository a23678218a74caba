"""The vision and audio towers of a multimodal checkpoint, which an export keeps but we never run.

A model only remembers where its towers are (`TowerSource`). They are opened when an export or
`verify` needs them, and then stream like any other tensors.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.checkpoint import TowerSource, first_few
from gemma_jax.checkpoints.files import MAX_JSON_BYTES, first_bytes, parsing, read_json
from gemma_jax.checkpoints.hf.quantized import dequantize, read_quantization
from gemma_jax.checkpoints.hf.read import read_tensors, stored_keys
from gemma_jax.checkpoints.peft.config import NARROWING, is_targeted
from gemma_jax.checkpoints.peft.merge import changed_tensor
from gemma_jax.checkpoints.peft.read import Adapter, Module
from gemma_jax.checkpoints.sources import fetch_towers
from gemma_jax.checkpoints.stream import check_finite
from gemma_jax.checkpoints.tensor import Tensor, WholeReads
from gemma_jax.checkpoints.tensor_names import PROCESSOR_FILES, is_tower, tower_key, unwrapped
from gemma_jax.errors import GemmaJaxError

# The embedding's key: what a trainer wrapped the model in, then where the text model lies in it.
_EMBEDDING = re.compile(
    r"(.*?)(language_model\.model\.|(?:model\.)?language_model\.)embed_tokens\."
)
# Gemma 4's bounds on activations. They have no axes, and are infinite where nothing is clipped.
_BOUND = re.compile(r"\.(input|output)_(min|max)$")


@dataclass(frozen=True)
class Towers:
    """All that a multimodal folder has beside its text model, with any adapters merged."""

    config: Mapping[str, object]  # The whole of config.json.
    tensors: dict[str, Tensor]  # By the source's keys. Each is a vector or a matrix.
    shapes: dict[str, tuple[int, ...]]  # As they are stored.
    text_prefix: str  # Where a text model's keys start with "model.", the source's start with this.
    processor_files: dict[str, bytes]

    def text_key(self, key: str) -> str:
        """The source's spelling of a text model's key."""
        if key.startswith("model."):
            return self.text_prefix + key.removeprefix("model.")
        return f"language_model.{key}" if self.text_prefix == "language_model.model." else key

    def rows(self, key: str, rows: slice, dtype: np.dtype) -> np.ndarray:
        """Some rows of a tensor, cast and checked."""
        tensor = self.tensors[key]
        with np.errstate(all="ignore"):
            values = tensor.read(rows).astype(dtype, copy=False)
        if _BOUND.search(key) and np.isinf(values.astype(np.float32)).all():
            return values
        return check_finite(tensor, rows, values)


def open_towers(source: TowerSource, name: str) -> Towers:
    """`name` is the origin's. What a hub model's load didn't need is downloaded now."""
    source.check_unchanged()
    fetch_towers(name, source.weights)
    towers = read_towers(source.weights)
    for adapter in source.adapters:
        towers = _merged(towers, adapter)
    return towers


def read_towers(weights: Path) -> Towers:
    """Read them from a file of weights or an index, and from the files beside it."""
    folder = weights.parent
    config = read_json(folder / "config.json")
    keys = [unwrapped(key) for key in stored_keys(weights)]
    layout = next(filter(None, map(_EMBEDDING.match, keys)), None)
    wrapper, text_prefix = layout.groups() if layout else ("", "model.language_model.")
    found = {
        unwrapped(key).removeprefix(wrapper): tensor
        for key, tensor in read_tensors(weights, "towers").items()
        if _is_kept(key)
    }
    listed = {key.removeprefix(wrapper) for key in keys if _is_kept(key)}
    if missing := sorted(listed - found.keys()):
        raise GemmaJaxError(
            f"{weights} lists {first_few(missing)}, which its shards lack. Download or copy the "
            "checkpoint again."
        )
    with parsing(weights):
        dequantize(found, read_quantization(folder, config))
    for tensor in found.values():
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or 0 in tensor.shape:
            raise GemmaJaxError(
                f"{tensor.label} is {tensor.dtype} {list(tensor.shape)}, which isn't a tower's "
                "weight in a format that we read. Use the model's bfloat16 release."
            )
    shapes = {key: () if _BOUND.search(key) else tensor.shape for key, tensor in found.items()}
    tensors = {key: _flattened(tensor) for key, tensor in found.items()}
    return Towers(config, tensors, shapes, text_prefix, _processor_files(folder))


def _is_kept(key: str) -> bool:
    return is_tower(key) and not key.endswith(".position_ids")  # transformers computes those.


def _processor_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for name in PROCESSOR_FILES:
        path = folder / name
        if path.exists() or path.is_symlink():
            read_json(path)  # A damaged file is refused now, not by whoever loads the export.
            files[name] = first_bytes(path, MAX_JSON_BYTES)
    return files


def _flattened(tensor: Tensor) -> Tensor:
    """A convolution's kernel as the matrix that LoRA sees in it: [out, everything else]."""
    if len(tensor.shape) <= 2:
        return tensor
    rows, *rest = tensor.shape
    width = math.prod(rest)
    return dataclasses.replace(
        tensor, shape=(rows, width), read=lambda at: tensor.read(at).reshape(-1, width)
    )


def _merged(towers: Towers, adapter: Adapter) -> Towers:
    keys = {tower_key(key): key for key in towers.tensors}
    if unknown := [module.path for key, module in adapter.towers.items() if key not in keys]:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has tensors for {first_few(unknown)}, which this "
            f"model's towers don't have. Use the base that it was trained on{adapter.base_hint}."
        )
    tensors, whole_reads = dict(towers.tensors), WholeReads(2)
    with parsing(adapter.folder):
        _check_coverage(towers, adapter)
        for key, stored in adapter.towers.items():
            parts = {name: _flattened(tensor) for name, tensor in stored.parts.items()}
            if magnitude := stored.magnitude:  # A convolution's is [1, out, 1, 1].
                parts["magnitude"] = Tensor.from_array(magnitude.label, magnitude.whole().ravel())
            module = Module(stored.path, **parts)
            base = tensors[keys[key]]
            tensors[keys[key]] = changed_tensor("matrix", base, adapter, module, None, whole_reads)
    return dataclasses.replace(towers, tensors=tensors)


def _check_coverage(towers: Towers, adapter: Adapter) -> None:
    """An adapter with LoRA on some of the towers' modules that it lists must have it on all.

    A pattern or an exclusion isn't checked, since it depends on how its transformers named them.
    """
    settings = adapter.settings
    has_lora = any(module.a for module in adapter.towers.values())
    is_list = isinstance(settings.get("target_modules"), list)
    is_narrowed = any(settings.get(name) not in (None, [], "") for name in NARROWING)
    if not has_lora or not is_list or is_narrowed:
        return
    matrices = [tower_key(key) for key, shape in towers.shapes.items() if len(shape) == 2]
    paths = [key.removesuffix(".weight") for key in matrices if key not in adapter.towers]
    if absent := [path for path in paths if is_targeted(settings, f"model.{path}")]:
        raise GemmaJaxError(
            f"The adapter {adapter.folder} has no tensors for {first_few(absent)}, which its "
            "target_modules say were trained. Save it again whole."
        )
