"""Write a checkpoint in any format, and read it back before it takes its name."""

import contextlib
import dataclasses
import functools
import math
import threading
import warnings
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gemma_jax import processes
from gemma_jax.checkpoints.checkpoint import Checkpoint, Origin, first_few
from gemma_jax.checkpoints.destination import Destination, staged
from gemma_jax.checkpoints.gguf.file import FLOAT_TYPES
from gemma_jax.checkpoints.hf.sentence_transformers import write_settings
from gemma_jax.checkpoints.hf.towers import Towers, open_towers, read_towers
from gemma_jax.checkpoints.hf.write import write_hf
from gemma_jax.checkpoints.orbax.native import write_native
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.sources import Source, public_name
from gemma_jax.checkpoints.stream import (
    BLOCKS_AHEAD,
    MAX_UPDATE_LOSS,
    Block,
    Rounding,
    convert_rows,
    in_order,
    rounding_to,
    shares_lost,
    update_sizes,
)
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor, WholeReads, take
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, Option, counted, warn
from gemma_jax.model.params import Params, float_dtype, named_tensors, tensor_specs
from gemma_jax.ops.quantize import MODES, check_mode, mode_of
from gemma_jax.ops.weights import Int4, LowRank, stored_mode
from gemma_jax.progress import progress_bar

FORMATS = ("orbax", "hf", "gguf")
_GGUF_MODES = {"q8_0": "int8", "q4_0": "int4", "int8": "int8", "int4": "int4"}


@dataclass(frozen=True)
class SaveOptions:
    format: str
    dtype: np.dtype | None  # None: the narrowest that loses nothing.
    quantize: str | None


def write_checkpoint(
    checkpoint: Checkpoint,
    path: Source,
    format: str | None,
    dtype: DTypeLike,
    quantize: str | None = None,
    progress: bool = False,
    overwrite: bool = False,
    text_only: bool = False,
) -> None:
    """The options are `convert`'s."""
    options = check_save_options(format, dtype, quantize, path)
    destination = Destination.checked(path, overwrite, is_file=options.format == "gguf")
    history = tuple(map(_without_paths, checkpoint.history))
    checkpoint = dataclasses.replace(checkpoint, history=history)
    towers = None if text_only else _towers_to_keep(checkpoint.origin, options.format)
    if destination.is_file:
        _write_gguf(checkpoint, destination, options, _Checksums(progress))
    else:
        _write_folder(checkpoint, towers, destination, options, _Checksums(progress))


def write_from_devices(
    checkpoint: Checkpoint,
    params: Params,
    path: Source,
    format: str | None,
    dtype: DTypeLike,
    quantize: str | None,
    overwrite: bool,
    text_only: bool,
) -> None:
    """Write a loaded model. Every process gathers one tensor at a time, and the first writes."""
    options = check_save_options(format, dtype, quantize, path)
    weights = _HostWeights(named_tensors(params))
    tensors = as_checkpoint(checkpoint.config, params, weights.get).tensors
    origin = checkpoint.origin
    if processes.several():
        # The writer's own check would gather tensors by itself, so all make it here together.
        stored = FLOAT32 if options.dtype is None else options.dtype
        _check_rounding(checkpoint, options.format, stored, options.quantize)
        tensors = {name: dataclasses.replace(each, base=None) for name, each in tensors.items()}
        origin = dataclasses.replace(origin, update_sizes={})
    gathered = dataclasses.replace(checkpoint, tensors=tensors, origin=origin)
    failed = True
    try:
        if processes.is_leader():
            write_checkpoint(
                gathered, path, format, dtype, quantize, overwrite=overwrite, text_only=text_only
            )
        failed = False
    finally:
        # Even after an error, or the other processes would wait for ever.
        weights.finish()
        failed = processes.from_leader(failed)
    if failed:
        raise GemmaJaxError(f"Process 0 could not write {path}. Its own error has the cause.")


