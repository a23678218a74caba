"""A setting that could change the result is honoured or named."""

import dataclasses
import shutil

import numpy as np
import peft
import pytest
import transformers

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import producers, tiny
from tests.producers import edit_json, edit_tensors, values

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "error:The adapter")

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def trained(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    producers.adapted(reference, folder, target_modules=["q_proj", "up_proj"])
    return folder


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "lora")


@pytest.fixture
def gptq(tmp_path):
    model = tiny.reference()
    state = producers.gptq_state(model)
    return lambda **settings: producers.gptq_folder(model, tmp_path / "gptq", state, **settings)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"use_mora": True}, "use_mora"),
        ({"output_scale": 0}, "output_scale"),
        ({"megatron_config": {"tensor_model_parallel_size": 2}}, "megatron_config"),
        ({"use_rslora": "false"}, "use_rslora.*true or false, not 'false'"),
        ({"use_dora": 1}, "use_dora.*true or false"),
        ({"lora_alpha": "16"}, "lora_alpha.*number"),
        ({"modules_to_save": "lm_head"}, "modules_to_save.*a list"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern.*an object"),
        ({"init_lora_weights": "OLoRA"}, "changes the base"),
        ({"init_lora_weights": "new_idea"}, "new_idea.*don't know"),
    ],
)
def test_an_adapters_unknown_or_mistyped_setting_is_refused(fields, named, base, lora):
    edit_json(lora / SETTINGS, **fields)
    with pytest.raises(gj.GemmaJaxError, match=named):
        open_checkpoint(base, adapter=lora)


def test_settings_that_cannot_matter_change_nothing(base, trained, lora):
    edit_json(
        lora / SETTINGS,
        init_lora_weights="Gaussian",
        use_next_idea=False,
        next_idea_config=None,
        enable_lora=None,
        unsloth_version="2025.9.1",
        eva_config=dataclasses.asdict(peft.EvaConfig()),
    )
    np.testing.assert_equal(values(base, adapter=lora), values(base, adapter=trained))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"target_modules": ["q_proj", "up_proj", "v_proj"]}, r"no tensors for layers\.0.*v_proj"),
        ({"target_modules": ["q_proj", "up_proj", "embed_tokens"]}, "no tensors for embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, "no tensors for lm_head"),
        ({"trainable_token_indices": [3]}, "no tensors for trainable_token_indices"),
        ({"target_modules": ".*q_proj"}, "up_proj.*doesn't target"),
        ({"layers_to_transform": 1}, r"layers\.0.*doesn't target"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(fields, named, base, lora):
    edit_json(lora / SETTINGS, **fields)
    with pytest.raises(gj.GemmaJaxError, match=named):
        open_checkpoint(base, adapter=lora)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "layers_to_transform": [0]},
        {"target_modules": r".*\.1\..*(q|up)_proj"},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        {"exclude_modules": ["layers.0.mlp.up_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "norm"]},
    ],
)
def test_a_part_of_the_model_chosen_in_peft_is_accepted(settings, reference, base, tmp_path):
    producers.assert_matches(
        producers.adapted(reference, tmp_path, **settings), base, adapter=tmp_path
    )


def test_two_copies_of_a_module_that_differ_are_refused(reference, base, tmp_path):
    producers.adapted(reference, tmp_path, modules_to_save=["lm_head"])
    key = "base_model.model.lm_head.{}weight"
    edit_tensors(
        tmp_path / WEIGHTS, lambda t: t | {key.format("modules_to_save."): t[key.format("")] + 1}
    )
    with pytest.raises(gj.GemmaJaxError, match=r"unused.*lm_head"):
        open_checkpoint(base, adapter=tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rotation": "hadamard"}, "rotation"),
        ({"adapter": {"name": "lora", "rank": 8}}, "sets adapter"),
        ({"activation": {"mode": "w4a8"}}, "activation"),
        ({"act_bits": 8}, "act_bits"),
        ({"dynamic": {".*up_proj": {"bits": 4, "smooth": 0.5}}}, "smooth"),
        ({"sym": "false"}, "sym.*true or false"),
        ({"quant_method": None, "method": "paroquant"}, "paroquant"),
    ],
)
def test_a_quantisers_unknown_or_mistyped_setting_is_refused(settings, named, gptq):
    with pytest.raises(gj.GemmaJaxError, match=named):
        open_checkpoint(gptq(**settings))


def test_every_setting_that_transformers_writes_for_gptq_is_known(gptq):
    written = transformers.GPTQConfig(4, dataset="c4", group_size=32, model_seqlen=8).to_dict()
    np.testing.assert_equal(values(gptq(**written, rotation=None)), values(gptq()))


def test_a_models_config_is_held_to_the_same_rule(folder):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(gj.GemmaJaxError, match="auto_map"):
        open_checkpoint(folder)
    edit_json(folder / "config.json", auto_map=..., tie_word_embeddings="false")
    with pytest.raises(gj.GemmaJaxError, match="tie_word_embeddings"):
        open_checkpoint(folder)


def test_a_gguf_key_that_is_not_applied_is_refused(tmp_path):
    model = tiny.reference("gemma")
    path = producers.write_gguf(model, tmp_path / "m.gguf", {"rope.scaling.attn_factor": 1.2})
    with pytest.raises(gj.GemmaJaxError, match="attn_factor"):
        open_checkpoint(path)
    with pytest.raises(gj.GemmaJaxError, match="isn't causal"):
        open_checkpoint(producers.write_gguf(model, path, {"attention.causal": False}))


def test_the_sources_sampling_defaults_are_carried(folder, tmp_path):
    defaults = {"do_sample": True, "top_k": 64, "top_p": 0.95}
    edit_json(folder / "generation_config.json", **defaults)
    assert open_checkpoint(folder).sampling == defaults


def test_history_says_4_bit_when_some_layers_were_left_in_floats(reference, gptq, trained):
    def leave_first_mlp(tensors):
        kept = {key: value for key, value in tensors.items() if ".0.mlp." not in key}
        return kept | {k: v for k, v in reference.state_dict().items() if ".0.mlp." in k}

    source = gptq()
    edit_tensors(source / "model.safetensors", leave_first_mlp)
    assert open_checkpoint(source, adapter=trained).history[-1]["base"] == "4-bit"
