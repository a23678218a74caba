"""LoRA checkpoints that Google's `gemma` library wrote, against that library's own logits."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import peft
import pytest
import transformers

import gemma_jax as gj
from tests import tiny
from tests.checkpoints.test_written import SHAPE, WRITTEN

RUN, FACTORS = WRITTEN / "google-lora" / "trainer", WRITTEN / "google-lora" / "factors"
STEP = RUN / "checkpoints" / "ckpt_500"
BASE = STEP / "default" / "_METADATA"  # The model without its LoRA.
EXPECTED = np.load(WRITTEN / "google-lora" / "trainer.npz")
CONFIG = gj.ModelConfig.from_dict(gj.ModelConfig.preset("gemma3-4b").to_dict() | SHAPE)


def assert_is_trained(model, expected=EXPECTED):
    logits = gj.forward(model.config, model.params, expected["ids"])[0]
    tiny.assert_same_logits(np.asarray(logits), expected["logits"])


def assert_is_trained_in_transformers(model):
    logits = tiny.reference_logits(model, EXPECTED["ids"][0].tolist())
    tiny.assert_same_logits(logits, EXPECTED["logits"][0])


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def save(tree, folder, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, tree)
    return folder


@pytest.fixture(scope="module")
def hf_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("google") / "base"
    gj.convert(BASE, folder, format="hf", config=CONFIG, progress=False)
    return folder


@pytest.fixture
def factors():
    return ocp.PyTreeCheckpointer().restore(FACTORS)


@pytest.mark.parametrize("source", [RUN, RUN / "checkpoints", STEP, STEP / "default"])
def test_a_training_run_loads_with_its_lora_merged(source):
    assert_is_trained(gj.load(source, config=CONFIG, dtype="float32"))


def test_a_lora_on_fused_queries_keys_and_values_is_merged():
    fields = gj.ModelConfig.preset("gemma2-2b").to_dict() | SHAPE | {"num_kv_heads": 4}
    config = gj.ModelConfig.from_dict(fields)
    model = gj.load(WRITTEN / "google-lora" / "fused", config=config, dtype="float32")
    assert_is_trained(model, np.load(WRITTEN / "google-lora" / "fused.npz"))


def test_the_latest_finished_step_of_a_run_is_read(tmp_path):
    shutil.copytree(STEP, tmp_path / "ckpt_1000")
    for name in ("ckpt_900", "ckpt_1100.orbax-checkpoint-tmp"):
        shutil.copytree(WRITTEN / "google-gemma3", tmp_path / name / "default")
    assert_is_trained(gj.load(tmp_path, config=CONFIG, dtype="float32"))


@pytest.mark.parametrize("adapter", [FACTORS, RUN])
def test_it_exports_as_an_adapter_that_peft_runs(adapter, hf_base, tmp_path):
    model = gj.load(hf_base, dtype="float32").with_adapter(adapter)
    model.save(tmp_path / "lora", format="peft")
    assert_is_trained_in_transformers(
        peft.PeftModel.from_pretrained(in_transformers(hf_base), tmp_path / "lora")
    )
    assert_is_trained(gj.load(tmp_path / "lora", dtype="float32"))


def test_a_merged_export_runs_in_transformers_and_verify_tells_it_from_the_base(hf_base, tmp_path):
    gj.convert(RUN, tmp_path / "merged", format="hf", config=CONFIG, progress=False)
    assert_is_trained_in_transformers(in_transformers(tmp_path / "merged"))
    assert gj.verify(RUN, tmp_path / "merged", config=CONFIG).sound
    assert gj.verify(hf_base, tmp_path / "merged", adapter=FACTORS).sound
    assert not gj.verify(RUN, hf_base, config=CONFIG).sound


def test_verify_refuses_to_hand_the_librarys_factors_to_peft(hf_base):
    with pytest.raises(gj.GemmaJaxError, match="peft can't read the adapter"):
        gj.verify(hf_base, adapter=FACTORS, reference="transformers")


def test_a_lora_is_never_applied_twice(tmp_path):
    assert_is_trained(gj.load(RUN, adapter=STEP, config=CONFIG, dtype="float32"))
    merged = gj.load(RUN, config=CONFIG, dtype="float32")
    with pytest.raises(gj.GemmaJaxError, match="weights differ"):
        merged.with_adapter(RUN)
    assert merged.origin.name == str(BASE)
    gj.load(BASE, config=CONFIG, dtype="float32").with_adapter(RUN).save(tmp_path / "lora", "peft")
    settings = json.loads((tmp_path / "lora" / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(BASE)
    assert_is_trained(gj.load(tmp_path / "lora", config=CONFIG, dtype="float32"))


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_a_rounded_copy_of_the_base_is_the_same_base(options, hf_base):
    assert gj.load(hf_base, **options).with_adapter(RUN).adapter.settings["r"] == 2


def test_factors_of_different_ranks_are_all_added_with_no_scale(factors, hf_base, tmp_path):
    pair = factors["layer_1"]["mlp"]["_LoRAEinsum_linear"]["lora"]
    pair["a"], pair["b"] = np.tile(pair["a"], (1, 2)), np.tile(pair["b"] / 2, (2, 1))
    assert_is_trained(gj.load(hf_base, adapter=save(factors, tmp_path / "lora"), dtype="float32"))


def test_trained_factors_of_the_projector_are_left_out_with_a_warning(factors, hf_base, tmp_path):
    pair = {"lora": {"a": np.ones((3, 2)), "b": np.ones((2, 24))}}
    factors["embedder"] = {"mm_input_projection": {"_LoRAEinsum_0": pair}}
    with pytest.warns(gj.GemmaJaxWarning, match="projector"):
        model = gj.load(hf_base, adapter=save(factors, tmp_path / "lora"), dtype="float32")
    assert_is_trained(model)


def _linear(factors):
    return factors["layer_0"]["mlp"]["_LoRAEinsum_linear"]["lora"]


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda tree: _linear(tree).pop("b"), "factors a and b for layer_0.mlp"),
        (lambda tree: _linear(tree).update(b=np.ones((3, 24))), "damaged.*layer_0.mlp"),
        (lambda tree: _linear(tree).update(b=np.ones((2, 25))), "doesn't fit"),
        (lambda tree: _linear(tree).update(b=np.full((2, 24), np.nan)), "NaN"),
        (lambda tree: tree.update(head={"lora": _linear(tree)}), "factors on head"),
        (lambda tree: tree.update(layer_2=tree["layer_0"]), "layers.2.*doesn't have"),
    ],
)
def test_bad_factors_are_named_and_nothing_is_written(damage, named, factors, hf_base, tmp_path):
    damage(factors)
    folder = save(factors, tmp_path / "lora")
    with pytest.raises(gj.GemmaJaxError, match=named) as error:
        gj.convert(hf_base, tmp_path / "out", adapter=folder, progress=False)
    assert str(folder) in str(error.value)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_pair_of_factors_that_was_lost_in_a_copy_is_named(factors, hf_base, tmp_path):
    folder = save(jax.tree.map(np.asarray, factors), tmp_path / "lora", use_ocdbt=False)
    for array in folder.glob("layer_1.attn.q_einsum.*"):
        shutil.rmtree(array)
    with pytest.raises(gj.GemmaJaxError, match=r"lacks the array layer_1\.attn\.q_einsum"):
        gj.load(hf_base, adapter=folder)


@pytest.mark.parametrize(
    ("source", "adapter", "named"),
    [
        (FACTORS, None, "a LoRA but not its base.*adapter"),
        (BASE, WRITTEN / "google-gemma3", "no LoRA factors"),
        (WRITTEN / "google-gemma3", RUN, "weights differ"),
    ],
)
def test_a_checkpoint_in_the_wrong_role_is_refused(source, adapter, named):
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(source, adapter=adapter, config=CONFIG)