def check_save_options(
    format: str | None, dtype: DTypeLike, quantize: str | None, output: Source = ""
) -> SaveOptions:
    named_gguf = str(output).lower().rstrip("/").endswith(".gguf")
    if format is None:
        format = "gguf" if named_gguf else "orbax"
    if format not in FORMATS:
        raise GemmaJaxError(Option("format"), f" must be 'orbax', 'hf' or 'gguf', not {format!r}.")
    if format == "gguf":
        return SaveOptions(format, _gguf_dtype(dtype), _gguf_mode(quantize))
    if named_gguf:
        raise GemmaJaxError(
            f"{output} names a GGUF file, but ",
            Option("format", format),
            " writes a folder. Change the name or the format.",
        )
    check_mode(quantize)
    if format == "hf" and quantize:
        raise GemmaJaxError(
            "transformers can't read our quantised weights. Leave out ",
            Option("quantize"),
            ", or use the orbax or gguf format.",
        )
    return SaveOptions(format, None if dtype == "auto" else float_dtype(dtype), quantize)


def _gguf_dtype(dtype: DTypeLike) -> np.dtype | None:
    if dtype == "auto":
        return None
    for allowed in FLOAT_TYPES.values():
        spelling = allowed.name if isinstance(dtype, str) else allowed
        if spelling == dtype:
            return allowed
    raise GemmaJaxError(
        Option("dtype"),
        f" must be 'float32', 'float16' or 'bfloat16', not {dtype!r}. Q8_0 and Q4_0 are values of ",
        Option("quantize"),
        ".",
    )


def _gguf_mode(quantize: str | None) -> str | None:
    if quantize is None:
        return None
    if mode := _GGUF_MODES.get(str(quantize).lower()):
        return mode
    raise GemmaJaxError(
        Option("quantize"),
        f" must be 'q8_0' or 'q4_0' for GGUF, not {quantize!r}. For another kind, write the file "
        "unquantised and give it to llama-quantize.",
    )


def _towers_to_keep(origin: Origin, format: str) -> Towers | None:
    if origin.towers and format == "hf":
        try:
            return open_towers(origin.towers, origin.name)
        except GemmaJaxError as error:
            hint = (" Or export the text model alone, with ", Option("text_only", True), ".")
            raise GemmaJaxError(error, *hint) from error
    if origin.towers:
        warn(
            f"The {format} format can't hold vision or audio towers, so this export is text only. "
            "The hf format keeps them."
        )
    elif origin.skipped_towers:
        warn(
            "This export is text only: vision and audio towers are kept only from a multimodal "
            "base in Hugging Face's format."
        )
    return None


def _without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """The history that 0.1.0 and 0.2.0 wrote has the path of each adapter."""
    if "adapter" not in record:
        return record
    return record | {"adapter": public_name(str(record["adapter"]))}


def check_update_is_kept(
    checkpoint: Checkpoint, format: str, label: str, rounded: Rounding
) -> None:
    """Refuse an export whose type, `label`, would round most of the adapters' update away."""
    sizes = update_sizes(checkpoint)

    def lost_by(rounded: Rounding) -> list[str]:
        """The tensors that lose their update, if they are most of it by size or by number."""
        shares = shares_lost(checkpoint, sizes, rounded)
        lost = [name for name, share in shares.items() if share > MAX_UPDATE_LOSS]
        error = sum(share**2 * sizes[name] for name, share in shares.items())
        by_size = error > MAX_UPDATE_LOSS**2 * sum(sizes.values())
        return lost if by_size or 2 * len(lost) > len(sizes) else []

    if not (lost := lost_by(rounded)):
        return
    # Try the smallest type first. Q8_0 has more scales than our int8, so it holds as much.
    types: list[tuple[np.dtype, str | None]] = [] if format == "hf" else [(FLOAT32, "int8")]
    types += [(np.dtype(np.float16), None)] if format == "gguf" else [(BFLOAT16, None)]
    holding = (each for each in types if not lost_by(rounding_to(checkpoint, *each)))
    dtype, quantize = next(holding, (FLOAT32, None))
    hint: list[str | Option] = [Option("dtype", dtype.name), ", unquantised"]
    if quantize:
        hint = [Option("quantize", "q8_0" if format == "gguf" else "int8")]
    raise GemmaJaxError(
        f"Rounding to {label} loses most of the adapter's update, in {len(lost)} of the "
        f"{counted(len(sizes), 'tensor')} that it changes ({first_few(lost)}), so the export "
        "wouldn't be the model that was trained. Use ",
        *hint,
        ", which holds it.",
    )


