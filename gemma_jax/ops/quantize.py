"""Rounding weights to 8 or 4 bits, in NumPy. Rows are independent, so blocks can go one by one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.weights import Int4, Int8, Quantized, Role

MODES = ("int8", "int4")
GROUP = 32

# The relative error within which a group lies on a grid. Storing it in bfloat16 adds 0.17%.
_GRID_TOLERANCE = 0.005
# The codes that a group's extreme value may have. A grid that ends at 1, 2 or 3 is part of these.
# The last is the ordinary choice, which a group keeps if none fits.
_EXTREME_CODES = (-4, -5, -6, -7, -8)
_MIN_GRID_GROUP = 8  # Fewer values often fit a grid by chance.
_PROBED_GROUPS = 2  # Of each row. The rest is searched only if one of them is on a grid.


def check_mode(mode: str | None) -> None:
    if mode is not None and mode not in MODES:
        raise GemmaJaxError(Option("quantize"), f" must be 'int8', 'int4' or None, not {mode!r}.")


def mode_of(role: Role, mode: str | None) -> str | None:
    """How one tensor of a model is stored. Small ones are never quantised; tables get 8 bits.

    At 4 bits, tables add 17 points to SmolLM2's loss in perplexity. llama.cpp spares them too.
    """
    if mode is None or role in ("norm", "scale", "router"):
        return None
    return "int8" if role == "table" else mode


def quantize(rows: np.ndarray, mode: str, dtype: DTypeLike, search: bool = True) -> Quantized:
    """`rows` as a weight with NumPy leaves, whose products will be computed in `dtype`.

    Without `search`, int4 doesn't look for a grid. That is how 0.1.0 and 0.2.0 rounded.
    """
    rows = rows.astype(np.float32, copy=False)
    leaves: tuple[Any, Any] = _int8(rows) if mode == "int8" else _int4(rows, search)
    if mode == "int8":
        return Int8(*leaves, np.dtype(dtype))
    return Int4(*leaves, None, None, np.dtype(dtype))


def abstract(shape: tuple[int, ...], mode: str, dtype: DTypeLike, backend: Backend) -> Quantized:
    """The shapes and dtypes of such a weight on the backend's devices."""
    rows, columns = shape
    one_row = quantize(np.zeros((1, columns)), mode, dtype)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype),
        backend.laid_out(one_row),
    )


def in_groups(rows: np.ndarray) -> np.ndarray:
    """A matrix as [rows, groups, values], with a group for each of int4's scales."""
    count, columns = rows.shape
    if columns % 2:
        raise GemmaJaxError(f"int4 needs an even number of columns, not {columns}. Use int8.")
    return rows.reshape(count, -1, math.gcd(columns, GROUP))


def find_grids(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which rows of [rows, groups, values] lie on symmetric 4-bit grids, and those rows' scales.

    Such weights come from quantisation-aware training or from an earlier rounding. A row counts if
    most of its groups fit, so ordinary weights never do.
    """
    on_grid = _search(groups[:, :_PROBED_GROUPS])[1].any(1)
    on_grid &= groups.shape[-1] >= _MIN_GRID_GROUP
    scales, fits = _search(_rows(groups, on_grid))
    mostly_fits = fits.mean(1) > 0.5
    on_grid[on_grid] = mostly_fits
    return on_grid, scales[mostly_fits]


def int4_codes(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The nearest codes from -8 to 7, as floats, given a scale for each group."""
    return _round(groups, scales[..., None].astype(np.float32), -8, 7)


def pack(codes: np.ndarray) -> np.ndarray:
    """Codes from -8 to 7, two to a byte along the last axis."""
    halves = codes.astype(np.int8).view(np.uint8) & 15
    return halves[..., 0::2] | (halves[..., 1::2] << 4)


def unpack(codes: np.ndarray) -> np.ndarray:
    signed = codes.view(np.int8)
    return np.stack([(signed << 4) >> 4, signed >> 4], -1).reshape(*codes.shape[:-1], -1)


def _round(values: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    codes = values / np.where(scales == 0, 1, scales)
    return np.clip(np.rint(codes, out=codes), low, high, out=codes)


def _int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(rows).max(-1, keepdims=True) / np.float32(127)
    return _round(rows, scales, -127, 127).astype(np.int8), scales


def _int4(rows: np.ndarray, search: bool) -> tuple[np.ndarray, np.ndarray]:
    groups = in_groups(rows)
    scales = np.empty(groups.shape[:2], jnp.bfloat16)
    on_grid = np.zeros(len(rows), bool)
    if search:
        on_grid, grid_scales = find_grids(groups)
        scales[on_grid] = grid_scales
    # Adapters and stopped runs depend on these very scales, so they must never change.
    ordinary = _rows(groups, ~on_grid)
    scales[~on_grid] = _fit(ordinary, _extremes(ordinary) / -8)[0]
    return pack(int4_codes(groups, scales)), scales


def _search(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's scale, and whether it fits. One that fits no grid gets the ordinary scale."""
    flat = groups.reshape(-1, groups.shape[-1])
    needed = (1 - _GRID_TOLERANCE**2) * np.vecdot(flat, flat)
    extremes = _extremes(flat)
    # The smallest value is nearly always one step, so most groups need only this one try.
    steps = np.rint(np.abs(extremes) / _smallest(flat))
    scales, explained = _fit(flat, extremes / -np.clip(steps, 1, 8))
    for code in _EXTREME_CODES:
        left = np.flatnonzero(explained < needed)
        scales[left], explained[left] = _fit(flat[left], extremes[left] / code)
    return scales.reshape(groups.shape[:-1]), (explained >= needed).reshape(groups.shape[:-1])


def _smallest(groups: np.ndarray) -> np.ndarray:
    """Each group's smallest magnitude that isn't 0, or 1 for a group of zeros."""
    # Magnitudes sort as their bits do, and subtracting 1 wraps a zero round to the end.
    ranks = np.abs(groups).view(np.uint32) - np.uint32(1)
    smallest = np.take_along_axis(groups, ranks.argmin(-1, keepdims=True), -1)[..., 0]
    return np.where(smallest == 0, 1, np.abs(smallest))


def _extremes(groups: np.ndarray) -> np.ndarray:
    """Each group's largest value, with its sign. On -8, it puts all 16 codes to use."""
    return np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)[..., 0]


def _fit(groups: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares scales for the codes that `scales` give, and the squares they explain."""
    codes = int4_codes(groups, scales)
    products = np.vecdot(groups, codes)
    fitted = products / np.maximum(np.vecdot(codes, codes), 1)
    return fitted, fitted * products


def _rows(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`values[mask]`, with no copy in the usual case that it is all of them."""
    return values if mask.all() else values.compress(mask, axis=0)
