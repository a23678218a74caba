import copy
import dataclasses
import itertools
import json
import shutil

import pytest
import torch
import transformers

import gemma_jax as gj
from gemma_jax.checkpoints.hf.config import config_to_hf
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from gemma_jax.config import Rope
from tests import producers, tiny
from tests.producers import assert_matches, edit_json, edit_tensors, saved

QUERY = "model.layers.1.self_attn.q_proj.weight"


def config_of(tmp_path, **fields):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    return read_config(tmp_path / "config.json")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_shards_of_each_dtype_give_the_reference_logits(dtype, tmp_path):
    model = tiny.reference()
    saved(copy.deepcopy(model).to(dtype), tmp_path, max_shard_size="60KB")
    for weight in model.parameters():
        weight.data = weight.data.to(dtype).float()
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(model, tmp_path)
    stored = "bfloat16" if dtype == torch.bfloat16 else "float32"
    assert open_checkpoint(tmp_path).stored_dtype == stored


def test_float16_weights_whose_activations_pass_65504_still_work(tmp_path):
    model = tiny.reference()
    model.model.layers[0].mlp.up_proj.weight.data *= 3e4
    for weight in model.parameters():
        weight.data = weight.data.half().float()
    half = copy.deepcopy(model).half()
    assert not torch.isfinite(half(torch.tensor([producers.IDS])).logits).all()
    expected = tiny.reference_logits(model, producers.IDS)
    tiny.assert_same_logits(producers.logits(gj.load(saved(half, tmp_path))), expected)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_gemma3_loads(prefix, tmp_path):
    text = tiny.reference("gemma3")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 4}
    vision |= {"num_hidden_layers": 1, "image_size": 8}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    edit_tensors(
        saved(whole, tmp_path) / "model.safetensors",
        lambda found: {k.replace("language_model.model.", prefix): v for k, v in found.items()},
    )
    assert_matches(text, tmp_path)


def test_a_head_that_left_the_embedding_is_untied_and_an_equal_one_is_not(folder):
    weights = folder / "model.safetensors"
    edit_tensors(weights, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    assert open_checkpoint(folder).config.tied_head
    edit_tensors(weights, lambda t: t["lm_head.weight"][-1].add_(1))
    with pytest.warns(UserWarning, match="untied"):
        assert_matches(
            transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"),
            folder,
        )


def test_a_grown_vocabulary_outranks_a_stale_config(tmp_path):
    model = tiny.reference(vocab_size=259)
    edit_json(saved(model, tmp_path) / "config.json", vocab_size=256)
    with pytest.warns(UserWarning, match="256.*259 rows"):
        assert_matches(model, tmp_path)


def test_floats_that_transformers_saved_from_a_gguf_file_load(reference, folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "gguf"})
    assert_matches(reference, folder)


def test_more_rows_than_pieces_load_and_decode(tmp_path):
    producers.add_demo_tokenizer(saved(tiny.reference(vocab_size=520), tmp_path))
    assert gj.load(tmp_path).tokenizer.decode([519]) == ""


def test_a_bom_crlf_japanese_spaces_and_symlinks_load(reference, folder, tmp_path):
    config = folder / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    links = tmp_path / "私の モデル [1]"
    links.mkdir()
    for index, file in enumerate(list(folder.iterdir())):
        (links / file.name).symlink_to(file.rename(folder / f"blob{index}"))
    assert_matches(reference, str(links))


@pytest.mark.parametrize(
    ("in_config", "in_generation", "expected"),
    [(1, 9, {1, 9, 6}), (1, [8, 9], {1, 8, 9, 6}), ([1, 7], None, {1, 7, 6}), (..., None, {1, 6})],
)
def test_stop_ids_come_from_both_configs_and_by_name(in_config, in_generation, expected, folder):
    producers.add_demo_tokenizer(folder)
    edit_json(folder / "config.json", eos_token_id=in_config)
    edit_json(folder / "generation_config.json", eos_token_id=in_generation)
    if in_generation is None:
        (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder)
    assert checkpoint.tokenizer.piece(6) == "<end_of_turn>"
    assert set(checkpoint.stop_ids) == expected


def test_gemma1s_gelu_is_the_tanh_form(tmp_path):
    model = tiny.reference("gemma")
    edit_json(saved(model, tmp_path) / "config.json", hidden_act="gelu")
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("kind", ["gemma", "gemma2", "gemma3_text", "llama"])
def test_omitted_fields_take_the_defaults_of_transformers(kind, tmp_path):
    spelled_out = transformers.AutoConfig.for_model(kind).to_dict()
    assert config_of(tmp_path, model_type=kind) == config_of(tmp_path, **spelled_out)


def test_gemma3s_layers_and_rope_are_the_same_in_every_spelling(tmp_path):
    common = {"model_type": "gemma3_text", "num_hidden_layers": 7}
    linear = {"rope_type": "linear", "factor": 8.0}
    version5 = transformers.Gemma3TextConfig(num_hidden_layers=7, rope_scaling=linear).to_dict()
    assert {"layer_types", "rope_parameters"} <= version5.keys()
    configs = [
        config_of(tmp_path, **version5),
        config_of(tmp_path, **common, sliding_window_pattern=6, rope_scaling=linear),
        config_of(tmp_path, **common, rope_scaling={"type": "linear", "factor": 8.0}),
        config_of(tmp_path, model_type="gemma3", text_config={**common, "rope_scaling": linear}),
    ]
    assert len(set(configs)) == 1
    assert configs[0].layer_kinds == (*["local"] * 5, "global", "local")
    assert (configs[0].global_rope, configs[0].local_rope) == (Rope(1e6, 8), Rope(1e4))


