"""From a checkpoint to devices. Each device's shard is filled block by block and handed over."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gemma_jax import ops
from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.stream import (
    abstract_weight,
    convert_rows,
    converted_blocks,
    leaf_rows,
)
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.model.params import Params, TensorSpec, build_params, float_dtype
from gemma_jax.ops import quantize as rounding
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.target import Target

Place = Callable[[TensorSpec, Any], Any]

_ALIGNMENT = 64  # XLA's CPU backend adopts a buffer that is aligned so, without a copy.


def load_params(
    checkpoint: Checkpoint, dtype: DTypeLike, quantize: str | None, place: Place
) -> Params:
    """`place(spec, abstract_weight)` gives a sharding for each of that weight's leaves."""
    rounding.check_mode(quantize)
    dtype, quantize = float_dtype(dtype), quantize or checkpoint.quantize
    return build_params(
        checkpoint.config, lambda spec: load_weight(checkpoint, spec, dtype, quantize, place)
    )


def load_weight(
    checkpoint: Checkpoint, spec: TensorSpec, dtype: np.dtype, quantize: str | None, place: Place
) -> Any:
    """One weight on its devices. The host never holds it whole in floats."""
    tensor = checkpoint.tensors[spec.name]
    blocks = converted_blocks(checkpoint, spec.name, dtype, quantize)
    first = next(blocks)
    weight, backend = _placed(spec, tensor, first.values, place)
    leaves, tree = jax.tree.flatten(weight)
    arrays = [_Shards(leaf) for leaf in leaves]
    for block in itertools.chain([first], blocks):
        parts = leaf_rows(backend.laid_out(block.values), block.rows)
        for array, (rows, values) in zip(arrays, parts, strict=True):
            array.fill(rows, values)
    return jax.block_until_ready(jax.tree.unflatten(tree, [array.place() for array in arrays]))


def abstract_params(
    checkpoint: Checkpoint, dtype: DTypeLike, quantize: str | None, place: Place
) -> Params:
    """The shapes, dtypes and shardings that `load_params` gives."""
    dtype, quantize = float_dtype(dtype), quantize or checkpoint.quantize
    return build_params(
        checkpoint.config, lambda spec: weight_shapes(checkpoint, spec, dtype, quantize, place)
    )


def weight_shapes(
    checkpoint: Checkpoint, spec: TensorSpec, dtype: np.dtype, quantize: str | None, place: Place
) -> Any:
    """The abstract form of what `load_weight` gives."""
    tensor, mode = checkpoint.tensors[spec.name], rounding.mode_of(spec.role, quantize)
    row: Any = np.zeros((1, *spec.shape[1:]), dtype)
    if mode and mode == tensor.mode:  # Codes are kept, with the file's own groups and zeros.
        row = convert_rows(checkpoint, spec.name, slice(0, 1), dtype, quantize)
    elif mode:
        row = rounding.quantize(row, mode, dtype)
    return _placed(spec, tensor, row, place)[0]


def _placed(spec: TensorSpec, tensor: Tensor, rows: Any, place: Place) -> tuple[Any, Backend]:
    """The abstract weight that `rows` are a part of, on its devices; and their backend."""
    shardings = jax.tree.leaves(place(spec, abstract_weight(tensor, rows)))
    device = next(iter(shardings[0].device_set))
    backend = ops.backend_for(Target(device.platform))
    leaves, tree = jax.tree.flatten(abstract_weight(tensor, backend.laid_out(rows)))
    placed = [leaf.update(sharding=where) for leaf, where in zip(leaves, shardings, strict=True)]
    return jax.tree.unflatten(tree, placed), backend


class _Shards:
    """Host buffers for the distinct pieces of one array that this process's devices hold."""

    def __init__(self, leaf: jax.ShapeDtypeStruct) -> None:
        sharding = leaf.sharding
        self.shape, self.sharding = leaf.shape, sharding
        indices: Any = sharding.addressable_devices_indices_map(leaf.shape)
        self.bounds = {
            device: tuple(part.indices(n)[:2] for part, n in zip(index, leaf.shape, strict=True))
            for device, index in indices.items()
        }
        shard = sharding.shard_shape(leaf.shape)
        self.pieces = {bounds: _aligned(shard, leaf.dtype) for bounds in set(self.bounds.values())}

    def fill(self, rows: slice, block: np.ndarray) -> None:
        for ((first, last), *others), piece in self.pieces.items():
            start, stop = max(first, rows.start), min(last, rows.stop)
            if start < stop:
                within = slice(start - rows.start, stop - rows.start)
                piece[start - first : stop - first] = block[within, *(slice(*b) for b in others)]

    def place(self) -> jax.Array:
        shards = [jax.device_put(self.pieces[at], device) for device, at in self.bounds.items()]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, shards)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
