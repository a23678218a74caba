"""Each method's loss and gradient against TRL's, two steps into a run that continues an adapter.

The models have soft caps and a window of 8, the temperature isn't 1, and layers are recomputed. The
second step is compared, since only then does the policy differ from the reference.
"""

import copy
import functools
from types import SimpleNamespace

import datasets
import huggingface_hub.constants
import jax
import numpy as np
import optax
import pytest
import torch
import transformers
import trl

import gemma_jax as gj
from gemma_jax.api.adapters import unmerged
from gemma_jax.checkpoints.tensor_names import hf_module
from tests import producers, tiny

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::trl", "ignore:::torch")

# Compiling costs by the layer, so each test takes the fewest layers that can show its subject.
CAPPED, E2B = {"attn_logit_softcapping": 5.0}, {"vocab_size_per_layer_input": 512}
THREE_LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
}
MODELS = {
    "gemma2": ("gemma2", CAPPED),
    "one-layer": ("gemma2", CAPPED | {"num_hidden_layers": 1}),
    "gemma4": ("gemma4-e2b", E2B | THREE_LAYERS),  # Its last layer shares keys.
    "gemma4-e2b": ("gemma4-e2b", E2B),  # A local layer does too, under a mask of its own.
}
TRL = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
PROMPTS = ["one two three", "ten" + " nine eight" * 5]
PAIRS = [
    {"prompt": prompt, "chosen": " four five" * count, "rejected": " six" * (7 - count)}
    for prompt in PROMPTS
    for count in (1, 5)
]
GRADIENTS = []


def _recorded(gradient, params):
    jax.debug.callback(GRADIENTS.append, gradient)
    return gradient


RECORDING_SGD = optax.chain(optax.stateless(_recorded), optax.scale_by_sign(), optax.scale(-2e-3))


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """The hub's client has read its environment already."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def of(name, seed=0, cap=4.0):
        folder, (family, fields) = tmp_path_factory.mktemp(name), MODELS[name]
        base = tiny.reference(family, seed, vocab_size=512, final_logit_softcapping=cap, **fields)
        producers.add_demo_tokenizer(producers.saved(base, folder / "base"))
        adapted = producers.adapted(base, folder / "lora", target_modules=["v_proj", "down_proj"])
        ours = gj.load(folder / "base", dtype="float32")
        return SimpleNamespace(
            base=base,
            theirs=adapted,
            tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "base"),
            our_base=ours,
            ours=ours.with_adapter(folder / "lora"),
        )

    return of


def two_steps(model, rows, output, **options):
    """The lines of metrics, the model after the first step, and the second step's gradient."""
    seen = []
    fixed = {"steps": 2, "eval_every": 1, "max_grad_norm": 1e9, "remat": True, "progress": False}
    run = gj.finetune(
        model, rows, output=output, optimizer=RECORDING_SGD, callback=seen.append, **fixed | options
    )
    jax.effects_barrier()
    return SimpleNamespace(lines=run.metrics, model=seen[0].model, gradient=GRADIENTS[-1])


def factors(theirs, model):
    """PEFT's trained weights, in the layout of our gradient."""
    found = {}
    for name in unmerged(model.params):
        module = theirs.base_model.model.get_submodule(hf_module(model.config, name))
        found[name] = {"a": module.lora_A.default.weight, "b": module.lora_B.default.weight}
    return found


def take_first_step(trainer, run):
    ours = unmerged(run.model.params)
    for name, sides in factors(trainer.model, run.model).items():
        for side, weight in sides.items():
            weight.data = torch.tensor(np.asarray(getattr(ours[name], side)))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1


