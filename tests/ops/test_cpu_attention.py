import jax
import numpy as np
import pytest
import torch

from gemma_jax import ops
from gemma_jax.ops import attention
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.cpu import attention as tiled
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import Int8
from tests import tiny

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(("window", "cap"), [(None, None), (100, 5.0)])
def test_tiled_values_and_gradients_equal_the_plain_path(window, cap):
    random = np.random.default_rng(0)
    queries, by_output = random.standard_normal((2, 2, 384, 6, 16), np.float32)
    keys, values = random.standard_normal((2, 2, 2, 384, 16), np.float32)
    real = np.stack([np.arange(384) < 300, np.arange(384) >= 150])
    positions = jax.numpy.where(real, real.cumsum(1) - 1, attention.NO_POSITION)

    def run(attend):
        def gather(queries, keys, values):
            seen = attention.KeyValues(keys, values, positions)
            return attend(
                attention.Queries(queries, positions, window, cap, np.dtype("float32")), seen
            )

        gathered, back = jax.vjp(gather, queries, keys, values)
        return gathered, *back(by_output)

    paths = tiled.attend_tiled, Backend(Target("cpu")).attend
    ours, expected = (jax.jit(run, static_argnums=0)(path) for path in paths)
    for found, wanted in zip(ours, expected, strict=True):
        assert tiny.logit_error(found, np.asarray(wanted)) < 1e-5


@pytest.mark.parametrize("cache_dtype", ["float32", "bfloat16", "int8"])
def test_a_decode_step_of_uneven_rows_equals_torch_and_copies_no_cache(cache_dtype):
    slots, window, prefix = 150, 140, 70  # The last block of slots overlaps the one before.
    random = np.random.default_rng(0)
    queries = random.standard_normal((4, 1, 6, 16), np.float32)
    stored = random.integers(-20, 20, (2, 64, 2, slots, 16)).astype(cache_dtype)
    stored[:, :, :, :prefix] = stored[:, :1, :, :prefix]
    scales = np.ones((2, 64, 2, slots, 1), np.float32)
    keys, values = stored
    if cache_dtype == "int8":
        scales[:] = random.uniform(0.05, 0.2, (2, 1, 2, slots, 1))
        keys, values = (Int8(*pair, queries.dtype) for pair in zip(stored, scales, strict=True))
    rows = np.array([5, 63, 0, 5], np.int32)  # The last is padding.
    program = Program(lambda *args: ops.current().attend_cache(*args), Target("cpu"))

    for newest, shared in [([75, 149, 100], prefix), ([0, 149, 40], 0), ([80, 400, 90], prefix)]:
        positions = np.array([*newest, attention.NO_POSITION], np.int32)[:, None]
        age = (positions[:3] - np.arange(slots)) % slots
        cached = np.full((64, slots), attention.NO_POSITION, np.int32)
        cached[rows[:3]] = np.where(
            age <= positions[:3], positions[:3] - age, attention.NO_POSITION
        )
        arguments = (
            attention.Queries(queries, positions, window, None, queries.dtype),
            attention.KeyValues(keys, values, cached),
            attention.CacheRows(rows, np.int32(shared)),
        )
        dense = torch.tensor(stored.astype(np.float32) * scales)[:, rows[:3]]
        mask = torch.tensor((age <= positions[:3]) & (age < window))[:, None, None]
        expected = torch.nn.functional.scaled_dot_product_attention(
            torch.tensor(queries[:3]).transpose(1, 2), *dense, mask, scale=1, enable_gqa=True
        )
        ours = np.asarray(program(*arguments))[:3]
        assert tiny.logit_error(ours, expected.transpose(1, 2).numpy()) < 1e-5
    if cache_dtype != "bfloat16":  # XLA widens that one first.
        memory = program.jitted.lower(*arguments).compile().memory_analysis()
        assert memory.temp_size_in_bytes < stored[0].nbytes / 2
