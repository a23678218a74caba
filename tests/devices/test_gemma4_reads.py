"""What Gemma 4's programs read, by the CPU's compiler and by `plan`."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh

import gemma_jax as gj
from benchmarks import compiled
from benchmarks.lowering import lower_chunks, lower_decode
from gemma_jax.devices.plan import Plan, device_bytes
from gemma_jax.ops.target import Target
from gemma_jax.sharding import AXES

# The experts and the table are each far larger than anything that a step should make.
CONFIG = dataclasses.replace(
    gj.ModelConfig.preset("gemma4-e2b"),
    layer_kinds=("global", "global"),
    shared_layers=1,
    vocab_size=20_000,
    width=64,
    num_heads=2,
    global_head_dim=16,
    mlp_width=64,
    shared_mlp_width=128,
    layer_input_width=768,
    num_experts=4000,
    experts_per_token=2,
    expert_width=96,
)


def arguments(quantize, devices):
    mesh = Mesh(np.array(jax.devices()[:devices])[None], AXES)
    plan = Plan(CONFIG, "cpu", "bfloat16", quantize, "float32", 512, mesh_shape=(1, devices))
    return plan, mesh, Target("cpu", mesh if devices > 1 else None)


@pytest.mark.parametrize(("quantize", "devices"), [(None, 1), ("int8", 2)])
def test_a_step_neither_copies_nor_gathers_the_experts_or_the_table(quantize, devices):
    plan, mesh, target = arguments(quantize, devices)
    decode = lower_decode(plan, mesh, target).compile()
    params = plan.params(mesh)
    smallest = min(map(device_bytes, (params.layer_inputs.table, params.layers[0].experts.down)))
    assert decode.memory_analysis().temp_size_in_bytes < smallest / 2
    readers = compiled.readers(decode.as_text(), compiled.partly_read_sizes(plan, mesh))
    # A conversion that makes no temporary is fused with the slice, and converts only that.
    assert set(readers) - {"convert", "gather"} == {"dynamic-slice"}


def test_prefill_runs_no_layer_that_shares_keys():
    def layer_programs(scoring):
        stages = lower_chunks(*arguments(None, 1), scoring, compiles=False)
        return [name for name, _ in stages].count("run_layer")

    assert (layer_programs(scoring=False), layer_programs(scoring=True)) == (1, 2)


@pytest.mark.parametrize(
    ("preset", "rows", "unread"),
    [
        ("gemma4-e2b", 1, (262_144 - 1) * 35 * 256),
        ("gemma4-26b-a4b", 1, 30 * (128 - 8) * 3 * 704 * 2816),
        ("gemma4-26b-a4b", 512, 0),
    ],
)
def test_a_step_is_planned_to_read_only_its_rows_and_experts(preset, rows, unread):
    plan = Plan(gj.ModelConfig.preset(preset), "tpu", "bfloat16", None, "bfloat16", 512, rows)
    assert plan.step_bytes == pytest.approx(plan.memory["weights"] - 2 * unread)


def test_layers_that_share_keys_have_no_cache_but_read_one():
    plan = Plan(gj.ModelConfig.preset("gemma4-e2b"), "tpu", "bfloat16", None, "bfloat16", 8192)
    local, whole = 640 * (4 * 256 + 4), 8192 * (4 * 512 + 4)
    assert plan.memory["cache"] == 12 * local + 3 * whole
    assert 1 / plan.speed_limit(1) == pytest.approx(plan.step_bytes + 28 * local + 7 * whole)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_mesh_splits_only_whole_experts_and_whole_key_heads(quantize):
    config = gj.ModelConfig.preset("gemma4-26b-a4b")
    plan = Plan(config, "tpu", "bfloat16", quantize, "bfloat16", 512)
    local, *_, whole = plan.params(AbstractMesh((1, 4), AXES)).layers

    def rows(weight):
        leaf = jax.tree.leaves(weight)[0]
        return leaf.sharding.shard_shape(leaf.shape)[0]

    assert (rows(local.experts.gate_and_up), rows(local.experts.down)) == (32 * 1408, 32 * 2816)
    if quantize is None:
        assert (rows(local.attention.key), rows(whole.attention.key)) == (2 * 256, 2 * 512)


def test_one_kind_of_head_that_no_kernel_takes_rules_the_kernels_out():
    config = dataclasses.replace(gj.ModelConfig.preset("gemma4-e2b"), global_head_dim=384)
    assert "not 384" in Plan(config, "tpu", "bfloat16", None, "bfloat16", 512).kernel_obstacle
