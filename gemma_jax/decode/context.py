"""A cache on the devices, and the host's record of what it holds.

All padding and bucketing happens here, in NumPy, so that few programs are ever compiled.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from gemma_jax import sharding
from gemma_jax.config import ModelConfig
from gemma_jax.decode.steps import prefill
from gemma_jax.model.cache import Cache, init_cache, resize, rewind
from gemma_jax.model.params import Params
from gemma_jax.ops.target import Program, Target

LARGE_CACHE = 1 << 29  # Bytes.


def chunk_sizes(platform: str, batch: int = 1) -> tuple[int, int]:
    """A prefill chunk's two lengths: about where memory stops being the limit, and a long one."""
    return (32, max(128, 512 // batch)) if platform == "cpu" else (128, 512)


def capacity(config: ModelConfig, length: int, batch: int) -> int:
    """The cache size for `length` tokens. It doubles, so attention costs at most twice its due.

    Attention is a larger part of a batch's step, so there it is worth compiling more sizes.
    """
    bucket = max(128, 512 // batch, 1 << (length - 1).bit_length())
    if batch >= 8 and bucket > 256 and length <= bucket * 3 // 4:
        bucket = bucket * 3 // 4
    return min(bucket, config.context_length)


@functools.lru_cache(maxsize=256)
def program(
    function: Callable[..., Any], config: ModelConfig, target: Target, **static: Any
) -> Program:
    """`function(config, params, cache, ...)`, compiled with the cache donated and kept in place."""

    def run(params: Params, cache: Cache | None, *args: Any) -> Any:
        cache, result = function(config, params, cache, *args, **static)
        return sharding.keep_cache(cache, target.mesh), sharding.constrain(result, target.mesh)

    run.__name__ = function.__name__
    return Program(run, target, donate_argnums=() if function is _resize else 1)


class Context:
    def __init__(self, config: ModelConfig, params: Params, target: Target, dtype: str) -> None:
        self.config, self.params, self.target, self.dtype = config, params, target, dtype
        self.cache: Cache | None = None
        self.ids: list[int] = []  # The start of what a cache of one row holds; it may hold more.
        self._bound_for = 1  # The size of the batch that this row will be copied into.

    def fresh(self) -> "Context":
        return Context(self.config, self.params, self.target, self.dtype)

    def run(self, function: Callable[..., Any], *args: Any, **static: Any) -> Any:
        """Run a program on the cache, and fetch its result."""
        cache, self.cache = self.cache, None  # If we are interrupted, the donated cache is gone.
        compiled = program(function, self.config, self.target, **static)
        with jax.set_mesh(self.target.mesh):  # Ours, even if the caller has set another.
            self.cache, result = compiled(self.params, cache, *args)
        return jax.device_get(result)

    def reserve(self, length: int, batch: int = 1) -> None:
        """Make room for `length` tokens a row. Callers have checked that the model has as much."""
        if self.cache is not None and length <= self.cache.max_length:
            return
        size = capacity(self.config, length, max(batch, self._bound_for))
        if self.cache is not None and self.cache.nbytes > LARGE_CACHE:
            self._grow_by_layers(size)
        else:
            self.run(_resize, batch=batch, max_length=size, dtype=self.dtype)
        if self.target.mesh is None:  # A cache tied to no device would compile everything twice.
            self.cache = jax.device_put(self.cache, self.params.final_norm.sharding)

    def hold(self, ids: list[int]) -> None:
        """Make a cache of one row hold exactly `ids`, keeping the start that it has of them."""
        differing = (i for i, (a, b) in enumerate(zip(self.ids, ids, strict=False)) if a != b)
        kept = next(differing, min(len(self.ids), len(ids)))
        del self.ids[kept:]
        if not self._go_back(kept):
            self.ids, self.cache = [], None
        self.reserve(len(ids))
        for tokens, mask in self.chunks(ids[len(self.ids) :]):
            self.run(prefill, tokens, mask)
            jax.block_until_ready(self.cache)  # Queued chunks couldn't be interrupted.
            self.ids += tokens[mask].tolist()

    def hold_rows(self, prompts: Sequence[list[int]], copies: int, batch: int) -> None:
        """Fill `copies` rows with each prompt. Each is prefilled once, alone."""
        if batch == 1:
            return self.hold(prompts[0])
        self.ids, self.cache = [], None
        self.reserve(max(map(len, prompts)) + 1, batch)
        for index, ids in enumerate(prompts):
            single = self.fresh()
            single._bound_for = batch
            single.hold(ids)
            for row in range(index * copies, (index + 1) * copies):
                self.run(_insert, single.cache, np.int32(row))

    def chunks(self, ids: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`ids` as padded [1, size] tokens, each with its mask."""
        short, long = chunk_sizes(self.target.platform, self._bound_for)
        while ids:
            size = long if len(ids) > long * 3 // 4 else short
            part, ids = ids[:size], ids[size:]
            tokens = np.pad(np.array(part, np.int32), (0, size - len(part)))
            yield tokens[None], np.arange(size)[None] < len(part)

    def _grow_by_layers(self, size: int) -> None:
        """Free each old layer as its new one is made, so that there are never two whole caches."""
        assert self.cache
        layers, rest = list(self.cache.layers), dataclasses.replace(self.cache, layers=())
        self.cache = None
        for index, kind in enumerate(self.config.layer_kinds):
            config = dataclasses.replace(self.config, layer_kinds=(kind,))
            one = Context(config, self.params, self.target, self.dtype)
            one.cache = dataclasses.replace(rest, layers=(layers[index],))
            one.run(_resize, batch=len(rest.length), max_length=size, dtype=self.dtype)
            (layers[index],) = jax.block_until_ready(one.cache).layers
        self.cache = dataclasses.replace(rest, layers=tuple(layers), max_length=size)

    def _go_back(self, length: int) -> bool:
        """Cut the cache to `length` tokens, unless a ring has lost keys that the next one needs."""
        if self.cache is None or length == 0:
            return False
        if np.asarray(self.cache.length)[0] == length:
            return True
        if self.config.window and "local" in self.config.layer_kinds:
            ring = self.cache.layers[self.config.layer_kinds.index("local")]
            oldest_needed = max(0, length - self.config.window + 1)
            if not np.isin(np.arange(oldest_needed, length), np.asarray(ring.positions)).all():
                return False
        self.run(_rewind, np.array([length], np.int32))
        return True


def _resize(
    config: ModelConfig, _: Params, cache: Cache | None, *, batch: int, max_length: int, dtype: str
) -> tuple[Cache, None]:
    if cache is None:
        return init_cache(config, batch, max_length, dtype), None
    return resize(config, cache, max_length), None


def _rewind(config: ModelConfig, _: Params, cache: Cache, length: Array) -> tuple[Cache, None]:
    return rewind(cache, length), None


def _insert(
    config: ModelConfig, _: Params, cache: Cache, single: Cache, row: Array
) -> tuple[Cache, None]:
    single = resize(config, single, cache.max_length)

    def put(rows: Array, one: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, one, row, 0)

    return jax.tree.map(put, cache, single), None
