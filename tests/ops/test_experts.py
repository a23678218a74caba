"""Each backend's form of the experts, against every expert run on every token."""

import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh

from gemma_jax import ops
from gemma_jax.cli import check
from gemma_jax.ops.experts import Routed
from gemma_jax.ops.target import Program, Target
from tests.ops.kernels import interpreted

COUNT, WIDTH = 6, 64


@pytest.fixture
def kernel(monkeypatch, platform):
    """Only a GPU has one."""
    return interpreted(monkeypatch, "gpu.grouped") if platform == "gpu" else mock.Mock()


def mesh_of(shape):
    return shape and Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "model"))


@pytest.mark.parametrize(
    ("platform", "weights", "shape", "has_kernel"),
    [
        ("gpu", "bfloat16", None, True),
        ("gpu", "int8", (1, 2), True),
        ("gpu", "int4", (1, 2), False),
        ("tpu", "int8", None, False),
        ("cpu", "int4", (2, 4), False),
    ],
)
def test_a_token_and_a_chunk_get_their_own_experts(kernel, platform, weights, shape, has_kernel):
    target = Target(platform, mesh_of(shape), product_kernels=has_kernel, kernels_required=True)
    assert check.expert_error(target, weights) < check.TOLERANCES["bfloat16"]
    assert kernel.called == has_kernel


@pytest.mark.parametrize(
    ("platform", "shape"),
    [("gpu", None), ("cpu", (2, 2)), ("cpu", (2, 4))],
    ids=["the kernel", "split experts", "copied experts"],
)
def test_gradients_equal_torchs(kernel, platform, shape):
    """Small whole numbers, which bfloat16 holds exactly."""
    rng = np.random.default_rng(0)
    matrix, x, shares = (
        rng.integers(-2, 3, size).astype(np.float32)
        for size in ((COUNT * WIDTH, WIDTH), (2, 9, WIDTH), (2, 9, 2))
    )
    chosen = rng.integers(0, COUNT - 1, (2, 9, 2))

    def total(matrix, x, shares):
        tokens = Routed(x, jnp.asarray(chosen), shares)
        return ops.current().mix_experts(operator.call, [matrix], COUNT, tokens)[..., ::7].sum()

    gradients = Program(jax.grad(total, (0, 1, 2)), Target(platform, mesh_of(shape)))
    ours = gradients(jnp.asarray(matrix, jnp.bfloat16), x, shares)
    theirs = [torch.tensor(value, requires_grad=True) for value in (matrix, x, shares)]
    own = theirs[0].reshape(COUNT, WIDTH, WIDTH)[torch.tensor(chosen)]
    torch.einsum("btcoi,bti,btc->bto", own, *theirs[1:])[..., ::7].sum().backward()
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(np.asarray(found, np.float32), expected.grad)
