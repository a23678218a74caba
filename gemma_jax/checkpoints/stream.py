"""The one path from any checkpoint to a device or a file: cast, check and quantise, by blocks."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor, dense
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops import quantize as rounding
from gemma_jax.ops.weights import Int4, Quantized, Role

THREADS = min(8, os.cpu_count() or 1)
BLOCKS_AHEAD = 2 * THREADS  # Blocks that may be waiting for the caller.
MAX_UPDATE_LOSS = 0.5  # The share of an adapter's update that rounding may lose.
_SAMPLED_ROWS = 64

# From the name of a tensor and float32 rows of it, to those rows as they would be stored.
Rounding = Callable[[str, np.ndarray], np.ndarray]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Block(NamedTuple):
    """Some rows of the tensor `name`, ready to be written or placed."""

    name: str
    rows: slice
    values: Any


def converted_blocks(
    checkpoint: Checkpoint, name: str, dtype: np.dtype, quantize: str | None
) -> Iterator[Block]:
    """One tensor in that dtype and quantisation, converted on a few threads."""

    def convert(rows: slice) -> Block:
        return Block(name, rows, convert_rows(checkpoint, name, rows, dtype, quantize))

    return in_order(convert, checkpoint.tensors[name].blocks())


def convert_rows(
    checkpoint: Checkpoint, name: str, rows: slice, dtype: np.dtype, quantize: str | None
) -> Any:
    """Some rows of one tensor, as an array, Int8 or Int4 of NumPy arrays.

    Here and below, `quantize` is the whole model's. The tensor's role decides what it gets.
    """
    return _convert(checkpoint.tensors[name], checkpoint.specs[name].role, rows, dtype, quantize)


def _convert(tensor: Tensor, role: Role, rows: slice, dtype: np.dtype, quantize: str | None) -> Any:
    mode = rounding.mode_of(role, quantize)
    with np.errstate(all="ignore"):  # Whatever goes wrong shows as a value that isn't finite.
        if mode is None:
            return check_finite(tensor, rows, tensor.read(rows).astype(dtype, copy=False))
        if tensor.codes and tensor.mode == mode:
            kept = tensor.codes(rows)
            check_finite(tensor, rows, np.asarray(kept.scales))
            return dataclasses.replace(kept, dtype=dtype)
        return rounding.quantize(check_finite(tensor, rows, tensor.floats(rows)), mode, dtype)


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
    order: Any = block.order if isinstance(block, Int4) else None
    leaves: list[Any] = jax.tree.leaves(block)
    return [(slice(0, len(leaf)) if leaf is order else rows, leaf) for leaf in leaves]


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on a few threads, which work only a little ahead of the caller."""
    # Beside our threads, BLAS's own would spend their time waiting for each other.
    with _thread_pools().limit(limits=1, user_api="blas"), ThreadPoolExecutor(THREADS) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > BLOCKS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@functools.cache
def _thread_pools() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def check_finite(tensor: Tensor, rows: slice, values: np.ndarray) -> np.ndarray:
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


def in_precision(checkpoint: Checkpoint, precision: Precision) -> Checkpoint:
    """The checkpoint with the values that `load` gives for that dtype and quantize."""

    def rounded(tensor: Tensor, role: Role) -> Tensor:
        mode = rounding.mode_of(role, precision.quantize)
        if mode == "int4" and precision.legacy_int4:
            return legacy_int4(tensor)
        if mode:
            codes = functools.partial(
                _convert, tensor, role, dtype=FLOAT32, quantize=precision.quantize
            )
            return Tensor.from_codes(tensor.label, tensor.shape, mode, codes)
        if precision.dtype == "float32":
            return dataclasses.replace(tensor, base=None)
        read = functools.partial(_convert, tensor, role, dtype=BFLOAT16, quantize=None)
        return dataclasses.replace(tensor, dtype=BFLOAT16, read=read, base=None)

    specs = checkpoint.specs
    tensors = {name: rounded(each, specs[name].role) for name, each in checkpoint.tensors.items()}
    return dataclasses.replace(checkpoint, tensors=tensors, adapters=(), base_precision=precision)


