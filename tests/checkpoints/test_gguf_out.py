"""The GGUF files that we write, as the gguf package and transformers read them."""

import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints.gguf.write import GgufWriter
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.save import write_checkpoint
from gemma_jax.config import Rope
from tests import producers, tiny
from tests.producers import edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore:With no tokenizer")


def read(path):
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


@pytest.fixture
def demo(tmp_path):
    return shutil.copytree(producers.DEMO, tmp_path / "demo")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_has_the_tensors_and_settings_that_the_converter_gives(family, tmp_path):
    scalar = {"query_pre_attn_scalar": 16} if family in ("gemma2", "gemma3") else {}
    model = tiny.reference(family, **scalar)
    convert(producers.saved(model, tmp_path / "hf"), tmp_path / "ours.gguf")
    fields, tensors = read(tmp_path / "ours.gguf")
    their_fields, theirs = read(producers.write_gguf(model, tmp_path / "theirs.gguf"))
    assert tensors.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(tensors[name].data, tensor.data, rtol=1e-6)
    settings = {key: value for key, value in their_fields.items() if key.startswith(family)}
    assert settings.items() <= fields.items()


def test_transformers_runs_the_file_as_peft_runs_the_adapter(tmp_path):
    model = tiny.reference("llama", vocab_size=512, rope_parameters=None)
    producers.add_demo_tokenizer(producers.saved(model, tmp_path / "base"))
    wrapped = producers.adapted(model, tmp_path / "lora")
    convert(tmp_path / "base", tmp_path / "m.gguf", adapter=tmp_path / "lora")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    expected = tiny.reference_logits(wrapped, producers.IDS)
    tiny.assert_same_logits(tiny.reference_logits(loaded, producers.IDS), expected)


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_a_query_scale_that_llama_cpp_would_not_infer_goes_into_the_weights(family, tmp_path):
    model = tiny.reference(family)
    convert(producers.saved(model, tmp_path / "hf"), tmp_path / "m.gguf")
    assert open_checkpoint(tmp_path / "m.gguf").config.query_scalar == model.config.head_dim
    producers.assert_matches(model, tmp_path / "m.gguf")


def test_verify_takes_a_made_up_query_scale_but_not_a_dropped_one(reference, base, tmp_path):
    wrapped = producers.adapted(reference, tmp_path / "lora")
    convert(base, tmp_path / "m.gguf", adapter=tmp_path / "lora", quantize="q8_0")
    report = gj.verify(base, tmp_path / "m.gguf", adapter=tmp_path / "lora")
    assert report.sound and 0 < report.adapter["layers.0.mlp.up"]["lost"] < 0.5
    dropped = producers.write_gguf(wrapped.merge_and_unload(), tmp_path / "dropped.gguf")
    problems = gj.verify(base, dropped, adapter=tmp_path / "lora").problems
    assert "The configs differ in query_scalar: 12 against 16." in problems


@pytest.mark.parametrize(
    ("options", "matrix", "table"),
    [
        ({}, "F32", "F32"),
        ({"dtype": "float16"}, "F16", "F16"),
        ({"dtype": "bfloat16"}, "BF16", "BF16"),
        ({"quantize": "Q8_0"}, "Q8_0", "Q8_0"),
        ({"quantize": "int8"}, "Q8_0", "Q8_0"),
        ({"quantize": "q4_0"}, "Q4_0", "Q8_0"),
    ],
)
def test_each_type_has_the_gguf_packages_bytes(options, matrix, table, reference, base, tmp_path):
    convert(base, tmp_path / "m.gguf", **options)
    fields, tensors = read(tmp_path / "m.gguf")
    assert gguf.LlamaFileType(fields["general.file_type"]).name.endswith(f"_{matrix}")
    expected = {
        "blk.1.ffn_down.weight": (reference.model.layers[1].mlp.down_proj.weight, matrix),
        "token_embd.weight": (reference.model.embed_tokens.weight, table),
        "output_norm.weight": (reference.model.norm.weight + 1, "F32"),
    }
    for name, (weight, kind) in expected.items():
        assert tensors[name].tensor_type.name == kind
        stored = gguf.quantize(weight.detach().numpy(), gguf.GGMLQuantizationType[kind])
        assert tensors[name].data.tobytes() == stored.tobytes()


def test_auto_keeps_bfloat16_and_a_loaded_model_saves_the_same_file(tmp_path):
    convert("demo", tmp_path / "narrow", dtype="bfloat16")
    convert(tmp_path / "narrow", tmp_path / "converted.gguf")
    gj.load(tmp_path / "narrow", dtype="bfloat16").save(tmp_path / "saved.gguf")
    assert read(tmp_path / "saved.gguf")[1]["token_embd.weight"].tensor_type.name == "BF16"
    assert (tmp_path / "saved.gguf").read_bytes() == (tmp_path / "converted.gguf").read_bytes()


