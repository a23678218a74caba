"""The two containers of a state dictionary, read a block of rows at a time.

The safetensors library only checks a file's header. The zip that `torch.save` writes is read
without torch, and its pickle can only describe tensors.
"""

import collections
import io
import json
import math
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemma_jax.checkpoints.tensor import BFLOAT16, Tensor, in_file, read_values
from gemma_jax.checkpoints.unsupported import refuse_known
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

MAX_PICKLE_BYTES = 16 << 20  # Gemma 3 27B's would be 0.2 MB.

_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": BFLOAT16.name,
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
}
_STATE_DICT_KEYS = ("model_state_dict", "state_dict", "model", "module", "state", "app")
# What trainers save beside the weights: arguments, paths, metrics. Each is read as `_Ignored`.
_TRAINER_METADATA = re.compile(
    r"argparse\.Namespace|(builtins|__builtin__)\.(set|frozenset|dict|list|int)|_codecs\.encode"
    r"|collections\.(defaultdict|Counter)|pathlib\.[\w.]*Path|torch\.(Size|device|b?float(16|32))"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|[\w.]+\.AttributeDict"
    r"|typing\.Any|omegaconf\.[\w.]+"
)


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


class _View(NamedTuple):
    storage: tuple[str, str, str, str, int]  # "storage", dtype, key, device, length
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Ignored(dict[Any, Any]):
    """Takes any arguments, items and state, and does nothing with them."""

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __setstate__(self, _: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if _TRAINER_METADATA.fullmatch(f"{module}.{name}"):
            return type("Ignored", (_Ignored,), {})  # A class of its own, for the reason below.
        allowed = {  # Made anew, since a pickle can set attributes on whatever it is given.
            "collections.OrderedDict": lambda: collections.OrderedDict(),
            "torch._utils._rebuild_tensor_v2": lambda *fields: _View(*fields[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(
                f"its pickle asks for {f'{module}.{name}'!r:.100}, and only tensors are allowed. "
                "Nothing was run. Save the weights alone, with torch.save(model.state_dict(), ...)"
            )
        return allowed[f"{module}.{name}"]

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_torch(path: Path) -> dict[str, Tensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            names = archive.namelist()
        if "data.pkl" not in entries:
            refuse_known(path, "file", [path.name, *(Path(name).name for name in names)])
            raise pickle.UnpicklingError("it is some other zip archive. Unpack it first")
        if "byteorder" in entries and _contents(path, entries["byteorder"]) != b"little":
            raise pickle.UnpicklingError("it is big-endian. Save it on a little-endian machine")
        saved = _state_dict(_unpickle(path, _contents(path, entries["data.pkl"])))
        views = {name: view for name, view in saved.items() if isinstance(view, _View)}
        return {str(name): _tensor(name, path, view, entries) for name, view in views.items()}
    except GemmaJaxError:
        raise
    except pickle.UnpicklingError as error:
        raise GemmaJaxError(f"{path} can't be read as a PyTorch checkpoint: {error}.") from error
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        refuse_known(path, "file", [path.name])
        raise GemmaJaxError(
            f"{path} is truncated or damaged ({error!r:.200}). Download or copy it again."
        ) from error


def _contents(path: Path, entry: zipfile.ZipInfo) -> bytes:
    with zipfile.ZipFile(path) as archive, archive.open(entry) as file:
        data = file.read(MAX_PICKLE_BYTES + 1)
    if len(data) > MAX_PICKLE_BYTES:
        raise pickle.UnpicklingError(f"its pickle is over {MAX_PICKLE_BYTES >> 20} MB")
    return data


def _unpickle(path: Path, data: bytes) -> Any:
    # The unpickler allocates whatever a length or a memo index says, so check them all first.
    for operation, argument, _ in pickletools.genops(data):
        if operation.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("a memo index is out of range")
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except pickle.UnpicklingError:
        refuse_known(path, "pickle", [data.decode("latin-1")])
        raise


def _state_dict(saved: dict[str, Any]) -> dict[str, Any]:
    """Trainers put it beside the optimiser's state, sometimes two levels down."""
    for _ in range(2):
        inner = (saved[key] for key in _STATE_DICT_KEYS if isinstance(saved.get(key), dict))
        saved = next(inner, saved)
    return saved


def _tensor(name: str, path: Path, view: _View, entries: dict[str, zipfile.ZipInfo]) -> Tensor:
    _, stored, key, *_ = view.storage
    dtype = np.dtype(stored)
    entry = entries[f"data/{key}"]
    if entry.compress_type != zipfile.ZIP_STORED:
        raise pickle.UnpicklingError("it has been compressed. Use the file that torch.save wrote")
    local_header = read_values(path, entry.header_offset, 30, np.dtype(np.uint8))
    start = entry.header_offset + 30 + sum(struct.unpack("<HH", local_header[26:].tobytes()))
    shape = tuple(view.shape) or (1,)
    strides = tuple(view.strides) or (1,)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    numbers = (view.offset, *shape, *strides)
    fits = (
        stored in _STORAGES.values()
        and all(type(number) is int and number >= 0 for number in numbers)
        and max(view.offset + span, math.prod(shape)) * dtype.itemsize <= entry.file_size
        and start + entry.file_size <= path.stat().st_size
    )
    if not fits and 0 not in shape:
        raise ValueError(f"{name} doesn't fit its storage")
    start += view.offset * dtype.itemsize
    tensor = in_file(name, path, start, shape, dtype)
    if 0 in shape or strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))):
        return tensor

    def read(rows: slice) -> np.ndarray:  # Its rows are scattered: map the file for this block.
        mapped = np.memmap(path, np.uint8, "r", start, span * dtype.itemsize)
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, mapped, strides=steps)[rows].copy()

    return Tensor(tensor.label, shape, dtype, read)
