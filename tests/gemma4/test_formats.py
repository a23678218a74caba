"""Gemma 4's checkpoints: what is read, what is refused, and what transformers makes of ours."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import gemma_jax as gj
from gemma_jax.checkpoints import tensor
from gemma_jax.checkpoints.hf.config import config_from_hf, config_to_hf
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from gemma_jax.cli.main import main
from gemma_jax.config import preset_names
from gemma_jax.model.params import parameter_count
from tests import tiny
from tests.producers import IDS, assert_matches, edit_json, edit_tensors, logits, saved, values


def released(variant="gemma4", **changes):
    return {"model_type": "gemma4_text", **tiny.config_fields(variant, **changes)}


def assert_same_values(ours, expected):
    assert ours.keys() == expected.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], expected[name], name)


@pytest.mark.parametrize("variant", tiny.GEMMA4)
def test_both_spellings_of_a_config_are_the_same_model(variant):
    resaved = json.loads(transformers.Gemma4TextConfig(**released(variant)).to_json_string())
    assert "per_layer_config" in resaved
    assert "global_head_dim" not in resaved
    assert config_from_hf(released(variant)) == config_from_hf(resaved)


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"])
def test_what_a_config_leaves_out_is_as_in_transformers(kind):
    spelled_out = json.loads(transformers.AutoConfig.for_model(kind).to_json_string())
    assert config_from_hf({"model_type": kind}) == config_from_hf(spelled_out)


def test_global_heads_are_counted_only_where_keys_serve_as_values():
    fields = released("gemma4-dense", attention_k_eq_v=False)
    expected = transformers.Gemma4TextConfig(**fields).per_layer_config[1].num_key_value_heads
    assert config_from_hf(fields).layers[1].num_kv_heads == expected == 2


def test_a_local_last_layer_becomes_global_as_in_transformers():
    fields = released("gemma4-dense", layer_types=["sliding_attention"] * 2)
    with pytest.warns(UserWarning, match="last layer"):
        assert config_from_hf(fields) == config_from_hf(released("gemma4-dense"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_bias": True}, "attention_bias"),
        ({"kv_sharing_modes": [None, "store", None, "reuse"]}, "kv_sharing_modes"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "rope_parameters"),
        ({"vocab_size_per_layer_input": 128}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip in per_layer_config"),
        ({"per_layer_config": {"3": {"head_dim": 32}}}, "layer 1 other heads"),
        ({"num_kv_shared_layers": 3}, "no earlier layer"),
        ({"model_type": "gemma4_assistant"}, "drafter"),
        ({"model_type": "gemma4_unified_assistant"}, "drafter"),
        ({"model_type": "gemma3n_text"}, "Gemma 3n"),
        ({"model_type": "diffusion_gemma"}, "DiffusionGemma"),
    ],
    ids=str,
)
def test_what_would_change_the_result_is_refused_by_name(change, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(released() | change))
    with pytest.raises(gj.GemmaJaxError, match=named):
        read_config(tmp_path)


@pytest.mark.parametrize("name", [name for name in preset_names() if name.startswith("gemma4")])
def test_a_preset_has_the_tensors_that_transformers_builds_from_its_export(name):
    config = gj.ModelConfig.preset(name)
    with torch.device("meta"):
        theirs = transformers.Gemma4ForCausalLM(
            transformers.Gemma4TextConfig(**config_to_hf(config))
        )
    scalars = config.num_layers  # Buffers there.
    assert parameter_count(config) == theirs.num_parameters() + scalars
    assert config_from_hf(json.loads(theirs.config.to_json_string())) == config


def test_a_multimodal_checkpoint_gives_its_text_model(multimodal):
    assert_matches(*multimodal)


def test_the_12bs_own_class_is_read(tmp_path):
    text = {k: v for k, v in tiny.config_fields("gemma4-dense").items() if "per_layer" not in k}
    image = {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4}
    config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=image)
    model = transformers.Gemma4UnifiedForConditionalGeneration(config)
    assert_matches(tiny.fill_like_gemma4(model), saved(model, tmp_path))


def test_unused_tensors_are_passed_over_only_in_layers_that_share_keys(folder, tmp_path):
    def add(layer, *modules):
        extra = {f"model.layers.{layer}.self_attn.{m}.weight": torch.ones(4, 4) for m in modules}
        edit_tensors(tmp_path / "model.safetensors", lambda found: found | extra)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    add(2, "k_proj", "v_proj", "k_norm")
    assert_same_values(values(tmp_path), values(folder))
    add(1, "v_proj")
    with pytest.raises(gj.GemmaJaxError, match=r"no place for .*layers.1.self_attn.v_proj"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("pickled", [False, True])
def test_blocks_of_rows_run_across_experts(reference, folder, pickled, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor, "BLOCK_VALUES", 1500)
    if pickled:
        shutil.copy(folder / "config.json", tmp_path)
        torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    ours = values(tmp_path if pickled else folder)["layers.1.experts.down"]
    expected = reference.model.layers[1].experts.down_proj.detach().numpy()
    np.testing.assert_array_equal(ours, np.concatenate(expected))


def test_transformers_loads_the_hf_export_with_equal_logits(multimodal, tmp_path):
    theirs, source = multimodal
    gj.convert(source, tmp_path, format="hf", progress=False)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    tiny.assert_same_logits(tiny.reference_logits(again, IDS), tiny.reference_logits(theirs, IDS))


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_orbax_export_loads_as_the_model_that_was_saved(folder, quantize, tmp_path):
    model = gj.load(folder, dtype="float32", quantize=quantize)
    model.save(tmp_path)
    np.testing.assert_array_equal(logits(tmp_path), logits(model))


def test_stops_and_suppressed_tokens_survive_both_exports(tmp_path):
    source = saved(tiny.reference("gemma4-dense"), tmp_path / "source")
    generation = source / "generation_config.json"
    edit_json(generation, eos_token_id=[1, 106, 50], suppress_tokens=[200, 201])
    gj.load(source).save(tmp_path / "orbax")
    gj.convert(tmp_path / "orbax", tmp_path / "hf", format="hf", progress=False)
    model = gj.load(tmp_path / "hf")
    assert (model.stop_ids, model.suppressed_ids) == ((1, 106, 50), (200, 201))
    edit_json(generation, suppress_tokens=["<image|>"])
    with pytest.raises(gj.GemmaJaxError, match="suppress_tokens"):
        gj.load(source)


def test_info_shows_the_parts_that_a_size_has(capsys):
    assert not main(["info", "gemma4-e2b"])
    small = capsys.readouterr().out
    assert not main(["info", "gemma4-26b-a4b"])
    large = capsys.readouterr().out
    assert "last 20 layers, feed-forward 12,288" in small
    assert "experts" not in small
    assert "8 of 128" in large
    assert "in global layers 2 key/value, of size 512" in large


@pytest.mark.filterwarnings("ignore:::bitsandbytes")
def test_bitsandbytes_checkpoints_and_round_trips_give_the_librarys_weights(folder, tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    expected = tiny.reference("gemma4")
    with torch.compiler.set_stance("force_eager"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=settings, dtype=torch.float32, device_map="cpu"
        )
        saved(model, tmp_path)
        for name, weight in model.named_parameters():
            if state := getattr(weight, "quant_state", None):
                # Its AVX-512 kernel is only right for rows of whole blocks.
                shape, state.shape = state.shape, torch.Size([1, math.prod(state.shape)])
                expected.get_parameter(name).data = dequantize_4bit(weight, state).reshape(shape)
    assert_matches(expected, tmp_path)
    assert_matches(expected, folder, requantize_base="nf4")
