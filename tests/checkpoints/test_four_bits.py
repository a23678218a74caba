"""Weights that are on a 4-bit grid already lose nothing to int4 or Q4_0."""

import shutil
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax.checkpoints.gguf.file import quantize_q4_0
from gemma_jax.checkpoints.tensor import dense
from gemma_jax.checkpoints.tensor_names import hf_module
from gemma_jax.model.params import named_tensors
from gemma_jax.ops.quantize import quantize
from tests import producers, tiny

Q4_0 = gguf.GGMLQuantizationType.Q4_0
PACKED = Path(__file__).parent / "written" / "compressed-tensors"
UP = "model.layers.0.mlp.up_proj.weight"
ORDINARY = np.random.default_rng(0).normal(0, 0.02, (64, 256)).astype(np.float32)
ROUNDINGS = {
    "int4": lambda rows: dense(quantize(rows, "int4", np.float32)),
    "q4_0": lambda rows: gguf.dequantize(quantize_q4_0(rows), Q4_0),
}


def on_grid(weight, top=7, group=32):
    """With each group's largest magnitude at the code `top`, and then stored in bfloat16."""
    groups = weight.reshape(len(weight), -1, group)
    scales = np.abs(groups).max(-1, keepdims=True) / top
    values = np.clip(np.rint(groups / scales), -8, 7) * scales
    return values.reshape(weight.shape).astype(jnp.bfloat16).astype(np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def q4_0_bytes(path):
    return {t.name: t.data for t in gguf.GGUFReader(path).tensors if t.tensor_type == Q4_0}


def as_q4_0(name, array):
    """Codes and scales at random, so that no rule for choosing a scale would give them back."""
    if array.ndim == 2 and name.startswith("blk."):
        rng = np.random.default_rng(array.size)
        blocks = rng.integers(0, 256, (array.size // 32, 18), np.uint8)
        blocks[:, :2] = rng.normal(0, 0.02, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        blocks[0, 2:] = 0x99
        return blocks.reshape(len(array), -1), Q4_0
    return None


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("group", [32, 128, 256])
@pytest.mark.parametrize("top", [1, 2, 3, 4, 5, 6, 7, 7.5, 8])
def test_weights_on_any_symmetric_grid_come_back_within_half_a_percent(rounding, group, top):
    weight = on_grid(ORDINARY, top, group)
    weight[0], weight[1, :32] = 0, 0
    assert error(ROUNDINGS[rounding](weight), weight) < 0.005


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_grid_is_found_in_groups_that_have_no_code_of_one(rounding):
    codes = np.random.default_rng(0).choice([-7, -5, -2, 0, 3, 6], ORDINARY.shape)
    weight = (codes * 0.0123).astype(np.float32)
    assert error(ROUNDINGS[rounding](weight), weight) < 0.005


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_row_or_a_group_off_the_grid_spoils_no_other(rounding):
    weight = on_grid(ORDINARY)
    weight[3], weight[5, :32] = ORDINARY[3], ORDINARY[5, :32]
    found = ROUNDINGS[rounding](weight)
    np.testing.assert_array_equal(found[3], ROUNDINGS[rounding](ORDINARY)[3])
    assert error(found[5, :32], weight[5, :32]) < 0.12
    assert error(found[5, 32:], weight[5, 32:]) < 0.005
    assert error(found[6:], weight[6:]) < 0.005


@pytest.mark.parametrize("columns", [2, 4, 8, 32, 256])
def test_ordinary_weights_are_rounded_as_they_were_without_the_search(columns):
    rows = ORDINARY.reshape(-1, columns)
    legacy = dense(quantize(rows, "int4", np.float32, search=False))
    np.testing.assert_array_equal(ROUNDINGS["int4"](rows), legacy)


@pytest.mark.parametrize("output", ["int4", "m.gguf"])
def test_a_qat_checkpoint_converts_within_half_a_percent(output, folder, tmp_path):
    def snap(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[key] = torch.tensor(on_grid(tensors[key].numpy()))

    producers.edit_tensors(folder / "model.safetensors", snap)
    producers.edit_json(folder / "config.json", query_pre_attn_scalar=16)  # As GGUF has it.
    gj.convert(folder, tmp_path / output, quantize="int4")
    expected, found = producers.values(folder), producers.values(tmp_path / output)
    assert max(error(found[name], expected[name]) for name in found if "mlp." in name) < 0.005


@pytest.mark.parametrize("family", ["gemma2", "llama"])  # GGUF permutes the rows of Llama's.
def test_a_q4_0_files_codes_and_scales_are_kept_at_load_and_through_each_format(family, tmp_path):
    model = tiny.reference(family, hidden_size=64, num_attention_heads=8)
    source = producers.write_gguf(model, tmp_path / "m.gguf", encode=as_q4_0)
    expected = producers.values(source)  # From the gguf package's own dequantisation.
    gj.convert(source, tmp_path / "int4", quantize="int4")
    for loaded in (gj.load(source, quantize="int4"), gj.load(tmp_path / "int4")):
        for name, weight in named_tensors(loaded.params).items():
            if name.startswith("layers.") and "norm" not in name:
                assert weight.scales.dtype == np.float16
                np.testing.assert_array_equal(dense(weight), expected[name])
    loaded.save(tmp_path / "back.gguf", quantize="q4_0")
    assert len(q4_0_bytes(source)) == 14
    np.testing.assert_equal(q4_0_bytes(tmp_path / "back.gguf"), q4_0_bytes(source))


def test_a_model_with_q4_0s_scales_runs_and_verifies(reference, tmp_path):
    source = producers.write_gguf(reference, tmp_path / "m.gguf", encode=as_q4_0)
    model = gj.load(source, quantize="int4", dtype="float32")
    model.save(tmp_path / "hf", format="hf")
    tiny.assert_same_logits(producers.logits(model), producers.logits(tmp_path / "hf"))
    assert gj.verify(source, model).problems == []


def test_a_q4_0_scale_that_is_not_finite_is_refused_and_nothing_is_written(reference, tmp_path):
    def damaged(name, array):
        if stored := as_q4_0(name, array):
            stored[0][5, 18:20] = 0xFF
        return stored

    source = producers.write_gguf(reference, tmp_path / "m.gguf", encode=damaged)
    for output in ("int4", "out.gguf"):
        with pytest.raises(gj.GemmaJaxError, match=r"blk\.0\..* in m\.gguf holds NaN.*row 5"):
            gj.convert(source, tmp_path / output, quantize="int4")
    assert list(tmp_path.iterdir()) == [source]


def test_gptqs_longer_groups_go_into_q4_0_unchanged(tmp_path):
    model = tiny.reference(query_pre_attn_scalar=16)
    state = producers.gptq_state(model, group=64)
    source = producers.gptq_folder(model, tmp_path / "gptq", state, group_size=64)
    gj.convert(source, tmp_path / "m.gguf", quantize="q4_0")
    expected, found = producers.values(source), producers.values(tmp_path / "m.gguf")
    for name in ("layers.0.mlp.down", "layers.1.attention.query"):
        np.testing.assert_array_equal(found[name], expected[name])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheme", ["symmetric", "asymmetric"])
def test_compressed_tensors_own_file_loads_with_its_codes_kept(scheme, tmp_path):
    expected = np.load(PACKED / scheme / "weights.npz")
    gj.convert(PACKED / scheme, tmp_path / "int4", quantize="int4")
    assert len(expected) == 7
    for source, mode in [
        (PACKED / scheme, None),
        (PACKED / scheme, "int4"),
        (tmp_path / "int4", None),
    ]:
        model = gj.load(source, quantize=mode, dtype="float32")
        weights = {hf_module(model.config, n): w for n, w in named_tensors(model.params).items()}
        for name in expected:  # The library multiplies in bfloat16.
            found = np.asarray(dense(weights[name])).astype(jnp.bfloat16).astype(np.float32)
            np.testing.assert_array_equal(found, expected[name])


def test_verify_compares_compressed_tensors_with_its_export(tmp_path):
    gj.convert(PACKED / "symmetric", tmp_path / "hf", format="hf")
    assert "quantization_config" not in (tmp_path / "hf" / "config.json").read_text()
    assert gj.verify(PACKED / "symmetric", tmp_path / "hf").problems == []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"pack-quantized"', '"float-quantized"', "format to 'float-quantized'"),
        ('"num_bits": 4', '"num_bits": 8', "num_bits to 8"),
        ('"type": "int"', '"type": "float"', "type to 'float'"),
        ('"input_activations": null', '"input_activations": {"num_bits": 8}', "input_activations"),
        ('"kv_cache_scheme": null', '"kv_cache_scheme": {"num_bits": 8}', "kv_cache_scheme"),
        ('"transform_config": {}', '"transform_config": {"config_groups": 1}', "transform_config"),
        ('"sparsity_config": {}', '"sparsity_config": {"format": "sparse-24"}', "sparse-24"),
        ('"group_size": 32', '"group_size": 16', r"weight_scale in model\.safetensors"),
        ('"symmetric": true', '"symmetric": false', "has no weight_zero_point"),
        ('"config_groups"', '"comment"', r"config\.json sets comment to"),
        ('"quantization_config"', '"comment"', "no config.json beside it describes"),
    ],
)
def test_other_compressed_tensors_settings_are_refused_by_name(old, new, named, tmp_path):
    config = shutil.copytree(PACKED / "symmetric", tmp_path / "model") / "config.json"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(config.parent)


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("scale", None, "has no weight_scale"),
        ("scale", lambda scales: scales[:-1], r"up_proj\.weight_scale.*damaged"),
        ("scale", lambda scales: scales / 0, r"up_proj\.weight_packed.*NaN"),
        ("packed", lambda words: words[:, :-1], r"up_proj\.weight_packed.*damaged"),
        ("shape", lambda shape: shape * 0, r"up_proj\.weight_packed.*damaged"),
        ("g_idx", lambda _: torch.zeros(64, dtype=torch.int32), "weight_g_idx"),
    ],
)
def test_damaged_compressed_tensors_are_named_and_nothing_is_written(part, change, named, tmp_path):
    def damage(tensors):
        old = tensors.pop(f"{UP}_{part}", None)
        if change:
            tensors[f"{UP}_{part}"] = change(old)

    folder = shutil.copytree(PACKED / "symmetric", tmp_path / "model")
    producers.edit_tensors(folder / "model.safetensors", damage)
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.convert(folder, tmp_path / "int4", quantize="int4")
    assert list(tmp_path.iterdir()) == [folder]
