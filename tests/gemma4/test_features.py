"""Each feature that the other families have, on a Gemma 4 with every part."""

import copy
import shutil

import jax
import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax.checkpoints.tensor_names import hf_key
from gemma_jax.devices.plan import Plan
from gemma_jax.model.params import named_tensors
from gemma_jax.ops.weights import is_weight
from tests import tiny
from tests.producers import adapted, assert_matches, edit_tensors

PROMPT = tiny.random_ids(30)
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True}


def logprobs(theirs, prompt, tokens):
    logits = torch.tensor(tiny.reference_logits(theirs, prompt + tokens[:-1])[len(prompt) - 1 :])
    chosen = logits.log_softmax(-1)[range(len(tokens)), tokens].numpy()
    return pytest.approx(chosen, abs=1e-4 * float(logits.abs().max()))


def assert_greedy(out, theirs, prompt):
    assert out.tokens == tiny.reference_greedy(theirs, prompt, len(out.tokens))
    assert np.array(out.logprobs) == logprobs(theirs, prompt, out.tokens)


def test_the_engine_reuses_prefixes_and_gives_each_request_its_adapter(reference, tmp_path):
    targets = ["k_proj", "v_proj", "up_proj", "per_layer_input_gate", "per_layer_model_projection"]
    tuned = adapted(reference, tmp_path, target_modules=targets).merge_and_unload()
    with gj.Engine(tiny.pair("gemma4")[1], batch_size=2, adapters={"tuned": tmp_path}) as engine:
        sent = [engine.submit(PROMPT, adapter=name, **OPTIONS) for name in (None, "tuned")]
        plain, other = (request.result() for request in sent)
        longer = PROMPT + plain.tokens[:6] + [7, 8, 9]
        again = engine.submit(longer, **OPTIONS).result()
    assert plain.tokens != other.tokens
    assert again.cached_tokens >= len(PROMPT)
    assert_greedy(plain, reference, PROMPT)
    assert_greedy(other, tuned, PROMPT)
    assert_greedy(again, reference, longer)


def test_scores_equal_the_reference():
    theirs, ours = tiny.pair("gemma4")
    rest = tiny.random_ids(20, 1)
    assert np.array(ours.score(PROMPT, rest).logprobs) == logprobs(theirs, PROMPT, rest)


def test_beams_equal_the_reference():
    theirs, ours = tiny.pair("gemma4")
    expected = theirs.generate(
        torch.tensor([PROMPT]), max_new_tokens=12, num_beams=2, eos_token_id=None, use_cache=False
    )
    assert ours.generate(PROMPT, num_beams=2, **OPTIONS).tokens == expected[0, 30:].tolist()


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantised_model_equals_the_reference_on_its_values(reference, folder, mode):
    ours, theirs = gj.load(folder, dtype="float32", quantize=mode), copy.deepcopy(reference)
    quantised = {n: w for n, w in named_tensors(ours.params).items() if is_weight(w)}
    assert {"layers.0.experts.down", "layer_inputs.table"} <= quantised.keys()
    for name, values in jax.jit(lambda ws: {n: w.dense() for n, w in ws.items()})(
        quantised
    ).items():
        weight = theirs.get_parameter(hf_key(ours.config, name))
        weight.data = torch.tensor(np.asarray(values)).reshape(weight.shape)
    assert_matches(theirs, ours)


def test_a_mesh_gives_the_reference_logits_and_holds_what_was_planned(reference, folder):
    ours = gj.load(folder, dtype="float32", mesh="data=1,model=2")
    assert_matches(reference, ours)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(ours.params))
    plan = Plan(ours.config, "cpu", "float32", None, "float32", 64, mesh_shape=(1, 2))
    assert plan.memory["weights"] == held


def test_verify_agrees_with_transformers_and_finds_a_changed_scale(multimodal, tmp_path):
    def double(tensors):
        tensors["model.language_model.layers.2.layer_scalar"] *= 2

    source = multimodal[1]
    report = gj.verify(source, reference="transformers")
    assert report.sound
    assert max(report.comparison["activations"].values()) < 1e-4
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path / "model.safetensors", double)
    report = gj.verify(source, tmp_path)
    assert report.comparison["first_parting"] == "layers.2"
    assert any(problem.startswith("layers.2.output_scale differs") for problem in report.problems)
