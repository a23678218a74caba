"""Gemma 4 as GGUF, against files that the gguf package writes under its own names and keys."""

import dataclasses
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints import tensor
from gemma_jax.checkpoints.checkpoint import config_differences
from gemma_jax.checkpoints.gguf.file import read_gguf_file
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.save import write_checkpoint
from gemma_jax.text.gguf import tokenizer_from_gguf
from gemma_jax.text.tokenizer import load_tokenizer
from tests import gemma4_text, producers, tiny
from tests.checkpoints.test_gguf_out import read
from tests.gemma4_text import CONTROLS, PIECES
from tests.text.test_gguf_vocabulary import CODE, metadata

pytestmark = pytest.mark.filterwarnings("ignore:With no tokenizer", "error:The GGUF file")

KINDS = gguf.GGMLQuantizationType
SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>')
_SCALES = {"router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}


def write_gguf(model, path, change=lambda writer, tensors: None):
    """With the keys and tensors that llama.cpp's converter gives."""
    config, layers = model.config, model.model.layers
    is_local = [kind == "sliding_attention" for kind in config.layer_types]
    writer = gguf.GGUFWriter(path, "gemma4")
    writer.add_block_count(len(layers))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    kv_heads = [config.num_attention_heads // x.self_attn.num_key_value_groups for x in layers]
    writer.add_head_count_kv(kv_heads if len(set(kv_heads)) > 1 else kv_heads[0])
    widths = [layer.mlp.intermediate_size for layer in layers]
    writer.add_feed_forward_length(widths if len(set(widths)) > 1 else widths[0])
    for add in ("add_key_length", "add_value_length", "add_rope_dimension_count"):
        getattr(writer, add)(32)
        getattr(writer, f"{add}_swa")(16)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(is_local)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    if config.enable_moe_block:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(layers))
    tensors = {"rope_freqs.weight": np.float32([1] * 4 + [1e30] * 12)}
    for key, weight in model.state_dict().items():
        if scale := next((name for end, name in _SCALES.items() if key.endswith(end)), None):
            tensors[f"blk.{key.split('.')[2]}.{scale}"] = weight.numpy()
        elif key != "lm_head.weight":
            tensors[names.get_name(key.removesuffix(".weight")) + ".weight"] = weight.numpy()
    change(writer, tensors)
    for name, array in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(array))
    producers.finish_gguf(writer)
    return path


def assert_same_model(path, folder):
    assert not config_differences(open_checkpoint(path).config, open_checkpoint(folder).config)
    np.testing.assert_equal(producers.values(path), producers.values(folder))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """With every part, a tokenizer and a template."""
    model = gemma4_text.reference()
    folder = gemma4_text.add_tokenizer(producers.saved(model, tmp_path_factory.mktemp("whole")))
    producers.edit_json(folder / "generation_config.json", suppress_tokens=[16, 380])
    return model, folder


@pytest.mark.parametrize("family", tiny.GEMMA4)
def test_each_architecture_is_read_and_written_as_the_converter_has_it(family, tmp_path):
    model = tiny.reference(family)
    folder = producers.saved(model, tmp_path / "hf")
    assert_same_model(write_gguf(model, tmp_path / "theirs.gguf"), folder)
    convert(folder, tmp_path / "ours.gguf")
    (fields, tensors), (their_fields, theirs) = (
        read(tmp_path / f"{name}.gguf") for name in ("ours", "theirs")
    )
    assert tensors.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_array_equal(tensors[name].data, expected.data, strict=True)
    keys = {key: value for key, value in their_fields.items() if key.startswith("gemma4")}
    assert keys.items() <= fields.items()


def test_other_layouts_of_the_tensors_give_the_same_model(whole, tmp_path, monkeypatch):
    def change(writer, tensors):
        gate, up = np.split(tensors.pop("blk.1.ffn_gate_up_exps.weight"), 2, axis=1)
        tensors |= {"blk.1.ffn_gate_exps.weight": gate, "blk.1.ffn_up_exps.weight": up}
        parts = [tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"]
        tensors["blk.0.attn_qkv.weight"] = np.concatenate(parts)
        tensors |= {"blk.2.attn_k.weight": parts[1], "blk.2.attn_v.weight": parts[2]}
        tensors["blk.3.attn_k_norm.weight"] = np.ones(32, np.float32)

    monkeypatch.setattr(tensor, "BLOCK_VALUES", 3000)  # Blocks end inside an expert.
    model, folder = whole
    assert_same_model(write_gguf(model, tmp_path / "m.gguf", change), folder)


def test_q4_0_experts_keep_their_codes_when_gate_and_up_are_stored_apart(whole, tmp_path):
    def change(writer, tensors):
        halves = np.split(tensors.pop("blk.1.ffn_gate_up_exps.weight"), 2, axis=1)
        for name, half in zip(("gate", "up"), halves, strict=True):
            stored = gguf.quantize(half, KINDS.Q4_0)
            writer.add_tensor(f"blk.1.ffn_{name}_exps.weight", stored, raw_dtype=KINDS.Q4_0)

    path = write_gguf(whole[0], tmp_path / "m.gguf", change)
    kept = gj.load(path, quantize="int4").params.layers[1].experts.gate_and_up
    np.testing.assert_array_equal(kept.dense(), gj.load(path).params.layers[1].experts.gate_and_up)


def test_quantised_experts_have_the_packages_bytes_and_routers_stay_exact(whole, tmp_path):
    model, folder = whole
    convert(folder, tmp_path / "m.gguf", quantize="q4_0", dtype="float16")
    tensors = read(tmp_path / "m.gguf")[1]
    expected = gguf.quantize(model.model.layers[1].experts.down_proj.detach().numpy(), KINDS.Q4_0)
    np.testing.assert_array_equal(tensors["blk.1.ffn_down_exps.weight"].data, expected, strict=True)
    for name in ("ffn_gate_inp.weight", "ffn_gate_inp.scale", "layer_output_scale.weight"):
        assert tensors[f"blk.1.{name}"].tensor_type == KINDS.F32
    found = producers.values(tmp_path / "m.gguf")["layers.1.experts.down"]
    np.testing.assert_array_equal(found.ravel(), gguf.dequantize(expected, KINDS.Q4_0).ravel())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w, t: w.add_head_count_kv([2, 1, 4, 1]), "head_count_kv.*differs by layer"),
        (lambda w, t: w.add_sliding_window_pattern([True]), "an entry for each layer"),
        (lambda w, t: w.add_rope_dimension_count_swa(8), "only part of each head"),
        (lambda w, t: t["rope_freqs.weight"].put(4, 2), "isn't Gemma 4's RoPE"),
        (lambda w, t: t.pop("rope_freqs.weight"), "lacks rope_freqs"),
    ],
)
def test_settings_that_no_gemma_4_has_are_refused(change, named, whole, tmp_path):
    with pytest.raises(gj.GemmaJaxError, match=named):
        open_checkpoint(write_gguf(whole[0], tmp_path / "m.gguf", change))


