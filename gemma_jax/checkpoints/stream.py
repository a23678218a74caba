"""The one path from any checkpoint to a device or a file: cast, check and quantise, by blocks."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gemma_jax.checkpoints.checkpoint import stored_mode
from gemma_jax.checkpoints.tensor import BFLOAT16, Tensor
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops import quantize as rounding
from gemma_jax.ops.weights import Int4

THREADS = min(8, os.cpu_count() or 1)


def convert_rows(tensor: Tensor, rows: slice, dtype: np.dtype, quantize: str | None) -> Any:
    """Some rows, as an array, Int8 or Int4 of NumPy arrays. Norms are never quantised."""
    if quantize is None or len(tensor.shape) == 1:
        with np.errstate(over="ignore", invalid="ignore"):
            return _finite(tensor, rows, tensor.read(rows).astype(dtype, copy=False))
    if tensor.quantized is not None and stored_mode(tensor) == quantize:
        kept = tensor.quantized(rows)
        _finite(tensor, rows, kept.scales)
        return dataclasses.replace(kept, dtype=dtype)
    return rounding.quantize(_finite(tensor, rows, tensor.floats(rows)), quantize, dtype)


def converted_blocks(
    tensor: Tensor, dtype: np.dtype, quantize: str | None
) -> Iterator[tuple[slice, Any]]:
    return in_order(
        lambda rows: (rows, convert_rows(tensor, rows, dtype, quantize)), tensor.blocks()
    )


def abstract_weight(tensor: Tensor, block: Any) -> Any:
    """The shapes and dtypes of the whole weight that `block` is a part of."""

    def whole(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tensor.shape[0], *leaf.shape[1:]), leaf.dtype)

    weight = jax.tree.map(whole, block)
    if isinstance(block, Int4) and block.order is not None:  # The one leaf that has no rows.
        order = jax.ShapeDtypeStruct(block.order.shape, block.order.dtype)
        return dataclasses.replace(weight, order=order)
    return weight


def leaf_rows(block: Any, rows: slice) -> list[tuple[slice, np.ndarray]]:
    """Each leaf of a block, with the rows of the whole leaf that it fills."""
    order = block.order if isinstance(block, Int4) else None
    leaves = jax.tree.leaves(block)
    return [(slice(0, len(leaf)) if leaf is order else rows, leaf) for leaf in leaves]


def in_order(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map` on a few threads, which work only a little ahead of the caller."""
    with ThreadPoolExecutor(THREADS) as pool:
        pending: collections.deque[Future[Any]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _finite(tensor: Tensor, rows: slice, values: np.ndarray) -> np.ndarray:
    if values.dtype == BFLOAT16:  # NumPy's isfinite is slow on it, so look at the exponent.
        finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7F80
    else:
        finite = np.isfinite(values).all()
    if not finite:
        bad = ~np.isfinite(values.astype(np.float32)).reshape(len(values), -1).all(1)
        raise GemmaJaxError(
            f"{tensor.label} holds NaN or infinity, first in row {rows.start + bad.argmax():,}. "
            "The file is damaged, or training diverged or overflowed float16: use an earlier "
            "checkpoint."
        )
    return values
