"""The main uses, with only the base dependencies. `.ci/run` runs it on our oldest and newest JAX.

The suite has closer tests of each on its own JAX, so this file's name keeps it out of the suite.
"""

import numpy as np
import optax
import pytest
from flax import nnx

import gemma_jax as gj
from gemma_jax.cli.main import main
from gemma_jax.nnx import Gemma, LoRAParam


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


def logits_of(model):
    return gj.forward(model.config, model.params, np.array([[2, 300, 301, 302]]))[0]


def test_the_demo_counts(demo):
    assert demo.generate("one two three", max_new_tokens=3).text == " four five six"


def test_flax_trains_an_adapter(demo):
    ids = np.array([demo.encode("one, zero, one, zero")])
    module = Gemma(demo.config, demo.params)
    module.add_lora(2, modules=["up_proj"], rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(module, optax.adam(1e-2), wrt=LoRAParam)

    def loss(module):
        logits, _ = module(ids[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    @nnx.jit
    def step(module, optimizer):
        value, gradient = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, LoRAParam))(module)
        optimizer.update(module, gradient)
        return value

    losses = [step(module, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 2


def test_a_fine_tuned_adapter_loads_as_the_model_that_was_trained(demo, tmp_path):
    rows = [{"prompt": "one", "completion": " zero."}]
    settings = {"steps": 8, "batch_size": 1, "modules": "v_proj", "learning_rate": 0.02}
    result = gj.finetune(demo, rows, output=tmp_path, **settings)
    assert result.losses[-1] < result.losses[0]
    again = gj.load("demo", adapter=tmp_path)
    np.testing.assert_allclose(logits_of(again), logits_of(result.model), atol=1e-3)


@pytest.mark.parametrize("format", ["orbax", "hf", "gguf"])
def test_a_converted_model_has_the_same_logits(demo, format, tmp_path):
    output = tmp_path / ("demo.gguf" if format == "gguf" else "demo")
    assert not main(["convert", "demo", str(output), "--format", format, "--dtype", "float32"])
    np.testing.assert_allclose(logits_of(gj.load(output)), logits_of(demo), atol=1e-3)
