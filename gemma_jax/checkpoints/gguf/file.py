"""The bytes of a GGUF file: its header, its tensors and the layout of Q4_0.

The `gguf` package dequantises. Its own parser maps the whole file and makes several arrays for each
piece of the vocabulary, which is too slow for Gemma's.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import numpy as np

from gemma_jax.checkpoints.files import parsing
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor, in_file
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.quantize import find_grids, int4_codes, pack, unpack
from gemma_jax.ops.weights import Int4, Quantized

MAX_HEADER_BYTES = 128 << 20  # Gemma 3's has 7 MB.
MAX_ITEMS = 1 << 21

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
FLOAT_TYPES = {"F32": FLOAT32, "F16": np.dtype(np.float16), "BF16": BFLOAT16}

# Q4_0 is our int4 in another layout, so codes pass between the two unchanged. A block of 32 weights
# is a float16 scale and 16 bytes. Byte j has code j in its low half and code j + 16 in its high
# half, each plus 8.
_Q4_0_VALUES = 32
_Q4_0_SCALE_BYTES = 2
_Q4_0_BYTES = _Q4_0_SCALE_BYTES + _Q4_0_VALUES // 2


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
        return q4_0_to_int4(raw.read(rows))

    is_int4 = kind.name == "Q4_0" and len(shape) == 2
    return Tensor(raw.label, shape, FLOAT32, read, 8 * size // values, codes if is_int4 else None)


def quantize_q4_0(rows: np.ndarray) -> np.ndarray:
    """The bytes of float32 rows: on their own grid if they lie on one, or else as in llama.cpp."""
    import gguf

    groups = rows.reshape(len(rows), -1, _Q4_0_VALUES)
    on_grid, scales = find_grids(groups)
    if not on_grid.any():
        return gguf.quantize(rows, gguf.GGMLQuantizationType.Q4_0)
    scales = scales.astype(np.float16)
    if on_grid.all():
        return _q4_0_blocks(int4_codes(groups, scales), scales)
    stored = gguf.quantize(rows, gguf.GGMLQuantizationType.Q4_0)
    stored[on_grid] = _q4_0_blocks(int4_codes(groups[on_grid], scales), scales)
    return stored


def q4_0_to_int4(stored: np.ndarray) -> Int4:
    """`stored` is the bytes of some rows. The scales stay float16."""
    blocks = stored.reshape(len(stored), -1, _Q4_0_BYTES)
    scales: Any = blocks[..., :_Q4_0_SCALE_BYTES].copy().view(np.float16)[..., 0]
    both = blocks[..., _Q4_0_SCALE_BYTES:]
    codes: Any = pack(np.concatenate([both & 15, both >> 4], -1).view(np.int8) - 8)
    return Int4(codes, scales, None, None, FLOAT32)


def fits_q4_0(weight: Quantized) -> TypeGuard[Int4]:
    """Whether it is symmetric int4 with its columns in order, in groups of whole blocks."""
    if not isinstance(weight, Int4) or weight.zeros is not None or weight.order is not None:
        return False
    return weight.shape[1] // weight.scales.shape[1] % _Q4_0_VALUES == 0


def int4_to_q4_0(weight: Int4) -> np.ndarray:
    """The bytes of a weight that Q4_0 can hold. A longer group repeats its scale in each block."""
    codes = unpack(np.asarray(weight.codes)).reshape(weight.shape[0], -1, _Q4_0_VALUES)
    scales = np.asarray(weight.scales).astype(np.float16)
    return _q4_0_blocks(codes, scales.repeat(codes.shape[1] // scales.shape[1], axis=1))


def _q4_0_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    low, high = np.split((codes.astype(np.int8) + 8).view(np.uint8), 2, axis=-1)
    blocks = np.concatenate([scales[..., None].view(np.uint8), low | (high << 4)], -1)
    return blocks.reshape(len(blocks), -1)
