"""The loss, its gradient and the optimiser's steps, against transformers, peft and PyTorch."""

import dataclasses
import math
import re

import jax
import numpy as np
import peft
import pytest
import torch

import gemma_jax as gj
from gemma_jax.api.adapters import unmerged
from gemma_jax.checkpoints.tensor_names import hf_module
from gemma_jax.model import logprobs
from gemma_jax.model.params import build_params, named_tensors
from gemma_jax.ops.target import Target
from gemma_jax.ops.weights import is_weight
from gemma_jax.train.batching import Padding
from gemma_jax.train.lora import Lora, attach, with_dropout
from gemma_jax.train.loss import Batch, Network
from gemma_jax.train.objectives.sft import cross_entropy
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer
from tests import tiny

LORA = Lora.checked(4, 12, None)
# These compile sooner, and their gradients still pass through every kind of matrix.
FEW = Lora.checked(4, 12, "q_proj,k_proj")
# Rows of (prompt, whole) lengths: past the window, with more labels than one chunk holds.
ROWS = [(5, 80), (30, 61), (1, 70), (8, 9)]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGIT_TOKENS", 100)


pytestmark = pytest.mark.usefixtures("small_chunks")


def inputs():
    """The same rows as transformers takes them, and as we do."""
    ids = np.array([tiny.random_ids(80, seed, 512) for seed in range(len(ROWS))])
    starts, ends = np.array(ROWS).T[..., None]
    mask = np.arange(80) < ends
    labels = np.where(mask & (np.arange(80) >= starts), ids, -100)
    assert logprobs.LOGIT_TOKENS < (labels >= 0).sum() < 2 * logprobs.LOGIT_TOKENS
    theirs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    ours = Batch(
        np.int32(np.where(mask, ids, -1)[:, :-1]),
        np.int32(np.maximum(labels, -1)[:, 1:]),
        np.float32(1 / (labels >= 0).sum()),
    )
    return {name: torch.tensor(value) for name, value in theirs.items()}, ours


def with_lora(reference, lora=FEW):
    torch.manual_seed(0)
    modules = list(lora.modules)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=modules, init_lora_weights=False)
    return peft.get_peft_model(reference, config).base_model.model


def read(config, reference, lora, part):
    """The "data" or "grad" of what the reference trains, in our layout."""

    def get(name, inner=""):
        weight = reference.get_parameter(f"{hf_module(config, name)}.{inner}weight")
        return getattr(weight, part).numpy().copy()

    if lora is None:
        return {name: get(name) for name in named_tensors(build_params(config, lambda s: s))}
    return {
        name: {side: get(name, f"lora_{side.upper()}.default.") for side in "ab"}
        for name in lora.shapes(config)
    }


def worst_error(ours, expected):
    return max(jax.tree.leaves(jax.tree.map(tiny.logit_error, ours, expected)))


def loss_and_gradient(model, reference, lora, remat, assemble=None):
    theirs, batch = inputs()
    expected = reference(**theirs, use_cache=False).loss
    expected.backward()

    def loss(trainable):
        params = attach(model.config, model.params, trainable, lora)
        if assemble:
            params = assemble(trainable)
        network = Network(model.config, params, remat, frozen_head=lora is not None)
        return cross_entropy(network, None, batch)[0]

    value, gradient = jax.jit(jax.value_and_grad(loss))(read(model.config, reference, lora, "data"))
    assert value == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradient, read(model.config, reference, lora, "grad")) < 1e-4


def test_lora_loss_and_gradients_equal_peft(base):
    loss_and_gradient(base, with_lora(tiny.reference(vocab_size=512), LORA), LORA, remat=1)


def test_full_loss_and_gradients_equal_transformers(base):
    loss_and_gradient(base, tiny.reference(vocab_size=512), None, remat=0)


