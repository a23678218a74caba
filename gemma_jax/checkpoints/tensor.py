"""A tensor that is read on demand, in blocks of rows, so that no step holds a whole model."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.quantize import unpack
from gemma_jax.ops.weights import Int4, Int8, Quantized, is_weight

BLOCK_VALUES = 1 << 21
FLOAT32 = np.dtype(np.float32)
BFLOAT16 = np.dtype(jnp.bfloat16)

_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Tensor:
    """A shape, a dtype, and a function that reads a range of rows."""

    label: str  # What the user's files call it, for messages.
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[slice], np.ndarray]  # The caller must not write to the result.
    bits: int | None = None  # For each value, where the file is quantised.
    codes: Callable[[slice], Quantized] | None = None  # The same rows, if codes hold them exactly.
    base: "Tensor | None" = None  # What it was before adapters changed it.

    @classmethod
    def from_codes(
        cls, label: str, shape: tuple[int, ...], mode: str, codes: Callable[[slice], Quantized]
    ) -> Self:
        return cls(label, shape, FLOAT32, lambda rows: dense(codes(rows)), _BITS[mode], codes)

    @classmethod
    def from_array(cls, label: str, values: np.ndarray) -> Self:
        return cls(label, values.shape, values.dtype, lambda rows: values[rows])

    @property
    def mode(self) -> str | None:
        """The value of `quantize` that keeps its codes as they are."""
        return f"int{self.bits}" if self.codes else None

    def blocks(self) -> Iterator[slice]:
        """Ranges of rows that cover the tensor. Only the last may be shorter than the first."""
        rows = self.shape[0]
        count = max(1, math.ceil(math.prod(self.shape) / BLOCK_VALUES))
        step = max(1, math.ceil(rows / count))
        return (slice(at, min(at + step, rows)) for at in range(0, rows, step))

    def floats(self, rows: slice) -> np.ndarray:
        return self.read(rows).astype(np.float32, copy=False)

    def whole(self) -> np.ndarray:
        return self.read(slice(0, self.shape[0]))

    def flat(self, start: int, stop: int) -> np.ndarray:
        """A range of values in row-major order, cut short where the tensor ends."""
        width = math.prod(self.shape[1:])
        rows = slice(start // width, min(-(-stop // width), self.shape[0]))
        return self.read(rows).reshape(-1)[start % width :][: stop - start]

    def row_range(self, start: int, stop: int) -> Self:
        def shifted(read: Callable[[slice], Any]) -> Callable[[slice], Any]:
            return lambda rows: read(slice(start + rows.start, start + rows.stop))

        shape = (stop - start, *self.shape[1:])
        codes = shifted(self.codes) if self.codes else None
        return replace(self, shape=shape, read=shifted(self.read), codes=codes)

    def take_rows(self, order: np.ndarray) -> Self:
        """A tensor whose row i is row `order[i]` of this one. Rows should move only a little."""

        def reordered(read: Callable[[slice], Any]) -> Callable[[slice], Any]:
            def pick(rows: slice) -> Any:
                start = int(order[rows].min())
                block = read(slice(start, int(order[rows].max()) + 1))
                return take(block, order[rows] - start)

            return pick

        shape = (len(order), *self.shape[1:])
        codes = reordered(self.codes) if self.codes else None
        return replace(self, shape=shape, read=reordered(self.read), codes=codes)

    def as_matrix(self) -> Self:
        """A stack of matrices as one, with the rows of each in turn."""
        shape = (math.prod(self.shape[:-1]), self.shape[-1])
        width = shape[1]
        if isinstance(self.read, _FileRows):  # A block needn't read all of each matrix it touches.
            return replace(self, shape=shape, read=replace(self.read, row_shape=(width,)))

        def read(rows: slice) -> np.ndarray:
            return self.flat(rows.start * width, rows.stop * width).reshape(-1, width)

        return replace(self, shape=shape, read=read, codes=None)

    def mapped(self, change: Callable[[np.ndarray, slice], np.ndarray]) -> Self:
        """A float32 tensor whose blocks are `change(block, rows)`."""
        return replace(
            self, dtype=FLOAT32, read=lambda rows: change(self.floats(rows), rows), codes=None
        )

    def expect(self, *shape: int, dtype: DTypeLike | None = None) -> Self:
        if self.shape != shape or (dtype is not None and dtype != self.dtype):
            wanted = "" if dtype is None else f"{np.dtype(dtype)} "
            raise GemmaJaxError(
                f"{self.label} is {self.dtype} {list(self.shape)}, but should be "
                f"{wanted}{list(shape)}. The file is damaged, or belongs to another model."
            )
        return self


def take(weight: Any, rows: slice | np.ndarray) -> Any:
    """Some rows of an array, an `Int8` or an `Int4`."""
    return weight.map_rows(lambda leaf: leaf[rows]) if is_weight(weight) else weight[rows]


class WholeReads:
    """A small cache of arrays that can only be read whole, kept while their blocks are read."""

    def __init__(self, count: int = 1) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._cached: dict[Hashable, Any] = {}

    def get(self, key: Hashable, read: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._cached:
                if len(self._cached) == self._count:
                    del self._cached[next(iter(self._cached))]
                self._cached[key] = read()
            return self._cached[key]


def dense(weight: np.ndarray | Quantized) -> np.ndarray:
    """Any weight of NumPy arrays in float32. `weight.dense()` would compile for each shape."""
    if isinstance(weight, Int8):
        return np.multiply(weight.codes, weight.scales, dtype=np.float32)
    if not isinstance(weight, Int4):
        return weight.astype(np.float32, copy=False)
    values = unpack(np.asarray(weight.codes)).astype(np.float32)
    if weight.zeros is not None:
        values -= np.asarray(weight.zeros)[..., None]
    values = (values * np.asarray(weight.scales, np.float32)[..., None]).reshape(weight.shape)
    return values if weight.order is None else values[:, np.argsort(weight.order)]


def read_values(path: Path, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
    """Plain reads, not mmap, whose pages would count as ours until the file was closed."""
    values = np.empty(count * dtype.itemsize, np.uint8)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            complete = file.readinto(values.data) == values.size
    except OSError as error:
        raise GemmaJaxError(f"Can't read {path}: {error.strerror}.") from error
    if not complete:
        raise GemmaJaxError(f"{path} is truncated. Download or copy it again.")
    return values.view(dtype)


@dataclass(frozen=True)
class _FileRows:
    path: Path
    offset: int
    row_shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, rows: slice) -> np.ndarray:
        width = math.prod(self.row_shape)
        start = self.offset + rows.start * width * self.dtype.itemsize
        count = rows.stop - rows.start
        values = read_values(self.path, start, count * width, self.dtype)
        return values.reshape(count, *self.row_shape)


def in_file(name: str, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """A row-major tensor that starts `offset` bytes into a file."""
    shape = shape or (1,)
    return Tensor(f"{name} in {path.name}", shape, dtype, _FileRows(path, offset, shape[1:], dtype))


def same_values(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    def same(a: np.ndarray, b: np.ndarray) -> bool:
        return np.array_equal(a, b) or np.allclose(a, b, tolerance, 0.0, equal_nan=True)

    return first is second or (
        first.shape == second.shape
        and all(same(first.floats(rows), second.floats(rows)) for rows in first.blocks())
    )
