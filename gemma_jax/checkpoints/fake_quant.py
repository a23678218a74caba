"""Fake quantisation to bitsandbytes' 4 bits: the base that a QLoRA adapter was trained on."""

import dataclasses
import functools
import math

import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor

AS_STORED = "none"  # No round trip, and not the rounding that an adapter records either.
ROUND_TRIPS = ("nf4", "fp4", "nf4-double", "fp4-double", AS_STORED)

_BLOCK = 64  # Values that share a scale.
_NESTED_BLOCK = 256  # Scales that share one, with double quantisation.
_FP4 = np.array([0.0625, 2, 3, 4, 6, 8, 12], np.float32) / 12
_LEVELS = {
    "nf4": np.array([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ], np.float32),
    "fp4": np.array([*-_FP4[::-1], 0, *_FP4], np.float32),
}  # fmt: skip


def requantized(checkpoint: Checkpoint, kind: str) -> Checkpoint:
    """bitsandbytes quantises every `nn.Linear` but the head, so not embeddings or experts."""
    linear = {name for name, spec in checkpoint.specs.items() if spec.role in ("matrix", "router")}
    tensors = {
        name: round_trip(tensor, kind) if name in linear else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    history = (*checkpoint.history, {"requantize_base": kind})
    return dataclasses.replace(checkpoint, tensors=tensors, quantize=None, history=history)


def round_trip(tensor: Tensor, kind: str) -> Tensor:
    """The matrix as `load_in_4bit` computes with it. "-double" also rounds the blocks' scales."""
    levels = _LEVELS[kind.removesuffix("-double")]
    width = tensor.shape[1]

    def blocks_of(rows: slice) -> slice:
        """Blocks run across the ends of rows."""
        return slice(rows.start * width // _BLOCK, math.ceil(rows.stop * width / _BLOCK))

    def values_of(blocks: slice) -> np.ndarray:
        return _in_blocks(tensor.flat(blocks.start * _BLOCK, blocks.stop * _BLOCK), _BLOCK)

    @functools.cache
    def rounded_scales() -> np.ndarray:
        scales = np.empty(math.ceil(math.prod(tensor.shape) / _BLOCK), np.float32)
        for blocks in map(blocks_of, tensor.blocks()):
            scales[blocks] = np.abs(values_of(blocks)).max(axis=1)
        return _rounded_to_a_byte(scales)

    def read(rows: slice) -> np.ndarray:
        blocks = blocks_of(rows)
        nearest, scales = _nearest(values_of(blocks), levels)
        if kind.endswith("-double"):
            scales = rounded_scales()[blocks]
        values = (nearest * scales).reshape(-1)
        skipped = rows.start * width % _BLOCK
        count = (rows.stop - rows.start) * width
        return values[skipped : skipped + count].reshape(-1, width)

    return Tensor(tensor.label, tensor.shape, FLOAT32, read, bits=4)


def _rounded_to_a_byte(scales: np.ndarray) -> np.ndarray:
    """Double quantisation: the scales, as a column, rounded to 8 bits around their mean."""
    mean = np.float32(scales.mean(dtype=np.float64))
    centred = _in_blocks(scales - mean, _NESTED_BLOCK)
    nearest, outer_scales = _nearest(centred, _dynamic_levels())
    return (nearest * outer_scales).reshape(-1, 1) + mean


def _in_blocks(values: np.ndarray, size: int) -> np.ndarray:
    padding = -len(values) % size
    return np.pad(values.astype(np.float32), (0, padding)).reshape(-1, size)


def _nearest(blocks: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's nearest level, as a share of its block's largest, and that largest."""
    scales = np.abs(blocks).max(axis=1, keepdims=True)
    inverses = 1 / np.maximum(scales, np.float32(1e-38))  # The library multiplies, so we do.
    codes = np.searchsorted(_midpoints(levels), blocks * inverses)
    return levels[codes], scales


def _dynamic_levels() -> np.ndarray:
    """The 8-bit type: the decade below 1 has 64 levels, and each lower one half as many."""
    positive: list[float] = []
    for bits in range(7):
        edges = np.linspace(0.1, 1, 2**bits + 1) * 10.0 ** (bits - 6)
        positive.extend(_midpoints(edges))
    negative = [-level for level in reversed(positive)]
    return np.array([*negative, 0, *positive, 1], np.float32)


def _midpoints(values: np.ndarray) -> np.ndarray:
    return (values[:-1] + values[1:]) / 2