def test_llama3s_rope_is_read_as_transformers_4_writes_it(tmp_path):
    model = tiny.reference("llama")
    scaling = dict(model.config.rope_parameters)
    fields = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    edit_json(saved(model, tmp_path) / "config.json", rope_parameters=..., **fields)
    assert_matches(model, tmp_path)


def test_the_early_query_scalar_of_9b_is_honoured_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="256 is the corrected"):
        config = config_of(
            tmp_path, model_type="gemma2", hidden_size=3584, query_pre_attn_scalar=224
        )
    assert config.query_scalar == 224


def test_a_config_comes_from_a_preset_a_file_or_a_folder(base, tmp_path):
    assert read_config("gemma2-9b").width == 3584
    config = read_config(base)
    assert config_of(tmp_path, **config.to_dict()) == config
    changed = dataclasses.replace(config, window=5)
    assert open_checkpoint(base, config=changed).config == changed
    with pytest.raises(gj.GemmaJaxError, match=r"presets: .*gemma2-9b"):
        read_config("gemma2-8b")


MODEL_TYPES = ["gemma", "gemma2", "gemma3_text", "gemma4_text", "embedding_gemma2_text", "llama"]


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_a_bad_value_of_any_key_is_named_as_its_file_has_it(kind, tmp_path):
    written = config_to_hf(config_of(tmp_path, model_type=kind))
    unread = {"architectures", "model_type", "vocab_size_per_layer_input"}
    if kind == "gemma3_text":
        unread |= {"attn_logit_softcapping"}
    if kind == "gemma4_text":
        written |= {"attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 4}
        written |= {"top_k_experts": 2, "moe_intermediate_size": 8}
    for key, bad in itertools.product(sorted(written.keys() - unread), ["two", -2, [2]]):
        with pytest.raises(gj.GemmaJaxError) as refusal:
            config_of(tmp_path, **written | {key: bad})
        file, _, problem = str(refusal.value).partition(": ")
        assert (file, key in problem) == (str(tmp_path / "config.json"), True), refusal.value


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"num_hidden_layers": 5000}, "num_hidden_layers"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rope_scaling": {"rope_type": "linear"}}, "RoPE's factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 0}}}, "rope_theta"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
    ],
)
def test_a_value_that_does_not_fit_the_rest_is_named_as_its_file_has_it(fields, key, tmp_path):
    with pytest.raises(gj.GemmaJaxError, match=rf"config\.json: {key}"):
        config_of(tmp_path, model_type="gemma3_text", **fields)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma3n"}, "gemma3n"),
        ({"model_type": "gemma5_text"}, "gemma5"),
        ({"attention_bias": True}, "attention_bias"),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"hidden_activation": "relu"}, "relu"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"intermediate_size": 97}, r"gate_proj.*\[96, 64\].*\[97, 64\]"),
        ({"num_hidden_layers": 3, "layer_types": ...}, r"lacks layers\.2"),
        ({"num_hidden_layers": 1, "layer_types": ...}, r"no place for model\.layers\.1"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(fields, named, folder):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(folder)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.unlink(), "00002.*is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "00002.*truncated"),
        (lambda file: file.write_bytes(b""), "00002.*empty"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda file: file.write_text("<!DOCTYPE html><html>"), "web page"),
        (lambda file: next(file.parent.glob("*.index.json")).unlink(), "index.json"),
        (lambda file: (file.parent / "config.json").write_text("{,"), "config.json is not valid"),
        (lambda file: shutil.rmtree(file.parent), "no file or folder"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(damage, named, reference, tmp_path):
    damage(next(saved(reference, tmp_path / "m", max_shard_size="200KB").glob("model-00002*")))
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(tmp_path / "m")


def test_a_window_wider_than_any_position_is_no_window(tmp_path):
    model = tiny.reference(sliding_window=10**12, num_hidden_layers=1)  # That layer is local.
    assert_matches(model, saved(model, tmp_path))
    prompt = tiny.random_ids(20)
    out = gj.load(tmp_path, dtype="float32").generate(prompt, max_new_tokens=4, ignore_eos=True)
    assert out.tokens == tiny.reference_greedy(model, prompt, 4)


def test_an_index_cannot_point_outside_its_folder(base, tmp_path):
    index = {"weight_map": {QUERY: str(base / "model.safetensors")}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(gj.GemmaJaxError, match="outside its folder"):
        gj.load(tmp_path)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_a_weight_that_is_not_finite_is_named(value, options, folder):
    edit_tensors(folder / "model.safetensors", lambda found: found[QUERY][100, 3].fill_(value))
    with pytest.raises(gj.GemmaJaxError, match=f"{QUERY}.*NaN.*row 100"):
        gj.load(folder, **options)


@pytest.mark.parametrize(
    ("source", "options", "named"),
    [
        ("s3://bucket/gemma", {}, "s3:// paths"),
        ("gemma2-2b", {}, "preset"),
        (None, {}, "Expected a folder"),
        ("demo", {"revision": "main"}, "revision"),
        ("demo", {"requantize_base": "nf3"}, "nf3"),
    ],
)
def test_a_source_or_option_that_cannot_work_is_refused(source, options, named):
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(source, **options)
