"""Gemma 4's gradients, against peft and transformers, and whole runs."""

import copy

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx

import gemma_jax as gj
from gemma_jax.checkpoints.tensor_names import hf_key, hf_module
from gemma_jax.model.params import named_tensors
from gemma_jax.nnx import Gemma, LoRAParam
from gemma_jax.train.lora import Lora, all_trained, attach
from gemma_jax.train.loss import Batch, Network
from gemma_jax.train.objectives.sft import cross_entropy
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer
from tests import tiny
from tests.producers import IDS, add_demo_tokenizer, assert_matches, saved


def gradient(model, theirs, trainable, lora, remat):
    """Ours, of the mean loss. The reference's is left in its parameters."""
    expected = theirs(torch.tensor([IDS]), labels=torch.tensor([IDS]), use_cache=False).loss
    expected.backward()
    batch = Batch(np.array([IDS[:-1]]), np.array([IDS[1:]]), 1 / (len(IDS) - 1))

    def mean_loss(trainable):
        params = attach(model.config, model.params, trainable, lora)
        return cross_entropy(Network(model.config, params, remat), None, batch)[0]

    loss, found = jax.jit(jax.value_and_grad(mean_loss))(trainable)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    return found


def test_lora_gradients_equal_pefts_through_recomputed_layers_that_share_keys(reference):
    model = tiny.pair("gemma4")[1]
    lora = Lora.checked(4, 12, "all-linear")
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=list(lora.modules), init_lora_weights=False
    )
    theirs = peft.get_peft_model(copy.deepcopy(reference), settings).base_model.model
    modules = {
        n: theirs.get_submodule(hf_module(model.config, n)) for n in lora.shapes(model.config)
    }
    factors = {
        n: {"a": m.lora_A.default.weight, "b": m.lora_B.default.weight} for n, m in modules.items()
    }
    assert 2 * len(factors) == sum(weight.requires_grad for weight in theirs.parameters())

    found = gradient(model, theirs, jax.tree.map(lambda w: w.detach().numpy(), factors), lora, 4)
    errors = jax.tree.map(lambda ours, w: tiny.logit_error(ours, w.grad.numpy()), found, factors)
    assert max(jax.tree.leaves(errors)) < 1e-4


def test_a_full_fine_tune_has_the_parameters_and_gradients_of_transformers():
    theirs, model = tiny.reference("gemma4"), tiny.pair("gemma4")[1]
    found = gradient(model, theirs, all_trained(model.params), None, 0)
    expected = {key: weight.grad.numpy() for key, weight in theirs.named_parameters()}
    assert {hf_key(model.config, name) for name in found} == expected.keys()
    trainer = Trainer(
        model.config, model.params, model.target, TrainingOptions(full=True), cross_entropy
    )
    assert trainer.abstract_state.trainable.keys() == found.keys()
    for name, ours in found.items():
        wanted = expected[hf_key(model.config, name)].reshape(ours.shape)
        assert tiny.logit_error(ours, wanted) < 1e-4, name


def test_modules_are_those_that_the_model_has():
    def modules(family, asked):
        return TrainingOptions(modules=asked).lora_for(tiny.pair(family)[1].params).modules

    assert modules("gemma4", None) == modules("gemma2", None) == modules("gemma2", "all-linear")
    assert len(modules("gemma4", "all-linear")) == 10
    with pytest.raises(gj.GemmaJaxError, match="down_proj, not"):
        modules("gemma2", "per_layer_projection")


def test_a_run_learns_and_writes_an_adapter_that_peft_loads(tmp_path):
    base = tiny.reference("gemma4-dense", vocab_size=512)
    add_demo_tokenizer(saved(base, tmp_path / "base"))
    rows = [{"prompt": "one two", "completion": " three"}]
    options = {"steps": 8, "batch_size": 1, "max_length": 16, "learning_rate": 3e-3}
    run = gj.finetune(gj.load(tmp_path / "base"), rows, output=tmp_path / "out", **options)
    assert run.losses[-1] < run.losses[0] / 2
    assert_matches(peft.PeftModel.from_pretrained(base, tmp_path / "out"), tmp_path / "out")


def test_the_flax_module_has_the_parameters_and_logits_of_transformers():
    theirs, model = tiny.pair("gemma4")
    module = Gemma(model.config, model.params)
    sizes = [leaf.size for leaf in jax.tree.leaves(nnx.state(module, nnx.Param))]
    assert sum(sizes) == theirs.num_parameters()
    tiny.assert_same_logits(module([IDS])[0][0], tiny.reference_logits(theirs, IDS))
    module.add_lora(modules="v_proj", rngs=nnx.Rngs(0))
    assert len(jax.tree.leaves(nnx.state(module, LoRAParam))) == 2  # One layer has that matrix.
    assert named_tensors(module.params).keys() == named_tensors(model.params).keys()