def test_dropout_gives_pefts_loss_and_gradients_for_the_same_masks(base):
    reference, key = with_lora(tiny.reference(vocab_size=512)), jax.random.key(0)

    def assemble(trainable):
        params = attach(base.config, base.params, trainable, FEW)
        return with_dropout(base.config, params, key, 0.25)

    class Masked(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            ones = np.ones((len(ROWS), 79, weight.shape[1]), np.float32)
            self.kept = np.pad(weight.dropped(ones) != 0, ((0, 0), (0, 1), (0, 0)))

        def forward(self, x):
            return x * torch.tensor(self.kept) / 0.75

    masks = {}
    for name, weight in unmerged(assemble(read(base.config, reference, FEW, "data"))).items():
        module = reference.get_submodule(hf_module(base.config, name))
        module.lora_dropout["default"] = masks[name] = Masked(weight)
    query, key_mask = (masks[f"layers.0.attention.{part}"].kept for part in ("query", "key"))
    assert query[:, :79].mean() == pytest.approx(0.75, abs=0.02)
    assert (query != key_mask).any()
    loss_and_gradient(base, reference, FEW, remat=1, assemble=assemble)


def test_a_step_without_dropout_draws_nothing(shallow):
    def program(dropout):
        options = TrainingOptions(modules="v_proj", dropout=dropout)
        trainer = Trainer(shallow.config, shallow.params, shallow.target, options, cross_entropy)
        return trainer.lower(Padding(4, 16).largest()).as_text()

    assert "threefry" in program(0.1)
    assert "threefry" not in program(0)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_gradients_through_a_quantised_base_equal_peft_on_its_values(base_folder, mode):
    model, reference = (
        gj.load(base_folder, quantize=mode, dtype="float32"),
        tiny.reference(vocab_size=512),
    )
    for name, weight in named_tensors(model.params).items():
        if is_weight(weight):
            module = reference.get_submodule(hf_module(model.config, name))
            module.weight.data = torch.tensor(np.asarray(weight.dense()))
    loss_and_gradient(model, with_lora(reference), FEW, remat=1)


def test_accumulated_clipped_steps_equal_pytorchs_adamw_on_the_whole_batch(base):
    reference, (theirs, batch) = with_lora(tiny.reference(vocab_size=512)), inputs()
    start = read(base.config, reference, FEW, "data")
    options = TrainingOptions(
        rank=4, alpha=12, accumulate=2, batch_size=2, learning_rate=1e-3, weight_decay=5.0
    )
    params = attach(base.config, base.params, start, FEW)
    trainer = Trainer(base.config, params, base.target, options, cross_entropy)
    state = trainer.start()
    halves = [
        Batch(batch.tokens[rows], batch.labels[rows], batch.weights) for rows in ([0, 1], [2, 3])
    ]

    trained = [weight for weight in reference.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, weight_decay=5.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for step in range(3):
        expected = reference(**theirs, use_cache=False).loss
        optimizer.zero_grad()
        expected.backward()
        expected_norm = torch.nn.utils.clip_grad_norm_(trained, 1.0).item()
        optimizer.step()
        cosine.step()
        state, metrics = trainer.step(state, halves, step, options.learning_rate_at(step, 3))
        value, norm = metrics["loss"], metrics["grad_norm"]
        assert norm > 1
        assert (value, norm) == pytest.approx((expected.item(), expected_norm), rel=1e-4)

    def change(tree):
        return np.concatenate(
            [np.ravel(x) for x in jax.tree.leaves(jax.tree.map(np.subtract, tree, start))]
        )

    ours, expected = change(state.trainable), change(read(base.config, reference, FEW, "data"))
    assert np.linalg.norm(ours - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.854, 0.5, 0.146]),
    ],
)
def test_the_rate_warms_up_and_then_follows_the_schedule(name, after):
    options = TrainingOptions(learning_rate=1.0, warmup_steps=3, schedule=name)
    rates = [options.learning_rate_at(done, 7) for done in range(7)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, *after], abs=1e-3)


def test_a_step_lowered_from_shapes_never_holds_all_the_logits(base):
    config = dataclasses.replace(base.config, vocab_size=262_144, layer_kinds=("local",))
    device = base.params.final_norm.sharding
    params = build_params(
        config, lambda s: jax.ShapeDtypeStruct(s.shape, "float32", sharding=device)
    )
    compiled = (
        Trainer(config, params, Target("cpu"), TrainingOptions(), cross_entropy)
        .lower(Padding(8, 256).largest())
        .compile()
    )
    logits = 8 * 256 * config.vocab_size
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) <= logits / 16
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * logits / 4
