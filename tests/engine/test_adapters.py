"""Adapters by request, against peft."""

import copy

import numpy as np
import peft
import pytest
import torch

import gemma_jax as gj
from tests import tiny
from tests.engine.models import pair_of
from tests.spies import compilations

RECIPES = {
    "wide": {"r": 8, "lora_alpha": 8, "target_modules": "all-linear"},
    "narrow": {"r": 2, "lora_alpha": 6, "target_modules": ["k_proj", "v_proj"]},
    "scaled": {"r": 3, "use_rslora": True, "target_modules": ["v_proj", "down_proj"]},
}
PROMPT = tiny.random_ids(40)
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True}


def tuned(folder, **recipe):
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, **recipe)
    model = peft.get_peft_model(copy.deepcopy(pair_of("local")[0]), config)
    model.save_pretrained(folder)
    return model.merge_and_unload()


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """The adapters' folders, and the merged references with the base under None."""
    folders = {name: tmp_path_factory.mktemp(name) for name in RECIPES}
    merged = {name: tuned(folders[name], **recipe) for name, recipe in RECIPES.items()}
    return folders, merged | {None: pair_of("local")[0]}


def assert_equals_reference(out, theirs):
    assert out.tokens == tiny.reference_greedy(theirs, PROMPT, 12)
    logits = torch.tensor(tiny.reference_logits(theirs, PROMPT + out.tokens[:-1])[39:])
    expected = logits.log_softmax(-1)[range(12), out.tokens]
    np.testing.assert_allclose(out.logprobs, expected, atol=1e-4 * float(logits.abs().max()))


@pytest.mark.parametrize("mesh", [None, "data=2,model=2"])
def test_each_row_of_a_batch_equals_its_own_merged_model(adapters, mesh, tmp_path):
    folders, merged = adapters
    merged[None].save_pretrained(tmp_path)
    with gj.Engine(gj.load(tmp_path, mesh=mesh), adapters=folders) as engine:
        sent = {name: engine.submit(PROMPT, adapter=name, **OPTIONS) for name in merged}
        outs = {name: request.result() for name, request in sent.items()}
    assert len({tuple(out.tokens) for out in outs.values()}) == 4
    for name, out in outs.items():
        assert_equals_reference(out, merged[name])


def test_no_prefix_crosses_adapters_and_none_compiles_anew(adapters):
    folders, merged = adapters
    with gj.Engine(pair_of("local")[1], batch_size=1, adapters=folders) as engine:
        engine.submit(PROMPT, adapter="scaled", **OPTIONS).result()
        with compilations() as compiled:
            for name in ("wide", "narrow", None):
                out = engine.submit(PROMPT, adapter=name, **OPTIONS).result()
                assert_equals_reference(out, merged[name])
                assert out.cached_tokens == 0
        assert compiled == []
        again = engine.submit(PROMPT, adapter="wide", **OPTIONS).result()
    assert_equals_reference(again, merged["wide"])
    assert again.cached_tokens == 39


def test_beams_and_drafts_use_the_requests_adapter(adapters):
    folders, merged = adapters
    expected = merged["narrow"].generate(
        torch.tensor([PROMPT]), max_new_tokens=12, num_beams=2, eos_token_id=None
    )
    with gj.Engine(pair_of("local")[1], batch_size=1, adapters=folders) as engine:
        beams = engine.submit(PROMPT, adapter="narrow", num_beams=2, **OPTIONS)
        drafted = engine.submit(PROMPT, adapter="narrow", draft=pair_of("local")[1], **OPTIONS)
        assert beams.result().tokens == expected[0, 40:].tolist()
        assert_equals_reference(drafted.result(), merged["narrow"])


def test_an_unknown_name_or_an_adapter_that_changes_the_base_is_refused(adapters, tmp_path):
    engine = gj.Engine(pair_of("local")[1], adapters=adapters[0])
    with engine, pytest.raises(gj.GemmaJaxError, match=r"no adapter named 'other'.*'wide'"):
        engine.submit(PROMPT, adapter="other")
    tuned(tmp_path, use_dora=True, target_modules=["v_proj"])
    with pytest.raises(gj.GemmaJaxError, match=r"'dora' can't share a batch.*attention.value"):
        gj.Engine(pair_of("local")[1], adapters={"dora": tmp_path})
