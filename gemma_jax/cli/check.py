"""Test this installation on its own device, in a few minutes and with no download.

Each kernel and kind of weight, the engine, a gradient and any mesh are compared with a plain
float32 reference. The exit status is 0 only if all agree. For a bug report, send the --json output.
"""

import argparse
import dataclasses
import json
import math
import operator
import os
import platform
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from importlib import metadata
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax import ops, sharding
from gemma_jax.api.load import from_checkpoint, load
from gemma_jax.api.model import Model
from gemma_jax.cli.info import installation
from gemma_jax.config import ModelConfig
from gemma_jax.devices import bench, placement
from gemma_jax.devices.diagnostics import unseen_accelerator
from gemma_jax.devices.plan import Plan, find_chip
from gemma_jax.model.forward import forward
from gemma_jax.model.params import Params
from gemma_jax.ops import experts, quantize
from gemma_jax.ops.attention import NO_POSITION, CacheRows, KeyValues, Queries
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import Int8, Weight, is_weight, stored_mode
from gemma_jax.progress import note

# The smallest model that every kernel suits, and that 8 devices can split.
CONFIG = ModelConfig(
    family="gemma2",
    vocab_size=512,
    width=512,
    mlp_width=1024,
    num_heads=8,
    num_kv_heads=2,
    head_dim=128,
    layer_kinds=("local", "global"),
    context_length=2048,
    query_scalar=2,  # With small random weights, the usual 128 would make all scores alike.
    window=128,
    attention_cap=50.0,
    logit_cap=30.0,
    tied_head=False,
)
# Tolerances. On a CPU, two layers in bfloat16 differ from float32 by 1e-2, or with that cache 4e-2.
_TWO_LAYERS, _INT8_CACHE = 5e-2, 1e-1
_PACKAGES = ("jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy", "flax")
_VARIABLES = (
    "JAX_PLATFORMS",
    "LIBTPU_INIT_ARGS",
    "XLA_FLAGS",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
)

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    # If a driver ends the process there is no JSON, and these lines show how far it came.
    say = note if args.json else partial(print, flush=True)
    report = installation() | _software()
    for name, value in report.items():
        say(f"{name.replace('_', ' '):19}{value}")
    checks = []

    def record(check: Check) -> None:
        checks.append(check)
        say(f"{'pass' if check.passed else 'FAIL':6}{check.name}: {check.detail}")

    try:
        record(_finding("JAX sees the machine's accelerators", unseen_accelerator()))
        device = sharding.default_device()
        record(_finding("JAX has the device's kernels", placement.missing_kernels(device)))
        target, cache_dtype = _target(device)
        report |= {"attention": target.attention, "runtime": device.client.platform_version}
        report["memory_stats"] = {str(each): each.memory_stats() for each in jax.local_devices()}
        say(f"{'memory stats':19}{device.memory_stats()}")
        for case in cases(target, cache_dtype):
            record(attempt(case))
        report["bandwidth"] = bandwidth = bandwidth_reached(target)
        chip = find_chip(device.device_kind)
        share = f", {bandwidth / chip.bandwidth:.0%} of the rated figure" if chip else ""
        say(f"Weights are read at {bandwidth / 1e9:,.1f} GB/s{share}.")
    except Exception as error:  # The report matters most when JAX can't even start.
        record(failure("the device can be used", error))

    passed = all(check.passed for check in checks)
    say("This installation works." if passed else "This installation is NOT right.")
    if args.json:
        results = {"checks": list(map(dataclasses.asdict, checks)), "passed": passed}
        print(json.dumps(report | results))
    return 0 if passed else 1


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


