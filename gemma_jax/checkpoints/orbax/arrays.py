"""The arrays of an Orbax checkpoint, through TensorStore, the layer that Orbax stores them with.

Orbax itself saves and restores a whole tree at once; here a block of rows is enough.
"""

import collections
import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gemma_jax.checkpoints.files import optional_json, parsing
from gemma_jax.checkpoints.tensor import BLOCK_VALUES, Tensor, WholeReads
from gemma_jax.errors import GemmaJaxError

METADATA = "_METADATA"
MARKERS = (METADATA, "manifest.ocdbt")

_HEADERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_WRITES_AT_ONCE = 4


def is_orbax(folder: Path) -> bool:
    markers = (*MARKERS, "*/.zarray", "*/zarr.json")
    return any(any(folder.glob(marker)) for marker in markers)


def find_orbax(path: Path) -> Path | None:
    """The checkpoint that is `path`, the only one in it, or a Kauldron run's latest."""
    if is_orbax(path):
        return path
    inner = [child for child in path.glob("[!.]*/") if is_orbax(child)]
    if inner:
        return inner[0] if len(inner) == 1 else None
    saved = [*path.glob("ckpt_*/default"), *path.glob("checkpoints/ckpt_*/default")]
    by_step = {folder.parent.name.removeprefix("ckpt_"): folder for folder in saved}
    finished = [step for step in by_step if step.isdecimal()]  # An unfinished one has a suffix.
    return by_step[max(finished, key=int)] if finished else None


class Arrays:
    """A checkpoint's arrays, by the keys of their place in the tree, joined with dots."""

    def __init__(self, folder: Path) -> None:
        import tensorstore

        self.folder = folder
        self._whole_reads = WholeReads()
        self._store: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
        if (folder / "manifest.ocdbt").exists():
            self._store = {"driver": "ocdbt", "base": self._store}
        # Older versions of Orbax leave out a chunk of zeros; otherwise a missing one is damage.
        self._metadata = optional_json(folder / METADATA)
        self._sparse = not self._metadata.get("store_array_data_equal_to_fill_value")
        with self._reading():
            keys = tensorstore.KvStore.open(self._store).result().list().result()
            parts = [key.decode().rpartition("/") for key in keys]
        self.drivers = {name: _HEADERS[last] for name, _, last in parts if last in _HEADERS}

    def listed_names(self) -> list[str]:
        """The leaves that the tree's metadata lists, whether or not their arrays are there."""
        with parsing(self.folder / METADATA):
            leaves = self._metadata.get("tree_metadata", {}).values()
            keys = [[str(part["key"]) for part in leaf["key_metadata"]] for leaf in leaves]
        return [".".join(parts) for parts in keys]

    def open(self, name: str) -> Any:
        import tensorstore

        if name not in self.drivers:
            raise GemmaJaxError(f"{self.folder} lacks the array {name}. Copy it again.")
        spec = {"driver": self.drivers[name], "kvstore": self._store, "path": name}
        with self._reading():
            return tensorstore.open(spec | {"fill_missing_data_reads": self._sparse}).result()

    def tensor(self, name: str) -> Tensor:
        array = self.open(name)
        shape = tuple(array.shape)
        chunk_rows = array.chunk_layout.read_chunk.shape[0]

        def read(rows: slice) -> np.ndarray:
            if chunk_rows * math.prod(shape[1:]) <= 2 * BLOCK_VALUES:
                return self.read(array[rows])
            parts = []  # A chunk can only be decompressed whole, so keep it for the next block.
            for at in range(rows.start - rows.start % chunk_rows, rows.stop, chunk_rows):
                chunk = self.read_once((name, at), array[at : min(at + chunk_rows, shape[0])])
                parts.append(chunk[max(0, rows.start - at) : rows.stop - at].copy())
            return np.concatenate(parts)

        return Tensor(f"{name} in {self.folder.name}", shape, array.dtype.numpy_dtype, read)

    def read_once(self, key: Any, view: Any) -> np.ndarray:
        return self._whole_reads.get(key, lambda: self.read(view))

    def read(self, view: Any) -> np.ndarray:
        with self._reading():
            return view.read().result()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise GemmaJaxError(
                f"{self.folder} is incomplete or damaged ({_cause(error)}). Copy it again."
            ) from error


def write_arrays(
    folder: Path, blocks: Iterable[tuple[str, tuple[int, ...], slice, np.ndarray]]
) -> None:
    """Write each block, given as (array name, array shape, rows, values), as one chunk."""
    import tensorstore

    context = tensorstore.Context({"file_io_sync": False, "file_io_locking": {"mode": "none"}})
    arrays: dict[str, Any] = {}
    pending: collections.deque[Any] = collections.deque()
    try:
        for name, shape, rows, values in blocks:
            if name not in arrays:
                spec = _new_array(folder.resolve() / name, shape, values)
                arrays[name] = tensorstore.open(spec, create=True, context=context).result()
            write = arrays[name][rows].write(values, can_reference_source_data_indefinitely=True)
            write.commit.force()
            pending.append(write)
            if len(pending) > _WRITES_AT_ONCE:
                pending.popleft().result()
        while pending:
            pending.popleft().result()
    except ValueError as error:
        raise OSError(_cause(error)) from error
    finally:
        for write in pending:  # No write may outlive the staging folder.
            write.exception()
    tree = {
        str(tuple(name.split("."))): {
            "key_metadata": [{"key": key, "key_type": 2} for key in name.split(".")],  # 2: dict
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in arrays
    }
    flags = {"use_ocdbt": False, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    (folder / METADATA).write_text(json.dumps({"tree_metadata": tree, **flags}))


def _new_array(path: Path, shape: tuple[int, ...], chunk: np.ndarray) -> dict[str, Any]:
    grid = {"name": "regular", "configuration": {"chunk_shape": chunk.shape}}
    layout = {"shape": shape, "data_type": chunk.dtype.name, "chunk_grid": grid, "codecs": _CODECS}
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{path}/"},
        "metadata": layout,
        "store_data_equal_to_fill_value": True,
    }


def _cause(error: ValueError) -> str:
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0][:400]