def legacy_int4(tensor: Tensor) -> Tensor:
    """A matrix as 0.1.0 and 0.2.0 rounded it, which their adapters and stopped runs depend on.

    They looked for no grid, and rounded Q4_0 again. It is known by its float16 scales: the codes
    that they kept, GPTQ's and their own, have float32 and bfloat16 ones.
    """

    def codes(rows: slice) -> Quantized:
        if tensor.mode == "int4":
            kept = _convert(tensor, "matrix", rows, FLOAT32, "int4")
            if kept.scales.dtype != np.float16:
                return kept
        values = check_finite(tensor, rows, tensor.floats(rows))
        return rounding.quantize(values, "int4", FLOAT32, search=False)

    return Tensor.from_codes(tensor.label, tensor.shape, "int4", codes)


def differs_from_legacy_int4(tensor: Tensor) -> bool:
    """Whether `legacy_int4` may give other values than int4 does today."""
    if tensor.mode == "int4":
        return _convert(tensor, "matrix", slice(0, 1), FLOAT32, "int4").scales.dtype == np.float16

    def has_grid(rows: slice) -> bool:
        with np.errstate(all="ignore"):
            return bool(rounding.find_grids(rounding.in_groups(tensor.floats(rows)))[0].any())

    return any(in_order(has_grid, tensor.blocks()))


def rounding_to(checkpoint: Checkpoint, dtype: np.dtype, quantize: str | None) -> Rounding:
    """How our own format rounds each tensor, for that dtype and quantize."""

    def rounded(name: str, values: np.ndarray) -> np.ndarray:
        # A tower's tensors have no spec, and are never quantised.
        mode = quantize and rounding.mode_of(checkpoint.specs[name].role, quantize)
        with np.errstate(all="ignore"):
            return dense(rounding.quantize(values, mode, dtype) if mode else values.astype(dtype))

    return rounded


def measure_update(checkpoint: Checkpoint, name: str, rows: slice, rounded: Rounding) -> np.ndarray:
    """Over some rows, the sums of squares of the base, of the adapters' update, and of the error
    that rounding the merged weights adds."""
    base, merged = _before_and_after(checkpoint.tensors[name], rows)
    error = rounded(name, merged) - merged
    return np.array([_squares(x) for x in (base, merged - base, error)])


def _before_and_after(tensor: Tensor, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """Rows that the base doesn't have count as zeros there."""
    assert tensor.base
    merged = check_finite(tensor, rows, tensor.floats(rows))
    base = np.zeros_like(merged)
    stop = min(rows.stop, tensor.base.shape[0])
    if rows.start < stop:
        base[: stop - rows.start] = tensor.base.floats(slice(rows.start, stop))
    return base, merged


def _squares(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def share_lost(update: float, error: float) -> float:
    """The size of a rounding error beside that of an update, from their sums of squares."""
    return min(1.0, math.sqrt(error / update)) if update else 0.0


def update_sizes(checkpoint: Checkpoint) -> dict[str, float]:
    """The sum of squares of the adapters' update, in the first rows of each tensor that has one."""
    sizes = dict(checkpoint.origin.update_sizes)
    for name, tensor in checkpoint.tensors.items():
        if tensor.base:
            base, merged = _before_and_after(tensor, _sampled_rows(tensor))
            sizes[name] = _squares(merged - base)
    return {name: size for name, size in sizes.items() if size and name in checkpoint.tensors}


def shares_lost(
    checkpoint: Checkpoint, sizes: dict[str, float], rounded: Rounding
) -> dict[str, float]:
    """The share that rounding loses of each update that `update_sizes` measured."""
    shares = {}
    for name, size in sizes.items():
        tensor = checkpoint.tensors[name]
        merged = tensor.floats(_sampled_rows(tensor))
        shares[name] = share_lost(size, _squares(rounded(name, merged) - merged))
    return shares


def lost_updates(
    checkpoint: Checkpoint, sizes: dict[str, float], dtype: np.dtype, quantize: str | None
) -> list[str]:
    """The tensors in which this type rounds most of the update away."""
    if dtype == FLOAT32 and quantize is None:
        return []
    shares = shares_lost(checkpoint, sizes, rounding_to(checkpoint, dtype, quantize))
    return [name for name, share in shares.items() if share > MAX_UPDATE_LOSS]


def _sampled_rows(tensor: Tensor) -> slice:
    return slice(0, min(_SAMPLED_ROWS, tensor.shape[0]))
