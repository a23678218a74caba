"""The cases of `gemma-jax check` that compare one kernel or operation with NumPy on the host."""

import dataclasses
import math
import operator
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from time import perf_counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax import ops
from gemma_jax.devices.bench import best_of, seconds
from gemma_jax.ops import experts, quantize
from gemma_jax.ops.attention import NO_POSITION, CacheRows, KeyValues, Queries
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import Int8, Weight

# Shares of the largest value. bfloat16 keeps 8 bits, and a few of its roundings can add up.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
WINDOW, _SLOTS, _CAP, _WIDTH = 1920, 2048, 50.0, 512


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    error: float | None = None  # None if there is no finite one, which JSON couldn't hold.
    exception: str | None = None  # With its traceback.
    seconds: float = 0.0


class Case(NamedTuple):
    name: str
    tolerance: float
    measure_error: Callable[[], float]


def attempt(case: Case) -> Check:
    """Run a case. An exception, as from a kernel that won't compile, is a failure too."""
    start = perf_counter()
    try:
        error = case.measure_error()
    except Exception as exception:
        check = failure(case.name, exception)
    else:
        detail = f"error {error:.1e}, allowed {case.tolerance:.0e}"
        finite = error if math.isfinite(error) else None
        check = Check(case.name, error <= case.tolerance, detail, finite)
    return dataclasses.replace(check, seconds=round(perf_counter() - start, 1))


def failure(name: str, exception: Exception) -> Check:
    trace = "".join(traceback.format_exception(exception))
    return Check(name, False, f"{type(exception).__name__}: {exception!s:.300}", exception=trace)


def relative_error(found: np.ndarray, expected: np.ndarray, axis: int | None = None) -> float:
    """As a share of the largest value: in each vector along `axis`, or in the whole."""
    return float(np.max(np.abs(found - expected).max(axis) / np.abs(expected).max(axis)))


def operation_cases(target: Target, cache_dtype: str) -> Iterator[Case]:
    narrow = TOLERANCES["bfloat16"]
    for weights in ("float32", "bfloat16", "int8", "int4"):
        tolerance = TOLERANCES.get(weights, narrow)
        yield Case(f"products in {weights}", tolerance, partial(product_error, target, weights))
    # A TPU's kernel takes the first's scales by row, and the second's by column and in two tiles.
    for width in (4096, 14336):
        measure = partial(product_error, target, "int4", width)
        yield Case(f"products in int4, {width:,} wide", narrow, measure)
    for weights in ("bfloat16", "int8", "int4"):
        yield Case(f"experts in {weights}", narrow, partial(expert_error, target, weights))
    for stage, time in (("prefill", 128), ("decode", 1)):
        measure = partial(attention_error, target, cache_dtype, time)
        name = f"{stage} attention"
        yield Case(f"{name} past the window", narrow, measure)
        yield Case(f"{name}, heads of 512", narrow, partial(measure, head_dim=512, window=None))
        yield Case(
            f"{name}, heads of 128, int8 cache", narrow, partial(measure, head_dim=128, int8=True)
        )


def bandwidth_reached(target: Target) -> float:
    """Bytes a second, for one row through 1 GiB of bfloat16 weights as a decode step takes it."""

    def layers(x: jax.Array, matrices: list[jax.Array]) -> jax.Array:
        return reduce(ops.current().matmul, matrices, x)

    matrices = [jnp.full((8192, 8192), 2.0**-13, jnp.bfloat16) for _ in range(8)]
    program = Program(layers, target)

    def passes() -> list[jax.Array]:
        return [program(np.ones((1, 8192), np.float32), matrices) for _ in range(8)]

    return 8 * sum(matrix.nbytes for matrix in matrices) / best_of(2, seconds, passes)


def _stored(target: Target, matrix: np.ndarray, weights: str) -> tuple[Weight, np.ndarray]:
    """The weight, and the values that it stands for."""
    if weights in quantize.MODES:
        rounded = quantize.quantize(matrix, weights, jnp.bfloat16)
        return ops.backend_for(target).laid_out(rounded), np.asarray(rounded.dense())
    weight = jnp.asarray(matrix, weights)
    return weight, np.asarray(weight, np.float32)


def product_error(target: Target, weights: str, width: int = _WIDTH) -> float:
    random = np.random.default_rng(0)
    matrix, x = (random.standard_normal((rows, width), np.float32) for rows in (384, 130))
    weight, values = _stored(target, matrix, weights)

    def products(x: jax.Array, weight: Weight) -> list[jax.Array]:
        return [ops.current().matmul(x[:rows], weight) for rows in (1, 16, len(x))]

    expected, found = x @ values.T, Program(products, target)(x, weight)
    return float(np.max([relative_error(part, expected[: len(part)]) for part in found]))


