"""The safetensors container. Its library checks the header; we move the rows, a block at a time."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gemma_jax.checkpoints.tensor import BFLOAT16, Tensor, in_file
from gemma_jax.errors import GemmaJaxError

_DTYPES = {
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "C64": np.dtype(np.complex64),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise GemmaJaxError(
            f"{path} is truncated or damaged ({error}). Download or copy it again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"].startswith("F8"):
            raise GemmaJaxError(
                f"{name} in {path} is quantised to FP8 ({entry['dtype']}), which gemma-jax doesn't "
                "read. Use the model's bfloat16 release."
            )
        if entry["dtype"] not in _DTYPES:
            raise GemmaJaxError(
                f"{name} in {path} is stored as {entry['dtype']}, which isn't supported. "
                "Use the model's bfloat16 release."
            )
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = in_file(name, path, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
    return tensors


def write_safetensors(
    path: Path,
    shapes: dict[str, tuple[int, ...]],
    dtype: np.dtype,
    blocks: Iterable[np.ndarray],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`blocks` are the rows of the tensors in `shapes`, in order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for block in blocks:
            file.write(np.ascontiguousarray(block).view(np.uint8).data)
