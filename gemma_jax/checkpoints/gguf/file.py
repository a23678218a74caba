"""The GGUF container. The `gguf` package dequantises; its own parser maps the whole file and makes
several arrays for each piece of the vocabulary, which is too slow for Gemma's."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gemma_jax.checkpoints.files import parsing
from gemma_jax.checkpoints.gguf import q4_0
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor, in_file
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.weights import Int4

MAX_HEADER_BYTES = 128 << 20  # Gemma 3's has 7 MB.
MAX_ITEMS = 1 << 21

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
FLOAT_TYPES = {"F32": FLOAT32, "F16": np.dtype(np.float16), "BF16": BFLOAT16}


def read_gguf_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata as plain Python values, and the tensors by name. Experts' rows are stacked."""
    size = path.stat().st_size
    with parsing(path), path.open("rb") as file:
        header = _Header(file, min(size, MAX_HEADER_BYTES))
        _, version = header.numbers("I", 2)
        if version not in (2, 3):
            raise GemmaJaxError(
                f"{path} is GGUF version {version}; only little-endian 2 and 3 are supported."
            )
        tensor_count, key_count = header.count(), header.count()
        metadata = {header.string(): header.value() for _ in range(key_count)}
        kinds = [str(metadata.get(f"general.{key}")) for key in ("type", "architecture")]
        refuse_known(path, "gguf", kinds)
        entries = {header.string(): header.tensor_entry() for _ in range(tensor_count)}
        start = file.tell() + -file.tell() % metadata.get("general.alignment", 32)
        return metadata, {
            name: _tensor(name, path, shape, kind, start + offset, size)
            for name, (shape, kind, offset) in entries.items()
        }


class _Header:
    def __init__(self, file: BinaryIO, limit: int) -> None:
        self._file, self._left = file, limit

    def take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError("its header is truncated, or a length in it is wrong")
        return self._file.read(count)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def count(self) -> int:
        if (count := self.numbers("Q")[0]) > MAX_ITEMS:
            raise ValueError(f"it claims a list of {count:,} items")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            (kind,) = self.numbers("I")
            count = self.count()
            if kind == _STRING:
                return [self.string() for _ in range(count)]
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return self.string()
        (number,) = self.numbers(_NUMBERS[kind])
        # The shortest decimal of a float32 is the number that its author typed, such as 1e-06.
        return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number

    def tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        if not 1 <= (axes := self.numbers("I")[0]) <= 4:
            raise ValueError(f"a tensor has {axes} axes")
        shape = self.numbers("Q", axes)[::-1]
        (kind,) = self.numbers("I")
        (offset,) = self.numbers("Q")
        return shape, kind, offset


def _tensor(
    name: str, path: Path, shape: tuple[int, ...], code: int, offset: int, file_size: int
) -> Tensor:
    import gguf

    kind = gguf.GGMLQuantizationType(code)
    values, size = gguf.GGML_QUANT_SIZES[kind]  # Of one quantised block.
    if 0 in shape or shape[-1] % values or (values > 1 and len(shape) == 1):
        raise ValueError(f"{name} is {kind.name} {list(shape)}")
    if len(shape) == 3 and "_exps." in name:
        shape = (shape[0] * shape[1], shape[2])
    if offset + math.prod(shape) // values * size > file_size:
        raise GemmaJaxError(f"{path} is truncated: {name} runs past its end. Download it again.")
    if kind.name in FLOAT_TYPES:
        return in_file(name, path, offset, shape, FLOAT_TYPES[kind.name])
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)  # Also builds its tables, unthreaded.
    except NotImplementedError as error:
        raise GemmaJaxError(
            f"{name} in {path} is {kind.name}, which the gguf package can't dequantise. "
            "Upgrade it, or use another quantisation of the model."
        ) from error
    raw = in_file(name, path, offset, (*shape[:-1], shape[-1] // values * size), np.dtype(np.uint8))

    def read(rows: slice) -> np.ndarray:
        return gguf.dequantize(raw.read(rows), kind)

    def codes(rows: slice) -> Int4:
        return q4_0.to_int4(raw.read(rows))

    is_int4 = kind.name == "Q4_0" and len(shape) == 2
    return Tensor(raw.label, shape, FLOAT32, read, 8 * size // values, codes if is_int4 else None)
