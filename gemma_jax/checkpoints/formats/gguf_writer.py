"""A GGUF file, a block at a time. The `gguf` package quantises, and writes the header."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType

from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few
from gemma_jax.checkpoints.formats.gguf_file import read_gguf_file
from gemma_jax.checkpoints.formats.gguf_settings import gguf_metadata, gguf_tensors
from gemma_jax.checkpoints.formats.names import gguf_name, stored_shape
from gemma_jax.checkpoints.stream import Block, check_finite
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor, in_file
from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.ops.quantize import mode_of

_FLOATS = {Kind.F32: FLOAT32, Kind.F16: np.dtype(np.float16), Kind.BF16: BFLOAT16}
_QUANTIZED = {"int8": Kind.Q8_0, "int4": Kind.Q4_0}
_ALWAYS_FLOAT32 = ("norm", "scale", "router")  # As llama.cpp needs them.
_GROUP = 32  # Values that share a scale.


class GgufWriter:
    """Making one checks the model and settles how each tensor is stored."""

    def __init__(self, checkpoint: Checkpoint, dtype: np.dtype | None, quantize: str | None):
        self._family = checkpoint.config.family
        self._metadata = gguf_metadata(checkpoint)
        self.tensors = gguf_tensors(checkpoint)
        self.dtype = _narrowest(self.tensors.values()) if dtype is None else dtype
        floats = next(kind for kind, each in _FLOATS.items() if each == self.dtype)
        self.kind = _QUANTIZED[quantize] if quantize else floats

        self._kinds = dict.fromkeys(self.tensors, Kind.F32)
        self._shapes = _shapes(self.tensors)
        uneven = []
        for name, spec in checkpoint.specs.items():
            mode = mode_of(spec.role, quantize)
            if mode and spec.shape[1] % _GROUP:
                uneven.append(name)
                mode = None
            if spec.role not in _ALWAYS_FLOAT32:
                self._kinds[gguf_name(name)] = _QUANTIZED[mode] if mode else floats
            self._shapes[gguf_name(name)] = stored_shape(checkpoint.config, spec)
        if uneven:
            warn(
                f"{self.kind.name} needs rows of a multiple of {_GROUP} values, so "
                f"{first_few(uneven)} are written as {self.dtype.name}."
            )

    @property
    def size(self) -> int:
        return sum(math.prod(self._byte_shape(name)) for name in self.tensors)

    def encode(self, name: str, rows: slice) -> np.ndarray:
        """The bytes of some rows."""
        tensor, kind = self.tensors[name], self._kinds[name]
        with np.errstate(all="ignore"):
            stored = _stored(check_finite(tensor, rows, tensor.read(rows)), kind)
        if _overflowed(stored, kind):
            raise GemmaJaxError(
                f"{tensor.label} has values too large for {kind.name}. Leave out ",
                Option("quantize"),
                ", and use ",
                Option("dtype", "bfloat16"),
                ".",
            )
        return np.ascontiguousarray(stored).view(np.uint8)

    def rounded(self, name: str, values: np.ndarray) -> np.ndarray:
        """What storing makes of some float32 rows of the tensor that we call `name`."""
        kind = self._kinds[gguf_name(name)]
        with np.errstate(all="ignore"):
            stored = _stored(values, kind)
            return stored.astype(FLOAT32) if kind in _FLOATS else gguf.dequantize(stored, kind)

    def write(self, path: Path, blocks: Iterable[Block]) -> dict[str, Tensor]:
        """`blocks` are from `encode`, in order. Returns each tensor's bytes in the file."""
        self._write_header(path)
        written = {}
        with path.open("ab") as file:
            for name, rows, values in blocks:
                if rows.start == 0:
                    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                    shape = self._byte_shape(name)
                    written[name] = in_file(name, path, file.tell(), shape, np.dtype(np.uint8))
                file.write(values.data)
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        metadata, found = read_gguf_file(path)
        if self._metadata.keys() - metadata.keys() or _shapes(found) != _shapes(self.tensors):
            raise OSError("its header reads back differently")
        return written

    def _write_header(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self._family)
        writer.add_type("model")
        writer.add_string("general.converter", "gemma-jax")
        prefix = "ALL" if self.kind == Kind.F32 else "MOSTLY"
        writer.add_file_type(gguf.LlamaFileType[f"{prefix}_{self.kind.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._metadata.items():
            writer.add_key_value(key, value, *_value_types(key, value))
        for name, shape in self._shapes.items():
            size = math.prod(self._byte_shape(name))
            writer.add_tensor_info(name, shape, FLOAT32, size, self._kinds[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

    def _byte_shape(self, name: str) -> tuple[int, int]:
        shape = self.tensors[name].shape
        values, size = gguf.GGML_QUANT_SIZES[self._kinds[name]]
        return shape[0], math.prod(shape[1:]) // values * size


def _narrowest(tensors: Iterable[Tensor]) -> np.dtype:
    """The float type that loses nothing of the matrices."""
    dtypes = {tensor.dtype for tensor in tensors if len(tensor.shape) == 2}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(_FLOATS.values()) else FLOAT32


def _stored(values: np.ndarray, kind: Kind) -> np.ndarray:
    if kind in _FLOATS:
        return values.astype(_FLOATS[kind], copy=False)
    return gguf.quantize(values.astype(FLOAT32, copy=False), kind)


def _overflowed(stored: np.ndarray, kind: Kind) -> bool:
    if kind in (Kind.F32, Kind.BF16):
        return False
    halves = stored.view(np.uint16)
    if kind != Kind.F16:  # Each group starts with its scale, in float16.
        halves = halves[:, :: gguf.GGML_QUANT_SIZES[kind][1] // 2]
    return bool((halves & 0x7FFF).max() >= 0x7C00)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _value_types(key: str, value: Any) -> tuple[GGUFValueType, GGUFValueType | None]:
    """llama.cpp refuses a key of another type than it expects: sizes and ids are unsigned."""
    if isinstance(value, list):
        return GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]) if value else None
    kind = GGUFValueType.get_type(value)
    if kind == GGUFValueType.INT32 and not key.startswith("general.sampling."):
        return GGUFValueType.UINT32, None
    return kind, None