def _software() -> dict[str, object]:
    found = (package for name in _PACKAGES for package in metadata.distributions(name=name))
    return {
        "system": platform.platform(),
        "packages": {package.name: package.version for package in found},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _finding(name: str, problem: str | None) -> Check:
    return Check(name, problem is None, problem or "nothing is missing")


def _target(device: jax.Device) -> tuple[Target, str]:
    """What `load` would choose for a model in bfloat16, and the cache's dtype."""
    cache_dtype = "float32" if device.platform == "cpu" else "bfloat16"
    native = placement.has_bfloat16(device)
    plan = Plan(CONFIG, device.platform, "bfloat16", None, cache_dtype, 1, native_bfloat16=native)
    target = placement.target_for(plan, None, "auto", device)
    # With no falling back to XLA, which would hide a kernel that doesn't compile.
    return dataclasses.replace(target, kernels_required=True), cache_dtype


def cases(target: Target, cache_dtype: str) -> Iterator[Case]:
    """Single operations, compared with NumPy on the host, and then whole models."""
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

    meshes = {"": None} | ({" on the mesh": "auto"} if jax.device_count() > 1 else {})
    for where, mesh in meshes.items():
        on_mesh = dataclasses.replace(target, mesh=sharding.resolve_mesh(mesh, CONFIG))
        dense = partial(engine_error, on_mesh, None, cache_dtype)
        quantised = partial(engine_error, on_mesh, "int4", "int8")
        gradient = partial(gradient_error, on_mesh)
        yield Case(f"the demo in float32{where}", TOLERANCES["float32"], partial(demo_error, mesh))
        yield Case(f"the engine in bfloat16{where}", _TWO_LAYERS, dense)
        yield Case(f"the engine in int4, int8 cache{where}", _INT8_CACHE, quantised)
        yield Case(f"a gradient through int4{where}", _TWO_LAYERS, gradient)


def relative_error(found: np.ndarray, expected: np.ndarray, axis: int | None = None) -> float:
    """As a share of the largest value: in each vector along `axis`, or in the whole."""
    return float(np.max(np.abs(found - expected).max(axis) / np.abs(expected).max(axis)))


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


def demo_error(mesh: str | None) -> float:
    """The log-probabilities of the demo's unlikely samples, beside one uncached pass."""
    model, reference = load("demo", dtype="float32", mesh=mesh), load("demo", dtype="float32")
    prompt = model.encode("one, two, three, " * 10)
    samples = model.generate(
        prompt,
        num_return=2,
        seed=0,
        max_new_tokens=40,
        temperature=4.0,
        top_p=0.99,
        ignore_eos=True,
    )
    ids = np.array([prompt + sample.tokens for sample in samples])
    expected = np.asarray(_logprobs(reference.config, reference.params, ids))[:, len(prompt) - 1 :]
    return relative_error(np.array([sample.logprobs for sample in samples]), expected)


def engine_error(target: Target, quantize: str | None, cache_dtype: str) -> float:
    """As `demo_error`, with the kernels, for a prompt of several chunks beside a shorter one."""
    model = _random_model(quantize, cache_dtype, target)
    prompts, count = bench.random_prompts(CONFIG.vocab_size, [600, 200]), 16
    samples = model.generate(prompts, max_new_tokens=count, temperature=1.0, seed=0)
    ids = np.zeros((len(prompts), len(prompts[0]) + count), np.int32)
    for row, prompt, sample in zip(ids, prompts, samples, strict=True):
        row[: len(prompt) + count] = prompt + sample.tokens
    logprobs = np.asarray(_logprobs(CONFIG, _in_float32(quantize), ids))
    expected = [row[len(p) - 1 :][:count] for row, p in zip(logprobs, prompts, strict=True)]
    # Most of a random model's log-probability is that of a uniform choice, which can't be wrong.
    uniform = -np.log(CONFIG.vocab_size)
    found = np.array([sample.logprobs for sample in samples])
    return relative_error(found - uniform, np.array(expected) - uniform)


def gradient_error(target: Target) -> float:
    """The first norm's gradient passes back through every layer, as an adapter's does."""
    ids = np.array(bench.random_prompts(CONFIG.vocab_size, [65, 65]))

    def gradient(params: Params) -> jax.Array:
        def loss(norm: jax.Array) -> jax.Array:
            first = dataclasses.replace(params.layers[0], pre_attention_norm=norm)
            changed = dataclasses.replace(params, layers=(first, *params.layers[1:]))
            return _logprobs(CONFIG, changed, ids).sum()

        return jax.grad(loss)(params.layers[0].pre_attention_norm.astype(jnp.float32))

    found = Program(gradient, target)(_random_model("int4", None, target).params)
    expected = jax.jit(gradient)(_in_float32("int4"))
    return relative_error(np.asarray(found), np.asarray(expected))


def _random_model(quantize: str | None, cache_dtype: str | None, target: Target) -> Model:
    checkpoint = bench.random_checkpoint(CONFIG, "check")
    model = from_checkpoint(
        checkpoint, "bfloat16", quantize, cache_dtype=cache_dtype, mesh=target.mesh
    )
    return dataclasses.replace(model, target=target)


def _in_float32(quantize: str | None) -> Params:
    """The values that the random model's weights stand for. No kernel takes float32."""

    def widened(weight: Any) -> jax.Array:
        return weight.dense() if stored_mode(weight) else weight.astype(jnp.float32)

    model = from_checkpoint(bench.random_checkpoint(CONFIG, "check"), "bfloat16", quantize)
    return jax.jit(partial(jax.tree.map, widened, is_leaf=is_weight))(model.params)


def _logprobs(config: ModelConfig, params: Params, ids: np.ndarray) -> jax.Array:
    """The log-probability of each token but a row's first, with no cache."""
    logits, _ = forward(config, params, ids[:, :-1])
    return jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1)[..., 0]


def bandwidth_reached(target: Target) -> float:
    """Bytes a second, for one row through 1 GiB of bfloat16 weights as a decode step takes it."""

    def layers(x: jax.Array, matrices: list[jax.Array]) -> jax.Array:
        return reduce(ops.current().matmul, matrices, x)

    matrices = [jnp.full((8192, 8192), 2.0**-13, jnp.bfloat16) for _ in range(8)]
    program = Program(layers, target)

    def passes() -> list[jax.Array]:
        return [program(np.ones((1, 8192), np.float32), matrices) for _ in range(8)]

    return 8 * sum(matrix.nbytes for matrix in matrices) / bench.best_of(2, bench.seconds, passes)
