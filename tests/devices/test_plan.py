import dataclasses
import json
import types

import jax
import pytest
from jax.sharding import AbstractMesh

import gemma_jax as gj
from gemma_jax.api.load import from_checkpoint
from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.cli.main import main
from gemma_jax.devices import placement
from gemma_jax.devices.plan import GIB, Plan
from gemma_jax.engine.runner import Weights
from gemma_jax.sharding import AXES


def plan(capsys, *flags):
    assert not main(["plan", *flags, "--json"])
    return json.loads(capsys.readouterr().out)


def test_plan_says_what_would_make_9b_fit_one_chip_and_that_does(capsys):
    answer = plan(capsys, "gemma2-9b", "--device", "v5e-1", "--context", "8192", "--batch", "1")
    weights, cache = 2 * 9_241_705_984, 21 * (8192 + 4224) * 2 * 8 * 256 * 2
    assert answer["bytes_per_device"]["weights"] == weights
    assert answer["bytes_per_device"]["cache"] == pytest.approx(cache, rel=1e-3)
    assert answer["tokens_per_second_limit"] == pytest.approx(819e9 / (weights + cache), rel=1e-3)
    assert not answer["fits"]
    assert answer["would_fit_with"] == [
        "quantize=int8",
        "quantize=int4",
        "2 devices with mesh=auto",
    ]
    assert plan(capsys, "gemma2-9b", "--quantize", "int8")["fits"]
    assert plan(capsys, "gemma2-9b", "--device", "v5e-2")["fits"]


@pytest.mark.parametrize(
    "flags", [["--device", "v9"], ["--context", "9000"], ["--mesh", "model=2"]]
)
def test_plan_refuses_what_makes_no_sense(capsys, flags):
    assert main(["plan", "gemma2-2b", *flags])
    assert not capsys.readouterr().out


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_planned_weights_are_the_bytes_that_load_puts_on_a_device(quantize):
    model = gj.load("demo", dtype="bfloat16", quantize=quantize, mesh="data=4,model=2")
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model.params))
    planned = Plan(model.config, "cpu", "bfloat16", quantize, "float32", 64, mesh_shape=(4, 2))
    assert planned.memory["weights"] == held


def test_load_fails_before_reading_weights_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda device: 8 * GIB)
    unreadable = Checkpoint(gj.ModelConfig.preset("gemma2-2b"), {}, name="2B")
    with pytest.raises(gj.GemmaJaxError, match=r"9\.74 GiB.*has 8\.00 GiB.*bfloat16.*int8"):
        from_checkpoint(unreadable, dtype="float32")


def test_load_warns_if_only_a_long_context_would_not_fit(monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda device: 2e6)
    with pytest.warns(UserWarning, match="more for 4,096 tokens"):
        gj.load("demo", dtype="float32")


@pytest.mark.parametrize(
    ("platform", "capability", "preset", "dtype", "attention"),
    [
        ("gpu", "7.5", "gemma3-1b", "float32", "xla"),
        ("gpu", "7.5", "gemma3-4b", "bfloat16", "xla"),
        ("gpu", "9.0", "gemma2-2b", "bfloat16", "fused"),
        ("tpu", "TPU v5 lite", "gemma2-2b", "bfloat16", "fused"),
        ("tpu", "TPU v3", "gemma2-2b", "bfloat16", "xla"),
    ],
)
def test_auto_suits_the_device(monkeypatch, platform, capability, preset, dtype, attention):
    device = types.SimpleNamespace(
        platform=platform,
        compute_capability=capability,
        device_kind=capability,
        memory_stats=lambda: {"bytes_limit": 11 * GIB},
    )
    monkeypatch.setattr("gemma_jax.sharding.default_device", lambda: device)
    monkeypatch.setattr(placement, "missing_kernels", lambda device: None)
    checkpoint = Checkpoint(gj.ModelConfig.preset(preset), {})
    chosen, target = placement.place(checkpoint, "auto", None, None, None, "auto")
    assert (chosen.dtype, chosen.cache_dtype, target.attention) == (dtype, dtype, attention)
    chosen, target = placement.place(checkpoint, "auto", None, None, None, "xla")
    assert chosen.attention == target.attention == "xla"


def test_plan_counts_the_scores_where_attention_has_no_kernel(capsys, monkeypatch):
    monkeypatch.setattr("gemma_jax.cli.plan.missing_triton", lambda: "It has no Triton.")
    assert not main(["plan", "gemma4-e4b", "--device", "l4"])
    assert "This counts no kernels. It has no Triton." in capsys.readouterr().out
    fused = Plan(gj.ModelConfig.preset("gemma2-27b"), "tpu", "bfloat16", None, "bfloat16", 8192)
    scores_and_weights = 2 * 4 * 32 * 512 * 8192
    plain = dataclasses.replace(fused, attention="xla")
    assert fused.memory["prefill"] < 0.9 * scores_and_weights < plain.memory["prefill"]


@pytest.mark.parametrize(("preset", "quantize"), [("gemma4-e2b", None), ("gemma2-9b", "int8")])
@pytest.mark.parametrize("free", [0.8 * GIB, 2 * GIB])
def test_the_pool_that_the_engine_chooses_for_a_t4_fits_by_plan(preset, quantize, free):
    config, mesh = gj.ModelConfig.preset(preset), AbstractMesh((1, 1), AXES)
    alone = Plan(config, "gpu", "bfloat16", quantize, "bfloat16", 512, native_bfloat16=False)
    limits = Weights(config, alone.params(mesh), alone.backend.target, "bfloat16", free).limits()
    for prompts in (17, 128):
        chosen = dataclasses.replace(alone, batch=limits.cache_rows(prompts, 512))
        snapshots = limits.snapshot_bytes_beside(chosen.cache_shape)
        assert chosen.total + snapshots <= chosen.memory["weights"] + free