def assert_same_second_step(trainer, batch, run):
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    assert run.lines[1]["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    expected = jax.tree.map(lambda w: w.grad.numpy(), factors(trainer.model, run.model))
    assert max(jax.tree.leaves(jax.tree.map(tiny.logit_error, run.gradient, expected))) < 2e-4


def assert_same_metrics(trainer, run, names):
    expected = {name: trainer._metrics["train"][name][-1] for name in names}
    assert {name: run.lines[1][name] for name in names} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "loss_type"),
    [("gemma2", "sigmoid"), ("one-layer", "ipo"), ("one-layer", "hinge"), ("gemma4", "sigmoid")],
)
def test_dpo_equals_trl_with_the_adapter_that_it_began_with_as_reference(
    models, tmp_path, family, loss_type
):
    pair, settings = models(family), {"beta": 0.3, "loss_type": loss_type}
    run = two_steps(
        pair.ours, PAIRS, tmp_path, method="dpo", batch_size=1, accumulate=4, **settings
    )
    first_loss = {"sigmoid": np.log(2), "hinge": 1, "ipo": 1 / 0.6**2}[loss_type]
    assert run.lines[0]["loss"] == pytest.approx(first_loss, rel=1e-4)

    trainer = trl.DPOTrainer(
        copy.deepcopy(pair.theirs),
        args=trl.DPOConfig(str(tmp_path / "trl"), **settings, **TRL),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=pair.tokenizer,
    )
    take_first_step(trainer, run)
    assert_same_second_step(trainer, trainer.data_collator(list(trainer.train_dataset)), run)
    rewards = [f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")]
    assert_same_metrics(trainer, run, [*rewards, "logps/chosen", "logps/rejected"])


@pytest.mark.parametrize(
    ("family", "loss_type", "beta"),
    [
        ("gemma2", "dapo", 0.5),
        ("gemma2", "grpo", 0.5),
        ("gemma2", "dr_grpo", 0.5),
        ("gemma2", "dapo", 0.0),
        ("gemma4", "dapo", 0.5),
    ],
)
def test_grpo_equals_trl_on_the_ids_that_were_sampled(models, tmp_path, family, loss_type, beta):
    pair, calls = models(family), []

    def parity(prompts, completion_ids, bonus, **_):
        """No function scores the second completion, which mustn't count as a 0."""
        calls.append((prompts, completion_ids, bonus))
        scores = [sum(ids) % 7 + extra for ids, extra in zip(completion_ids, bonus, strict=True)]
        return [scores[0], None, *scores[2:]]

    rows = [{"prompt": prompt, "bonus": 10.0 * index} for index, prompt in enumerate(PROMPTS)]
    settings = {"beta": beta, "loss_type": loss_type, "temperature": 0.7, "num_generations": 4}
    # A step's rollouts are split over four batches, and stop strings vary their lengths.
    ours = {"batch_size": 2, "accumulate": 4, "max_new_tokens": 12, "stop": ["e", "n"]}
    run = two_steps(pair.ours, rows, tmp_path, method="grpo", rewards=parity, **ours, **settings)
    prompts, sampled, bonuses = calls[1]
    assert len(set(map(len, sampled))) > 2
    assert len(set(map(tuple, sampled[:4]))) == 4
    assert any(pair.ours.tokenizer.encode(pair.ours.tokenizer.decode(s)) != s for s in sampled)
    assert run.lines[0].get("kl", 0) == pytest.approx(0, abs=1e-8)

    trainer = trl.GRPOTrainer(
        copy.deepcopy(pair.theirs),
        parity,
        trl.GRPOConfig(str(tmp_path / "trl"), max_completion_length=12, **settings, **TRL),
        datasets.Dataset.from_list(rows * 4),
        processing_class=pair.tokenizer,
    )
    take_first_step(trainer, run)
    trainer._generate_single_turn = lambda *_: (sampled, None, None)
    inputs = [{"prompt": p, "bonus": b} for p, b in zip(prompts, bonuses, strict=True)]
    assert_same_second_step(trainer, trainer._generate_and_score_completions(inputs), run)
    names = ["reward", "reward_std", "rewards/parity/mean", "completions/mean_length"]
    assert_same_metrics(trainer, run, [*names, *(["kl"] if beta else [])])


@pytest.mark.parametrize(
    ("family", "beta"), [("gemma2", 1.0), ("one-layer", 0.0), ("one-layer", 0.3), ("gemma4", 1.0)]
)
def test_distillation_equals_trl_with_each_models_own_cap(models, tmp_path, family, beta):
    pair, teacher = models(family), models("one-layer", seed=1, cap=9.0)
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    settings = {"beta": beta, "temperature": 0.7}
    ours = {"teacher": teacher.our_base, "batch_size": 2, "accumulate": 2}
    run = two_steps(pair.ours, rows, tmp_path, method="distill", **ours, **settings)

    trainer = trl.DistillationTrainer(
        model=copy.deepcopy(pair.theirs),
        teacher_model=copy.deepcopy(teacher.base),
        args=trl.DistillationConfig(str(tmp_path / "trl"), **settings, **TRL),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=pair.tokenizer,
    )
    take_first_step(trainer, run)
    encode = functools.partial(pair.tokenizer, padding=True, return_tensors="pt")
    prompts = encode([row["prompt"] for row in rows], padding_side="left")
    answers = [row["completion"] + "<eos>" for row in rows]
    answers = encode(answers, padding_side="right", add_special_tokens=False)
    batch = {
        "prompt_ids": prompts.input_ids,
        "prompt_mask": prompts.attention_mask,
        "completion_ids": answers.input_ids,
        "completion_mask": answers.attention_mask,
        "num_items_in_batch": answers.attention_mask.sum(),
    }
    assert_same_second_step(trainer, batch, run)


@pytest.mark.parametrize("family", ["gemma2", "gemma4-e2b"])
def test_packed_rows_equal_trls_unpacked_ones_past_the_window(models, tmp_path, family):
    pair = models(family)
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    run = two_steps(pair.ours, rows, tmp_path, pack=True)

    trainer = trl.SFTTrainer(
        copy.deepcopy(pair.theirs),
        trl.SFTConfig(str(tmp_path / "trl"), **TRL),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=pair.tokenizer,
    )
    take_first_step(trainer, run)
    assert_same_second_step(trainer, trainer.data_collator(list(trainer.train_dataset)), run)