def _check_rounding(
    checkpoint: Checkpoint, format: str, dtype: np.dtype, quantize: str | None
) -> None:
    if quantize or dtype != FLOAT32:
        rounded = rounding_to(checkpoint, dtype, quantize)
        check_update_is_kept(checkpoint, format, quantize or dtype.name, rounded)


def _write_folder(
    checkpoint: Checkpoint,
    towers: Towers | None,
    destination: Destination,
    options: SaveOptions,
    checksums: "_Checksums",
) -> None:
    is_hf = options.format == "hf"
    quantize = None if is_hf else options.quantize or checkpoint.quantize
    dtype = _lossless_dtype(checkpoint, towers, is_hf) if options.dtype is None else options.dtype
    tensors = checkpoint.tensors | (towers.tensors if towers else {})
    whole = dataclasses.replace(checkpoint, tensors=tensors)
    _check_rounding(whole, options.format, dtype, quantize)
    value_bytes = {"int8": 1, "int4": 0.5, None: dtype.itemsize}[quantize]
    size = int(value_bytes * sum(math.prod(tensor.shape) for tensor in tensors.values()))

    def rows_of(text: Checkpoint, towers: Towers | None, name: str, rows: slice) -> object:
        if towers and name in towers.tensors:
            return towers.rows(name, rows, dtype)
        return convert_rows(text, name, rows, dtype, quantize)

    with staged(destination, size) as staging:
        write_settings(staging, checkpoint.config, checkpoint.embedding_settings)
        with checksums.writing(tensors, functools.partial(rows_of, checkpoint, towers)) as blocks:
            if is_hf:
                write_hf(staging, checkpoint, towers, dtype, blocks)
            else:
                write_native(staging, checkpoint, quantize, blocks)
        with warnings.catch_warnings(action="ignore"):  # The source has given them already.
            # A second copy of Gemma 3's tokenizer would take 0.3 GB.
            copy = open_checkpoint(staging, tokenizer=checkpoint.tokenizer)
        copied_towers = read_towers(copy.files[0]) if towers else None
        checksums.read_back(tensors, functools.partial(rows_of, copy, copied_towers))


def _lossless_dtype(checkpoint: Checkpoint, towers: Towers | None, is_hf: bool) -> np.dtype:
    if is_hf and checkpoint.quantize:  # Codes times scales need float32.
        return FLOAT32
    if towers and any(tensor.dtype != BFLOAT16 for tensor in towers.tensors.values()):
        return FLOAT32
    return float_dtype(checkpoint.stored_dtype)


def _write_gguf(
    checkpoint: Checkpoint, destination: Destination, options: SaveOptions, checksums: "_Checksums"
) -> None:
    from gemma_jax.checkpoints.gguf.write import GgufWriter

    checkpoint.config.check_generates("A GGUF export")
    writer = GgufWriter(checkpoint, options.dtype, options.quantize)
    if options.quantize or writer.dtype != FLOAT32:
        label = writer.kind.name if options.quantize else writer.dtype.name
        check_update_is_kept(checkpoint, "gguf", label, writer.rounded)
    with staged(destination, writer.size) as staging:
        with checksums.writing(writer.tensors, writer.encode) as blocks:
            stored = writer.write(staging / destination.path.name, blocks)
        checksums.read_back(writer.tensors, lambda name, rows: stored[name].read(rows))


Rows = Callable[[str, slice], object]  # Some rows of the tensor with that name, as they are stored.


