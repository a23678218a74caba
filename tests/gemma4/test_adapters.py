"""PEFT adapters on Gemma 4: merged, held apart, and written again."""

import copy

import peft
import pytest
import torch

import gemma_jax as gj
from gemma_jax.checkpoints import tensor
from tests import tiny
from tests.producers import IDS, adapted, assert_matches, edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("error:The adapter", "ignore:::peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
RECIPES = {
    "all-linear": {},
    "names that experts have too": {"target_modules": ["k_proj", "v_proj", "down_proj"]},
    "the per-layer table": {"target_modules": ["embed_tokens_per_layer"]},
    "both of the experts'": {
        "target_modules": ["q_proj"],
        "target_parameters": BOTH,
        "rank_pattern": {"experts.down_proj": 2},
    },
    "one of the experts'": {"target_modules": [], "target_parameters": BOTH[:1]},
    "copies": {"target_modules": ["q_proj"], "modules_to_save": ["router", "experts"]},
}


def assert_peft_reads(folder, base, expected):
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
    tiny.assert_same_logits(tiny.reference_logits(again, IDS), tiny.reference_logits(expected, IDS))


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_adapter_merges_and_is_written_again(recipe, reference, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor, "BLOCK_VALUES", 5000)  # So that blocks run across experts.
    theirs = adapted(reference, tmp_path / "theirs", **RECIPES[recipe])
    expected = tiny.reference_logits(theirs, IDS)
    assert tiny.logit_error(tiny.reference_logits(reference, IDS), expected) > 0.01
    assert_matches(theirs, folder, adapter=tmp_path / "theirs")
    gj.load(folder).with_adapter(tmp_path / "theirs").save(tmp_path / "ours", format="peft")
    assert_peft_reads(tmp_path / "ours", reference, theirs)


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_a_multimodal_bases_adapter_is_read_and_written_again(multimodal, targets, tmp_path):
    base, folder = multimodal
    theirs = adapted(base, tmp_path / "theirs", target_modules=targets)
    assert any("vision_tower" in key for key in peft.get_peft_model_state_dict(theirs)) == bool(
        targets
    )
    ours = gj.load(folder).with_adapter(tmp_path / "theirs")
    if targets:
        assert_matches(theirs, ours)
    ours.save(tmp_path / "ours", format="peft")
    assert_peft_reads(tmp_path / "ours", base, theirs)


def test_factors_on_unused_tensors_are_passed_over_and_refused_if_trained(
    reference, folder, tmp_path
):
    def add(value):
        module = "base_model.model.model.layers.2.self_attn.v_proj"
        extra = {
            f"{module}.lora_A.weight": torch.ones(4, 64),
            f"{module}.lora_B.weight": torch.full((32, 4), value),
        }
        edit_tensors(tmp_path / "adapter_model.safetensors", lambda found: found | extra)

    theirs = adapted(reference, tmp_path, target_modules=["v_proj"])
    add(0.0)
    assert_matches(theirs, folder, adapter=tmp_path)
    add(1.0)
    with pytest.raises(gj.GemmaJaxError, match=r"trained factors for layers\.2\.self_attn\.v_proj"):
        gj.load(folder, adapter=tmp_path)


def test_an_adapter_without_the_experts_that_it_lists_is_refused(reference, folder, tmp_path):
    adapted(reference, tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", target_parameters=BOTH)
    with pytest.raises(gj.GemmaJaxError, match=r"no tensors for layers\.\d\.experts"):
        gj.load(folder, adapter=tmp_path)


def test_other_target_parameters_are_refused_by_name(reference, folder, tmp_path):
    adapted(reference, tmp_path)
    edit_json(tmp_path / "adapter_config.json", target_parameters=["router.proj.weight"])
    with pytest.raises(gj.GemmaJaxError, match=r"target_parameters to 'router.proj.weight'"):
        gj.load(folder, adapter=tmp_path)


def test_new_tokens_need_their_rows_of_the_per_layer_table(folder, tmp_path):
    grown = tiny.reference("gemma4")
    grown.resize_token_embeddings(tiny.VOCAB + 4, mean_resizing=False)
    adapted(grown, tmp_path / "without", target_modules=["q_proj"])
    with pytest.raises(gj.GemmaJaxError, match="embed_tokens_per_layer in modules_to_save"):
        gj.load(folder, adapter=tmp_path / "without")
    theirs = adapted(
        grown,
        tmp_path / "with",
        target_modules=["q_proj"],
        modules_to_save=["embed_tokens_per_layer"],
    )
    table = gj.load(folder, adapter=tmp_path / "with").params.layer_inputs.table
    expected = theirs.base_model.model.model.embed_tokens_per_layer.weight
    assert tiny.logit_error(table, expected.detach().numpy()) == 0
