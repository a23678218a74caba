"""A tensor that is read on demand, in blocks of rows, so that no step holds a whole model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax.numpy as jnp
import numpy as np

from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.weights import Quantized

BLOCK_VALUES = 1 << 20
FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)


@dataclass(frozen=True)
class Tensor:
    label: str  # What the user's files call it, for messages.
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[slice], np.ndarray]  # A run of rows, as an array that may be a view.
    quantized: Callable[[slice], Quantized] | None = None  # The rows' codes, if we can keep them.
    base: "Tensor | None" = None  # What it was before adapters changed it.

    @classmethod
    def of(cls, label: str, array: np.ndarray) -> Self:
        array = np.atleast_1d(array)
        return cls(label, array.shape, array.dtype, array.__getitem__)

    def blocks(self) -> Iterator[slice]:
        step = block_rows(self.shape)
        return (slice(at, min(at + step, self.shape[0])) for at in range(0, self.shape[0], step))

    def floats(self, rows: slice) -> np.ndarray:
        return self.read(rows).astype(np.float32, copy=False)

    def whole(self) -> np.ndarray:
        return self.read(slice(0, self.shape[0]))

    def row_range(self, start: int, stop: int) -> Self:
        def read(rows: slice) -> np.ndarray:
            return self.read(slice(start + rows.start, start + rows.stop))

        return type(self)(self.label, (stop - start, *self.shape[1:]), self.dtype, read)

    def mapped(self, change: Callable[[np.ndarray, slice], np.ndarray]) -> Self:
        """A float32 tensor whose blocks are `change(block, rows)`."""
        return replace(
            self, dtype=FLOAT32, read=lambda rows: change(self.floats(rows), rows), quantized=None
        )

    def expect(self, *shape: int, dtype: type | None = None) -> Self:
        if self.shape != shape or dtype not in (None, self.dtype):
            wanted = f"{np.dtype(dtype)} " if dtype else ""
            raise GemmaJaxError(
                f"{self.label} is {self.dtype} {list(self.shape)}, but should be "
                f"{wanted}{list(shape)}. The file is damaged, or belongs to another model."
            )
        return self


def block_rows(shape: tuple[int, ...]) -> int:
    """A power of two, so that blocks line up with packed words and stored chunks."""
    return 1 << max(3, (BLOCK_VALUES // max(1, math.prod(shape[1:]))).bit_length() - 1)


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


def in_file(name: str, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """A row-major tensor that starts `offset` bytes into a file."""
    shape = shape or (1,)
    width = math.prod(shape[1:])

    def read(rows: slice) -> np.ndarray:
        start, count = offset + rows.start * width * dtype.itemsize, rows.stop - rows.start
        return read_values(path, start, count * width, dtype).reshape(count, *shape[1:])

    return Tensor(f"{name} in {path.name}", shape, dtype, read)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(first.floats(rows), second.floats(rows)) for rows in first.blocks()
    )
