"""The TPU's kernels as far as JAX alone takes them, which needs no libtpu."""

import re

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType

import gemma_jax as gj
from benchmarks.compiled import CONTEXT, shortened
from benchmarks.lowering import lower_chunks, lower_decode
from gemma_jax import sharding
from gemma_jax.devices.placement import target_for
from gemma_jax.devices.plan import Plan


@pytest.fixture
def for_a_tpu(monkeypatch):
    lower = jax.stages.Traced.lower
    monkeypatch.setattr(
        jax.stages.Traced, "lower", lambda self, **_: lower(self, lowering_platforms=("tpu",))
    )


def kernels_in(lowered):
    return set(re.findall(r'@tpu_custom_call.*?kernel_name = "(\w+)"', lowered.as_text()))


@pytest.mark.parametrize(
    ("preset", "quantize", "cache_dtype", "chips"),
    [("gemma2-9b", "int4", "bfloat16", 1), ("gemma4-31b", None, "int8", 4)],
)
def test_the_engines_programs_lower_with_their_kernels(
    for_a_tpu, preset, quantize, cache_dtype, chips
):
    config = shortened(gj.ModelConfig.preset(preset), 2)
    plan = Plan(config, "tpu", "bfloat16", quantize, cache_dtype, CONTEXT, 1, (1, chips))
    mesh = AbstractMesh((1, chips), sharding.AXES, (AxisType.Auto,) * 2)
    target = target_for(plan, mesh if chips > 1 else None, "fused")
    products = {"int4_matmul"} if quantize else set()
    assert kernels_in(lower_decode(plan, mesh, target)) == {"decode_attention", *products}
    stages = lower_chunks(plan, mesh, target, compiles=False)
    layers = [lowered for name, lowered in stages if name == "run_layer"]
    assert len(layers) == 2
    for layer in layers:
        (attention,) = kernels_in(layer) - products
        assert attention.startswith("splash")
