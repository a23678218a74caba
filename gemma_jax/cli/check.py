"""Test this installation on its own device, in a few minutes and with no download.

Each kernel and kind of weight, the engine, a gradient and any mesh are compared with a plain
float32 reference. The exit status is 0 only if all agree. For a bug report, send the --json output.
"""

import argparse
import dataclasses
import json
import os
import platform
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax import sharding
from gemma_jax.api.load import from_checkpoint, load
from gemma_jax.api.model import Model
from gemma_jax.cli.console import note
from gemma_jax.cli.info import installation
from gemma_jax.config import ModelConfig
from gemma_jax.devices import bench, placement, selfcheck
from gemma_jax.devices.catalog import find_chip
from gemma_jax.devices.diagnostics import unseen_accelerator
from gemma_jax.devices.plan import Plan
from gemma_jax.devices.selfcheck import TOLERANCES, Case, Check
from gemma_jax.model.forward import forward
from gemma_jax.model.params import Params
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import is_weight, stored_mode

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
            record(selfcheck.attempt(case))
        report["bandwidth"] = bandwidth = selfcheck.bandwidth_reached(target)
        chip = find_chip(device.device_kind)
        share = f", {bandwidth / chip.bandwidth:.0%} of the rated figure" if chip else ""
        say(f"Weights are read at {bandwidth / 1e9:,.1f} GB/s{share}.")
    except Exception as error:  # The report matters most when JAX can't even start.
        record(selfcheck.failure("the device can be used", error))

    passed = all(check.passed for check in checks)
    say("This installation works." if passed else "This installation is NOT right.")
    if args.json:
        results = {"checks": list(map(dataclasses.asdict, checks)), "passed": passed}
        print(json.dumps(report | results))
    return 0 if passed else 1


def _software() -> dict[str, Any]:
    found = (package for name in _PACKAGES for package in metadata.distributions(name=name))
    return {
        "system": platform.platform(),
        "packages": {package.name: package.version for package in found},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _finding(name: str, problem: str | None) -> Check:
    return Check(name, problem is None, problem or "nothing is missing")


def _target(device: Any) -> tuple[Target, str]:
    """What `load` would choose for a model in bfloat16, and the cache's dtype."""
    cache_dtype = "float32" if device.platform == "cpu" else "bfloat16"
    native = placement.has_bfloat16(device)
    plan = Plan(CONFIG, device.platform, "bfloat16", None, cache_dtype, 1, native_bfloat16=native)
    return selfcheck.strict(placement.target_for(plan, None, "auto", device)), cache_dtype


def cases(target: Target, cache_dtype: str) -> Iterator[Case]:
    yield from selfcheck.operation_cases(target, cache_dtype)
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
    return selfcheck.relative_error(np.array([sample.logprobs for sample in samples]), expected)


def engine_error(target: Target, quantize: str | None, cache_dtype: str) -> float:
    """The same with the kernels, for a prompt of several chunks beside a shorter one."""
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
    return selfcheck.relative_error(found - uniform, np.array(expected) - uniform)


def gradient_error(target: Target) -> float:
    """For the first norm, so it passes back through every layer, as an adapter's does."""
    ids = np.array(bench.random_prompts(CONFIG.vocab_size, [65, 65]))

    def gradient(params: Params) -> jax.Array:
        def loss(norm: jax.Array) -> jax.Array:
            first = dataclasses.replace(params.layers[0], pre_attention_norm=norm)
            changed = dataclasses.replace(params, layers=(first, *params.layers[1:]))
            return _logprobs(CONFIG, changed, ids).sum()

        return jax.grad(loss)(params.layers[0].pre_attention_norm.astype(jnp.float32))

    found = Program(gradient, target)(_random_model("int4", None, target).params)
    expected = jax.jit(gradient)(_in_float32("int4"))
    return selfcheck.relative_error(np.asarray(found), np.asarray(expected))


def _random_model(quantize: str | None, cache_dtype: str | None, target: Target) -> Model:
    checkpoint = bench.random_checkpoint(CONFIG, "check")
    mesh = cast(jax.sharding.Mesh | None, target.mesh)
    model = from_checkpoint(checkpoint, "bfloat16", quantize, cache_dtype, mesh)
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
