"""An adapter gives the model that was trained, however its base was held."""

import argparse
import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.checkpoints.save import as_checkpoint
from gemma_jax.cli.flags import add_model_flags, load_model
from gemma_jax.cli.main import main
from gemma_jax.ops.weights import Int4
from tests import embedders, producers, tiny
from tests.checkpoints.test_sources import hub  # noqa: F401
from tests.producers import peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

RELEASED = Path(__file__).parents[1] / "released"
OLD_ADAPTER = RELEASED / "version2" / "int4-adapter"


@pytest.fixture(scope="module")
def reference():
    return tiny.reference(vocab_size=512)


@pytest.fixture(scope="module")
def lora(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    producers.adapted(reference, folder)
    return folder


def assert_same_params(first, second):
    assert jax.tree.structure(first.params) == jax.tree.structure(second.params)
    for ours, theirs in zip(*map(jax.tree.leaves, (first.params, second.params)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_has_the_recorded_logits(model):
    expected = json.loads((OLD_ADAPTER.parent / "int4-logits.json").read_text())
    logits, _ = gj.forward(model.config, model.params, np.array([expected["tokens"]]))
    np.testing.assert_allclose(logits[0, -1], expected["last_logits"], atol=1e-3)


@pytest.mark.parametrize(
    "held",
    [
        {"quantize": "int4"},
        {"quantize": "int8"},
        {"dtype": "bfloat16"},
        {"quantize": "int4", "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_a_saved_adapter_loads_and_converts_on_the_base_as_it_was_held(
    held, base_folder, lora, tmp_path
):
    tuned, saved = gj.load(base_folder, **held).with_adapter(lora), tmp_path / "saved"
    tuned.save(saved, "peft")
    with warnings.catch_warnings(action="error"):
        peft.PeftConfig.from_pretrained(saved)
        assert_same_params(gj.load(saved), tuned)
    assert_same_params(gj.load(base_folder, adapter=saved), tuned)
    assert_same_params(gj.load(saved, **held), tuned)
    gj.load(saved).save(tmp_path / "copy", "peft")
    assert_same_params(gj.load(tmp_path / "copy"), tuned)

    gj.convert(saved, tmp_path / "merged", format="hf", progress=False)
    exported = producers.values(tmp_path / "merged")
    for name, tensor in as_checkpoint(tuned.config, tuned.params).tensors.items():
        np.testing.assert_allclose(exported[name], tensor.whole().astype("f4"), atol=1e-6)


def test_the_int4_adapter_of_version_2_gives_its_trained_logits(tmp_path):
    model = gj.load(OLD_ADAPTER)
    assert isinstance(model.params.layers[0].mlp.up.base, Int4)
    assert_has_the_recorded_logits(model)
    assert_same_params(gj.load(OLD_ADAPTER, quantize="int4"), model)
    assert_same_params(gj.load(OLD_ADAPTER, mesh="data=2,model=2"), model)
    gj.convert(OLD_ADAPTER, tmp_path / "merged", progress=False)
    assert_has_the_recorded_logits(gj.load(tmp_path / "merged"))


def test_on_the_hub_it_has_its_int4_base_and_is_known_by_its_name(hub, tmp_path):  # noqa: F811
    shutil.copytree(OLD_ADAPTER, hub.root / "tuned")
    assert_same_params(gj.load("demo", adapter="owner/tuned"), gj.load(OLD_ADAPTER))
    gj.convert("owner/tuned", tmp_path / "merged", progress=False)
    assert gj.load(tmp_path / "merged").history == (
        {"adapter": "hf://owner/tuned", "base": "4-bit"},
    )


def test_a_base_that_is_held_in_another_way_is_refused(demo):
    for attempt in (
        lambda: demo.with_adapter(OLD_ADAPTER),
        lambda: gj.Engine(demo, adapters={"tuned": OLD_ADAPTER}),
        lambda: gj.load(OLD_ADAPTER, quantize="int8"),
    ):
        with pytest.raises(gj.GemmaJaxError, match=r"trained on an int4 base.*quantize='int4'"):
            attempt()


def test_a_server_holds_its_base_as_its_named_adapters_were_trained(capsys):
    parser = argparse.ArgumentParser()
    add_model_flags(parser)
    base = load_model(parser.parse_args([]), loras=[str(OLD_ADAPTER)])
    assert "held in int4" in capsys.readouterr().err
    assert_has_the_recorded_logits(base.with_adapter(OLD_ADAPTER))


def test_the_base_as_stored_is_there_for_those_who_ask(tmp_path):
    unrecorded = shutil.copytree(OLD_ADAPTER, tmp_path / "unrecorded")
    (unrecorded / "training.json").write_text('[{"text": "a file of the same name"}]')
    assert_same_params(gj.load(OLD_ADAPTER, requantize_base="none"), gj.load(unrecorded))


def test_the_verbs_need_no_option_after_training_on_int4(shallow_folder, tmp_path, capsys):
    def run(*words):
        assert not main([str(word) for word in words])
        return capsys.readouterr().out

    first, second, merged, rows = (tmp_path / n for n in ("first", "second", "merged", "r.jsonl"))
    rows.write_text(json.dumps({"prompt": "one two", "completion": " two!"}))
    training = ("finetune", "--data", rows, "--steps", 3, "--learning-rate", 0.01)
    training += ("--model", shallow_folder)
    run(*training, "--quantize", "int4", "--modules", "v_proj", "--output", first)
    run(*training, "--adapter", first, "--output", second)
    trained = gj.load(shallow_folder, quantize="int4").with_adapter(second)
    expected = trained.generate("one two", max_new_tokens=3)

    run("convert", second, merged)
    (tmp_path / "prompts.txt").write_text("one two\n")
    for model in (second, merged):
        files = ("--model", model, "--prompts", tmp_path / "prompts.txt")
        row = json.loads(run("generate", *files, "--max-new-tokens", 3))
        assert row["logprobs"] == pytest.approx(expected.logprobs, abs=1e-3)
    assert expected.text in run("generate", "--model", second, "--max-new-tokens", 3, "one two")
    assert run("verify", second, merged).endswith("Sound.\n")
    assert json.loads(run("info", second, "--json"))["base_in_training"] == "int4"
    planned = run("plan", second, "--json")
    assert planned == run("plan", shallow_folder, "--quantize", "int4", "--json")


@pytest.mark.parametrize("part", ["", "checkpoints", "checkpoints/4"])
@pytest.mark.parametrize("version", ["version1", "version2"])
def test_a_stopped_run_is_told_how_to_finish(version, part, demo):
    for load in (gj.load, demo.with_adapter):
        with pytest.raises(gj.GemmaJaxError, match=r"was stopped.*same finetune again"):
            load(RELEASED / version / "stopped-run" / part)


def test_an_embedding_adapter_keeps_its_own_prompts_and_size(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    wrapped = producers.adapted(embedders.reference(), first, target_modules=["v_proj"])
    base = gj.load(embedders.folder())
    assert base.with_adapter(first).embedding_settings == base.embedding_settings

    settings = {"prompts": {"query": "nine: "}, "truncate_dim": 16}
    (first / "config_sentence_transformers.json").write_text(json.dumps(settings))
    model = gj.load(embedders.folder(), adapter=first)
    expected = embedders.expected(["one two"], "nine: ", 16, wrapped)
    embedders.assert_same(model.embed(["one two"], task="query"), expected)
    base.with_adapter(first).save(second, "peft")
    again = gj.load(second).embedding_settings
    assert (again.prefixes, again.dimensions) == (settings["prompts"], 16)