def expert_error(target: Target, weights: str) -> float:
    """For one token, and for a chunk that fills several tiles of one expert and none of another."""
    random, count = np.random.default_rng(0), 8
    matrix = random.standard_normal((count * 128, _WIDTH), np.float32)
    weight, values = _stored(target, matrix, weights)
    x = random.standard_normal((1, 70, _WIDTH), np.float32)
    chosen = np.stack([np.full((1, 70), 5), random.choice([0, 1, 3, 7], (1, 70))], -1)
    shares = random.uniform(0.5, 1, chosen.shape).astype(np.float32)

    def mixed(weight: Weight, *calls: tuple[jax.Array, ...]) -> list[jax.Array]:
        mix = partial(ops.current().mix_experts, operator.call, [weight], count)
        return [mix(experts.Routed(*call)) for call in calls]

    calls = [(x[:, :time], chosen[:, :time], shares[:, :time]) for time in (1, 70)]
    found = Program(mixed, target)(weight, *calls)
    theirs = values.reshape(count, -1, _WIDTH)[chosen]
    expected = np.einsum("btc,btcoi,bti->bto", shares, theirs, x)
    return float(np.max([relative_error(part, expected[:, : part.shape[1]]) for part in found]))


def attention_error(
    target: Target,
    dtype: str,
    time: int,
    head_dim: int = 256,
    window: int | None = WINDOW,
    int8: bool = False,
) -> float:
    """Over several of any kernel's blocks. One row is full or has wrapped; one is part empty."""
    random = np.random.default_rng(0)
    newest = np.array([[5000 if window else _SLOTS - 1], [700]], np.int32)
    positions = newest - (newest - np.arange(_SLOTS, dtype=np.int32)) % _SLOTS
    positions = np.where(positions < 0, NO_POSITION, positions)
    # Every input is exact in bfloat16, so any error is the kernel's.
    codes = random.integers(-127, 128, (2, 2, 2, _SLOTS, head_dim), np.int8)
    scales = random.choice(np.array([2**-6, 2**-7], np.float32), (2, 2, 2, _SLOTS, 1))
    vectors = random.integers(-127, 128, (2, time, 4, head_dim)).astype(np.float32) / 64
    # Even heads have scores that the cap changes. Odd ones attend evenly, so a lost block shows.
    vectors[:, :, 1::2] /= 256
    # The keys on either side of the window's edge are the last query's best, so any slip shows.
    edge = (newest[0, 0] - WINDOW + np.arange(2)) % _SLOTS
    codes[0, 0, 0, edge] = 64 * vectors[0, -1, 0]
    at = newest + np.arange(1 - time, 1, dtype=np.int32)
    queries = Queries(jnp.asarray(vectors), jnp.asarray(at), window, _CAP, jnp.dtype(dtype))
    keys, values = codes * scales
    if int8:
        stored = [Int8(*pair, queries.dtype) for pair in zip(codes, scales, strict=True)]
    else:
        stored = [keys.astype(queries.dtype), values.astype(queries.dtype)]
    cache = KeyValues(stored[0], stored[1], jnp.asarray(positions))
    in_place = ops.backend_for(target).reads_in_place
    rows = CacheRows(jnp.arange(2), jnp.int32(0)) if in_place else None

    found = Program(lambda *args: ops.current().attend_cache(*args), target)(queries, cache, rows)
    expected = _attention_on_host(queries, keys, values, positions)
    return relative_error(np.asarray(found), expected, axis=-1)


def _attention_on_host(
    queries: Queries, keys: np.ndarray, values: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    vectors, at = np.asarray(queries.vectors), np.asarray(queries.positions)
    group = vectors.shape[2] // keys.shape[1]
    scores = vectors.swapaxes(1, 2) @ keys.repeat(group, 1).mT
    age = at[:, None, :, None] - positions[:, None, None, :]
    seen = (age >= 0) & (age < (queries.window or NO_POSITION))
    weights = seen * np.exp(_CAP * np.tanh(scores / _CAP))
    return (weights / weights.sum(-1, keepdims=True) @ values.repeat(group, 1)).swapaxes(1, 2)


def strict(target: Target) -> Target:
    """With no falling back to XLA, which would hide a kernel that doesn't compile."""
    return dataclasses.replace(target, kernels_required=True)