class _Checksums:
    """Streams blocks to a writer, and then compares what is on the disk with them."""

    def __init__(self, progress: bool) -> None:
        self._progress = progress
        self._written: dict[tuple[str, int], int] = {}

    def writing(
        self, tensors: dict[str, Tensor], read: Rows
    ) -> contextlib.closing[Generator[Block, None, None]]:
        """Its threads end with the `with` block, whatever happens."""

        def blocks() -> Generator[Block, None, None]:
            for block, checksum in self._blocks(tensors, read, "Writing"):
                self._written[block.name, block.rows.start] = checksum
                yield block

        return contextlib.closing(blocks())

    def read_back(self, tensors: dict[str, Tensor], read: Rows) -> None:
        for block, checksum in self._blocks(tensors, read, "Reading back"):
            if self._written.get((block.name, block.rows.start)) != checksum:
                raise OSError(f"{block.name} reads back differently, from row {block.rows.start}")

    def _blocks(
        self, tensors: dict[str, Tensor], read: Rows, title: str
    ) -> Generator[tuple[Block, int], None, None]:
        def summed(place: tuple[str, slice]) -> tuple[Block, int]:
            values = read(*place)
            checksum = 0
            for leaf in jax.tree.leaves(values):
                checksum = zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data, checksum)
            return Block(*place, values), checksum

        places = ((name, rows) for name, each in tensors.items() for rows in each.blocks())
        total = sum(math.prod(tensor.shape) for tensor in tensors.values())
        with progress_bar(
            total=total, shown=self._progress, unit="", description=title, unit_scale=True
        ) as bar:
            for block, checksum in in_order(summed, places):
                columns = math.prod(tensors[block.name].shape[1:])
                bar.update((block.rows.stop - block.rows.start) * columns)
                yield block, checksum


def as_checkpoint(
    config: ModelConfig, params: Params, fetch: Callable[[str], Any] | None = None
) -> Checkpoint:
    """Loaded weights as lazy tensors. `fetch(name)` gives that weight with NumPy leaves."""
    weights = named_tensors(params)
    whole_reads = WholeReads(2)

    def on_host(name: str) -> Any:
        return whole_reads.get(name, lambda: _to_host(weights[name]))

    tensors = {
        name: _tensor(name, weight, functools.partial(fetch or on_host, name))
        for name, weight in weights.items()
    }
    specs = tensor_specs(config).values()
    for quantize in MODES:  # Look for the one that leaves every tensor as it is stored.
        if all(tensors[spec.name].mode == mode_of(spec.role, quantize) for spec in specs):
            return Checkpoint(config, tensors, quantize=quantize)
    return Checkpoint(config, tensors)


def _tensor(name: str, weight: Any, host: Callable[[], Any]) -> Tensor:
    if isinstance(weight, LowRank):
        base = _tensor(name, weight.base, lambda: host().base)

        def merge(values: np.ndarray, rows: slice) -> np.ndarray:
            a, b = host().a.astype(np.float32), host().b[rows].astype(np.float32)
            return values + (np.float32(host().scale) * b) @ a

        return dataclasses.replace(base.mapped(merge), bits=None, base=base)
    mode = stored_mode(weight)
    if mode is None:
        return Tensor(name, tuple(weight.shape), np.dtype(weight.dtype), lambda rows: host()[rows])

    def codes(rows: slice) -> Any:
        block = take(host(), rows)
        if not isinstance(block, Int4):
            return block
        return dataclasses.replace(block, codes=block.codes.reshape(*block.scales.shape, -1))

    return Tensor.from_codes(name, weight.shape, mode, codes)


def _to_host(weight: Any) -> Any:
    def gather(leaf: Any) -> np.ndarray:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return processes.gather(leaf)
        if isinstance(leaf, jax.Array) and [d.platform for d in leaf.devices()] != ["cpu"]:
            leaf = jax.device_put(leaf, may_alias=False)  # An array keeps its host copy for life.
        return np.asarray(leaf)

    return jax.tree.map(gather, weight)


class _HostWeights:
    """Weights on the host, a few at a time. Across processes, in an order that they all share."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self._weights = weights
        self._lock = threading.Lock()
        self._waiting = list(weights) if processes.several() else []
        # As many as the writer's threads can be working on.
        self._whole_reads = WholeReads(BLOCKS_AHEAD + 1)

    def get(self, name: str) -> Any:
        with self._lock:
            while name in self._waiting:
                self._fetch(self._waiting.pop(0))
            return self._fetch(name)

    def finish(self) -> None:
        """Take part in every gathering that is left."""
        while self._waiting:
            _to_host(self._weights[self._waiting.pop(0)])

    def _fetch(self, name: str) -> Any:
        return self._whole_reads.get(name, lambda: _to_host(self._weights[name]))
