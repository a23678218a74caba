"""GGUF's Q4_0, which is our int4 in another layout, so codes pass between the two unchanged.

A block of 32 weights is a float16 scale and 16 bytes. Byte j has code j in its low half and code
j + 16 in its high half, each plus 8.
"""

from typing import Any, TypeGuard

import numpy as np

from gemma_jax.checkpoints.tensor import FLOAT32
from gemma_jax.ops.quantize import find_grids, int4_codes, pack, unpack
from gemma_jax.ops.weights import Int4, Quantized

_VALUES = 32
_SCALE_BYTES = 2
_BYTES = _SCALE_BYTES + _VALUES // 2


def quantize(rows: np.ndarray) -> np.ndarray:
    """The bytes of float32 rows: on their own grid if they lie on one, or else as in llama.cpp."""
    import gguf

    groups = rows.reshape(len(rows), -1, _VALUES)
    on_grid, scales = find_grids(groups)
    if not on_grid.any():
        return gguf.quantize(rows, gguf.GGMLQuantizationType.Q4_0)
    scales = scales.astype(np.float16)
    if on_grid.all():
        return _blocks(int4_codes(groups, scales), scales)
    stored = gguf.quantize(rows, gguf.GGMLQuantizationType.Q4_0)
    stored[on_grid] = _blocks(int4_codes(groups[on_grid], scales), scales)
    return stored


def to_int4(stored: np.ndarray) -> Int4:
    """From the bytes of some rows. The scales stay float16."""
    blocks = stored.reshape(len(stored), -1, _BYTES)
    scales: Any = blocks[..., :_SCALE_BYTES].copy().view(np.float16)[..., 0]
    both = blocks[..., _SCALE_BYTES:]
    codes: Any = pack(np.concatenate([both & 15, both >> 4], -1).view(np.int8) - 8)
    return Int4(codes, scales, None, None, FLOAT32)


def can_hold(weight: Quantized) -> TypeGuard[Int4]:
    """Whether it is symmetric int4 with its columns in order, in groups of whole blocks."""
    if not isinstance(weight, Int4) or weight.zeros is not None or weight.order is not None:
        return False
    return weight.shape[1] // weight.scales.shape[1] % _VALUES == 0


def from_int4(weight: Int4) -> np.ndarray:
    """The bytes of a weight that Q4_0 can hold. A longer group repeats its scale in each block."""
    codes = unpack(np.asarray(weight.codes)).reshape(weight.shape[0], -1, _VALUES)
    scales = np.asarray(weight.scales).astype(np.float16)
    return _blocks(codes, scales.repeat(codes.shape[1] // scales.shape[1], axis=1))


def _blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    low, high = np.split((codes.astype(np.int8) + 8).view(np.uint8), 2, axis=-1)
    blocks = np.concatenate([scales[..., None].view(np.uint8), low | (high << 4)], -1)
    return blocks.reshape(len(blocks), -1)
