import jax
import numpy as np
import pytest

from gemma_jax.ops import attention
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.cpu import attention as tiled
from gemma_jax.ops.target import Target
from tests import tiny

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(("window", "cap"), [(None, None), (100, 5.0)])
def test_values_and_gradients_equal_the_plain_path(window, cap):
    random = np.random.default_rng(0)
    queries, by_output = random.standard_normal((2, 2, 384, 6, 16), np.float32)
    keys, values = random.standard_normal((2, 2, 2, 384, 16), np.float32)
    real = np.stack([np.arange(384) < 300, np.arange(384) >= 150])
    positions = jax.numpy.where(real, real.cumsum(1) - 1, attention.NOWHERE)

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