def test_rows_that_q4_0_cannot_hold_are_named_and_left_as_floats(tmp_path):
    producers.saved(tiny.reference("llama"), tmp_path / "hf")  # Its width is 48.
    with pytest.warns(UserWarning, match="multiple of 32 values, so embedding"):
        convert(tmp_path / "hf", tmp_path / "m.gguf", quantize="int4", dtype="float16")
    tensors = read(tmp_path / "m.gguf")[1]
    kinds = [tensors[f"blk.0.ffn_{name}.weight"].tensor_type.name for name in ("up", "down")]
    assert kinds == ["F16", "Q4_0"]


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "q8_0"}])
def test_a_value_that_float16_cannot_hold_is_refused(options, folder, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][50, 40] = 1e8

    edit_tensors(folder / "model.safetensors", enlarge)
    with pytest.raises(gj.GemmaJaxError, match=r"layers\.1\.mlp\.up_proj.*too large"):
        convert(folder, tmp_path / "m.gguf", **options)
    assert list(tmp_path.iterdir()) == [folder]


def test_an_update_that_q4_0_rounds_away_is_refused(reference, base, tmp_path):
    producers.adapted(reference, tmp_path / "lora", size=1e-3)
    with pytest.raises(gj.GemmaJaxError, match="Rounding to Q4_0 loses most"):
        convert(base, tmp_path / "m.gguf", adapter=tmp_path / "lora", quantize="q4_0")


@pytest.mark.parametrize(
    "change",
    [
        {"tied_head": False},
        {"attention_cap": None},
        {"layer_kinds": ("global", "local")},
        {"local_rope": Rope(500.0)},
        {"global_rope": Rope(1e4, 8.0, (1.0, 4.0, 32))},
        {"activation": "silu"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_llama_cpp_would_pass_over_is_refused_by_name(change, base, tmp_path):
    checkpoint = open_checkpoint(base)
    config = dataclasses.replace(checkpoint.config, **change)
    odd = dataclasses.replace(checkpoint, config=config)
    with pytest.raises(gj.GemmaJaxError, match=f"can't express.*{next(iter(change))}"):
        write_checkpoint(odd, tmp_path / "m.gguf", None, "auto")


@pytest.mark.parametrize("kinds", [("local", "local"), ("global", "global")])
def test_another_period_of_windows_is_recorded(kinds, base, tmp_path):
    checkpoint = open_checkpoint(base)
    config = dataclasses.replace(checkpoint.config, layer_kinds=kinds)
    write_checkpoint(dataclasses.replace(checkpoint, config=config), tmp_path / "m", "gguf", "auto")
    assert open_checkpoint(tmp_path / "m").config.layer_kinds == kinds


def test_the_template_and_every_stop_come_along(demo, tmp_path):
    edit_json(demo / "generation_config.json", eos_token_id=[1, 6, 300, 301])
    convert(demo, tmp_path / "m.gguf")
    fields = read(tmp_path / "m.gguf")[0]
    stops = [fields[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot", "eom")]
    assert stops == [1, 300, 301]  # llama.cpp knows token 6, <end_of_turn>, by its name.
    assert fields["tokenizer.ggml.eos_token_ids"] == [1, 6, 300, 301]
    settings = json.loads((demo / "tokenizer_config.json").read_text())
    assert fields["tokenizer.chat_template"] == settings["chat_template"]

    edit_json(demo / "generation_config.json", eos_token_id=[1, 300, 301, 302])
    with pytest.raises(gj.GemmaJaxError, match="room for 3 stop tokens"):
        convert(demo, tmp_path / "more.gguf")


def test_sampling_defaults_survive_each_format(demo, tmp_path):
    defaults = {"do_sample": True, "top_k": 64, "top_p": 0.95, "temperature": 0.7}
    edit_json(demo / "generation_config.json", **defaults)
    gj.load(demo).save(tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "m.gguf")
    assert read(tmp_path / "m.gguf")[0][gguf.Keys.General.SAMPLING_TOP_K] == 64
    convert(tmp_path / "m.gguf", tmp_path / "hf", format="hf")
    kept = transformers.GenerationConfig.from_pretrained(tmp_path / "hf").to_dict()
    assert (defaults | {"eos_token_id": [1, 6]}).items() <= kept.items()


def test_a_file_is_replaced_only_when_asked_and_never_by_its_own_conversion(base, tmp_path):
    path = tmp_path / "m.gguf"
    convert("demo", path)
    before = path.read_bytes()
    with pytest.raises(gj.GemmaJaxError, match="overwrite=True"):
        convert(base, path)
    with pytest.raises(gj.GemmaJaxError, match="holds what is being converted"):
        convert(path, path, overwrite=True)
    assert path.read_bytes() == before
    convert(base, path, overwrite=True)
    assert path.read_bytes() != before and list(tmp_path.iterdir()) == [path]


def test_reading_back_catches_a_wrong_byte(base, tmp_path, monkeypatch):
    def write_and_flip(self, path, blocks):
        stored = write(self, path, blocks)
        data = bytearray(path.read_bytes())
        data[-4] ^= 1
        path.write_bytes(data)
        return stored

    write = GgufWriter.write
    monkeypatch.setattr(GgufWriter, "write", write_and_flip)
    with pytest.raises(gj.GemmaJaxError, match="reads back differently"):
        convert(base, tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())
