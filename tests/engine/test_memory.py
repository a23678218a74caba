import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import gemma_jax as gj
from benchmarks.lowering import lower_decode
from gemma_jax.devices.plan import Plan, device_bytes
from gemma_jax.ops.target import Target
from tests import tiny
from tests.engine.models import LONG
from tests.spies import counted


@pytest.mark.parametrize(
    ("preset", "dtype", "quantize", "batch"),
    [
        ("gemma2-2b", "float32", None, 1),
        ("gemma2-2b", "bfloat16", None, 1),
        ("gemma2-2b", "bfloat16", None, 4),
        ("gemma2-2b", "bfloat16", "int8", 1),
        ("gemma2-2b", "bfloat16", "int4", 1),
        ("gemma2-2b", "bfloat16", "int4", 4),
        ("gemma-2b", "bfloat16", None, 1),
    ],
)
def test_the_compiled_loop_copies_neither_weights_nor_cache(preset, dtype, quantize, batch):
    config = gj.ModelConfig.preset(preset)
    config = dataclasses.replace(config, layer_kinds=config.layer_kinds[:2], vocab_size=16384)
    plan = Plan(config, "cpu", dtype, quantize, "float32", 8192, batch)
    mesh = Mesh(np.array(jax.devices()[:1])[None], ("data", "model"))
    cache = plan.cache(mesh)
    memory = lower_decode(plan, mesh, Target("cpu")).compile().memory_analysis()
    assert memory.alias_size_in_bytes == device_bytes(cache)
    # Less than one layer's keys, and than the MLP's smallest possible float copy.
    smallest_copy = min(device_bytes(cache[0].keys), 2 * config.width * config.mlp_width)
    assert memory.temp_size_in_bytes < smallest_copy


@pytest.mark.parametrize("memory", [1e9, 8e4], ids=["copied", "prefilled again"])
def test_a_row_that_outgrows_its_cache_goes_on_the_same(monkeypatch, memory):
    monkeypatch.setattr("gemma_jax.api.loaded.spare_memory", lambda params: memory)
    theirs, ours = tiny.pair(**LONG, intermediate_size=32)
    ids = tiny.random_ids(200)
    out, stats = counted(ours, ids, max_new_tokens=340, ignore_eos=True)
    assert out.tokens == tiny.reference_logits(theirs, ids + out.tokens)[199:-1].argmax(-1).tolist()
    assert (stats["prefill_tokens"] == 199) == (memory == 1e9)
