import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import gemma_jax as gj
from gemma_jax.nnx import Gemma, LoRAParam
from tests import spies, tiny

IDS = np.array([tiny.random_ids(20)])


def loss(module):
    return -gj.token_logprobs(module.config, module.params, IDS)[:, 1:].mean()


def test_the_module_holds_the_same_arrays_and_gives_transformers_gradient(base):
    module, reference = Gemma(base.config, base.params), tiny.reference(vocab_size=512)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, module.params, base.params)))
    expected = reference(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    expected.backward()
    value, gradient = nnx.jit(nnx.value_and_grad(loss))(module)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    ours = gradient["tensors"]["layers.0.mlp.up"]["weight"][...]
    assert tiny.logit_error(ours, reference.model.layers[0].mlp.up_proj.weight.grad.numpy()) < 1e-4


def test_an_optimizer_trains_only_the_adapter_over_a_quantised_base(shallow_folder):
    model = gj.load(shallow_folder, quantize="int8", dtype="float32")
    module = Gemma(model.config, model.params)
    module.add_lora(4, modules=["up_proj"], rngs=nnx.Rngs(0))
    assert len(jax.tree.leaves(nnx.state(module, LoRAParam))) == 2 * model.config.num_layers
    optimizer = nnx.Optimizer(module, optax.adam(1e-2), wrt=LoRAParam)
    nnx.update(optimizer, jax.device_put(nnx.state(optimizer), model.params.final_norm.sharding))

    @nnx.jit
    def step(module, optimizer):
        value, gradient = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, LoRAParam))(module)
        optimizer.update(module, gradient)
        return value

    losses = [step(module, optimizer)]
    with spies.compilations() as events:
        losses += [step(module, optimizer) for _ in range(19)]
    assert not events
    assert losses[-1] < losses[0] / 2
    before, after = (params.layers[0].mlp.up for params in (model.params, module.params))
    np.testing.assert_array_equal(after.base.codes, before.codes)

    again = Gemma(model.config, model.replace(params=module.params).params)
    assert again.params.layers[0].mlp.up.b is after.b
    with pytest.raises(gj.GemmaJaxError, match="has an adapter already"):
        again.add_lora(rngs=nnx.Rngs(0))