def test_keys_that_llama_cpp_would_take_from_another_layer_are_refused(whole, tmp_path):
    checkpoint = open_checkpoint(whole[1])
    kinds = ("global", "local", "local", "global")
    config = dataclasses.replace(checkpoint.config, layer_kinds=kinds)
    with pytest.raises(gj.GemmaJaxError, match=r"can't express.*shared_layers"):
        write_checkpoint(
            dataclasses.replace(checkpoint, config=config), tmp_path / "m", "gguf", "auto"
        )


def test_the_last_rows_of_a_table_past_two_billion_values_are_found(tmp_path):
    path, shape = tmp_path / "sparse.gguf", (262144, 35 * 256)
    writer = gguf.GGUFWriter(path, "gemma4")
    writer.add_tensor_info("table", shape, np.dtype(np.float16), 2 * shape[0] * shape[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    last = np.linspace(-1, 1, shape[1], dtype=np.float16)
    with path.open("r+b") as file:
        size = path.stat().st_size
        file.seek(size + -size % 32 + (shape[0] - 1) * last.nbytes)
        file.write(last)
    table = read_gguf_file(path)[1]["table"]
    rows = table.read(list(table.blocks())[-1])
    assert rows.size < 3e6 and not rows[:-1].any()
    np.testing.assert_array_equal(rows[-1], last)


def test_the_vocabulary_goes_out_and_comes_back_by_its_merges(whole, tmp_path):
    convert(whole[1], tmp_path / "m.gguf")
    fields = read(tmp_path / "m.gguf")[0]
    assert fields["tokenizer.ggml.model"] == "gemma4"
    types = dict(zip(PIECES, fields["tokenizer.ggml.token_type"], strict=False))
    assert {types[name] for name in SHOWN} == {gguf.TokenType.USER_DEFINED}
    assert types["<|turn>"] == gguf.TokenType.CONTROL
    assert fields["tokenizer.ggml.suppress_tokens"] == [16, 380]

    convert(tmp_path / "m.gguf", tmp_path / "hf", format="hf")
    theirs, text = gemma4_text.library(), f"abc{CODE}<|channel>"
    for checkpoint in map(open_checkpoint, (tmp_path / "m.gguf", tmp_path / "hf")):
        ours = checkpoint.tokenizer
        assert ours.encode_prompt(text) == [ours.bos_id, *theirs.encode(text).ids]
        assert list(map(ours.piece, ours.encode("abc"))) == ["ab", "c"]
        assert ours.decode(ours.encode(text)) == text
        assert not ours.control_ids & set(ours.encode_literal("".join(CONTROLS)))
        assert ours.control_ids == set(range(len(CONTROLS)))
        assert set(map(ours.piece, checkpoint.stop_ids)) == {"<eos>", "<turn|>", "<|tool_response>"}
        assert checkpoint.suppressed_ids == (16, 380)


@pytest.mark.slow
def test_the_real_vocabulary_gives_its_own_librarys_ids():
    folder = Path(snapshot_download("google/embeddinggemma-2", allow_patterns=["tokenizer*"]))
    description = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = sorted(description["model"]["vocab"], key=description["model"]["vocab"].get)
    added = {token["content"] for token in description["added_tokens"]}
    fields = metadata(
        model="gemma4",
        tokens=tokens,
        token_type=[4 if name in SHOWN else 3 if name in added else 1 for name in tokens],
        merges=list(map(" ".join, description["model"]["merges"])),
        bos_token_id=2,
        add_bos_token=False,  # As the first files had it.
    )
    ours = tokenizer_from_gguf(fields)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    @settings(max_examples=50)
    @given(st.text(max_size=40))
    def agrees(text):
        text += CODE + "<|tool_call>"
        assert ours.encode_prompt(text) == [2, *theirs.encode(text, add_special_tokens=False).ids]

    agrees()
    assert ours.control_ids == {token["id"] for token in description["added_tokens"]}


def test_gemma_4s_markers_are_controls_in_a_lone_tokenizer_model(tmp_path):
    from tests.text.conftest import GEMMA_STYLE, train

    train(tmp_path, **GEMMA_STYLE | {"user_defined_symbols": ["<|turn>", "<|channel>"]})
    ours = load_tokenizer(tmp_path)
    assert {ours.token_id("<|turn>"), ours.token_id("<|channel>")} <= ours.control_ids
