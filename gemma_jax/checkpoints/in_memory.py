"""A model that is on devices, seen as a checkpoint, so that it is saved like any other."""

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gemma_jax import processes
from gemma_jax.checkpoints.checkpoint import Checkpoint, Origin
from gemma_jax.checkpoints.formats.sentence_files import EmbeddingSettings
from gemma_jax.checkpoints.save import check_save_options, check_update_is_kept, write_checkpoint
from gemma_jax.checkpoints.sources import Source
from gemma_jax.checkpoints.stream import BLOCKS_AHEAD, quantize_that_keeps, rounding_to
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor, WholeReads
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.forward import check_params
from gemma_jax.model.params import Params, named_tensors
from gemma_jax.ops.weights import Int4, LowRank, stored_mode
from gemma_jax.text.tokenizer import Tokenizer


def save_model(
    config: ModelConfig,
    params: Params,
    tokenizer: Tokenizer | None,
    stop_ids: Sequence[int],
    path: Source,
    format: str | None = None,
    overwrite: bool = False,
    *,
    dtype: Any = "auto",
    quantize: str | None = None,
    history: Sequence[dict[str, Any]] = (),
    sampling: Mapping[str, Any] | None = None,
    embedding_settings: EmbeddingSettings | None = None,
    update_sizes: Mapping[str, float] | None = None,
) -> None:
    """Every process must call this. They gather one tensor at a time, and the first one writes."""
    options = check_save_options(format, dtype, quantize, path)
    check_params(config, params)
    origin = Origin(update_sizes=dict(update_sizes or {}))
    if processes.several():
        # The writer's own check would gather tensors by itself, so all make it here together.
        whole = dataclasses.replace(as_checkpoint(config, params), origin=origin)
        stored = FLOAT32 if options.dtype is None else options.dtype
        if options.quantize or stored != FLOAT32:
            rounded = rounding_to(whole, stored, options.quantize)
            check_update_is_kept(whole, options.format, options.quantize or stored.name, rounded)
    weights = _Gathering(named_tensors(params))
    checkpoint = dataclasses.replace(
        as_checkpoint(config, params, weights.get),
        tokenizer=tokenizer,
        stop_ids=tuple(map(int, stop_ids)),
        history=tuple(history),
        sampling=dict(sampling or {}),
        embedding_settings=embedding_settings or EmbeddingSettings(),
        origin=origin,
    )
    if processes.several():
        tensors = {n: dataclasses.replace(t, base=None) for n, t in checkpoint.tensors.items()}
        checkpoint = dataclasses.replace(checkpoint, tensors=tensors, origin=Origin())
    failed = True
    try:
        if processes.is_leader():
            write_checkpoint(checkpoint, path, format, dtype, quantize, overwrite=overwrite)
        failed = False
    finally:
        # Even after an error, or the other processes would wait for ever.
        weights.finish()
        failed = processes.from_leader(failed)
    if failed:
        raise GemmaJaxError(f"Process 0 could not write {path}. Its own error has the cause.")


def as_checkpoint(config: ModelConfig, params: Params, fetch: Any = None) -> Checkpoint:
    """`fetch(name)` gives that weight with NumPy leaves."""
    weights = named_tensors(params)
    whole_reads = WholeReads(2)

    def on_host(name: str) -> Any:
        if fetch:
            return fetch(name)
        return whole_reads.get(name, lambda: _to_host(weights[name]))

    tensors = {
        name: _tensor(name, weight, functools.partial(on_host, name))
        for name, weight in weights.items()
    }
    checkpoint = Checkpoint(config, tensors)
    return dataclasses.replace(checkpoint, quantize=quantize_that_keeps(checkpoint))


def _tensor(name: str, weight: Any, host: Any) -> Tensor:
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
        block = host().map_rows(lambda leaf: leaf[rows])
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


class _Gathering:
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
