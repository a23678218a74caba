import copy
import functools
import shutil
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.save import as_checkpoint
from tests import producers, tiny
from tests.producers import IDS, adapted, assert_matches, edit_json, edit_tensors, peft, values

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
EMBEDDING = {"target_modules": ["embed_tokens", "v_proj"]}
KINDS = {  # The settings, and whether the head is still the embedding afterwards.
    "lora": ({}, True),
    "rslora": ({"use_rslora": True}, True),
    "dora": ({"use_dora": True}, True),
    "patterns": (
        {
            "rank_pattern": {r"layers\.1\..*_proj": 2, "q_proj": 6, "proj": 9},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 30, "down_proj": 1},
        },
        True,
    ),
    "embedding": (EMBEDDING, False),
    "embedding dora": (EMBEDDING | {"use_dora": True}, False),
    "embedding kept tied": (EMBEDDING | {"ensure_weight_tying": True}, True),
    "head": ({"target_modules": ["lm_head"]}, False),
    "saved embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved embedding and head": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "saved norms": ({"modules_to_save": ["input_layernorm"]}, True),
    "tokens": ({"trainable_token_indices": [IDS[4], 255, IDS[0]]}, True),
    "tokens by module": ({"trainable_token_indices": {"embed_tokens": IDS[:2]}}, True),
}


@pytest.fixture(scope="module")
def trained(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return adapted(reference, folder), folder


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "lora")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_gives_pefts_logits(kind, reference, base, tmp_path):
    settings, tied = KINDS[kind]
    wrapped = adapted(reference, tmp_path, **settings)
    model = gj.load(base, adapter=tmp_path, dtype="float32")
    assert_matches(wrapped, model)
    assert model.config.tied_head == tied
    assert tiny.logit_error(producers.logits(model), tiny.reference_logits(reference, IDS)) > 0.01


def test_a_bin_adapter_merges(trained, base, tmp_path):
    trained[0].save_pretrained(tmp_path, safe_serialization=False, save_embedding_layers=False)
    assert not (tmp_path / WEIGHTS).exists()
    assert_matches(trained[0], base, adapter=tmp_path)


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model."])
def test_every_key_prefix_gives_the_same_merge(prefix, trained, base, lora):
    def rename(found):
        vision = (
            "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight"
        )
        renamed = {k.replace(".model.layers", f".{prefix}layers"): v for k, v in found.items()}
        return renamed | {vision: torch.ones(4, 8)}

    edit_tensors(lora / WEIGHTS, rename)
    assert_matches(trained[0], base, adapter=lora)


def test_an_adapters_folder_finds_its_base(trained, folder, lora):
    for name in (str(folder), folder.name):  # The second is relative to the adapter's parent.
        edit_json(lora / SETTINGS, base_model_name_or_path=name)
        assert_matches(trained[0], lora)
    for name, named in [
        (None, "names none"),
        ("/gone", "/gone.*option adapter"),
        (str(lora), "own base"),
    ]:
        edit_json(lora / SETTINGS, base_model_name_or_path=name)
        with pytest.raises(gj.GemmaJaxError, match=named):
            gj.load(lora)


def test_a_folder_with_a_model_and_an_adapter_is_refused_with_both_ways_to_load_it(
    reference, trained, folder, lora
):
    shutil.copytree(lora, folder, dirs_exist_ok=True)
    with pytest.raises(gj.GemmaJaxError, match=r"holds both.*model\.safetensors.*adapter="):
        gj.load(folder)
    assert_matches(reference, folder / "model.safetensors")
    assert_matches(trained[0], folder, adapter=folder)


def test_several_adapters_apply_in_order(trained, base, tmp_path):
    second = adapted(copy.deepcopy(trained[0]).merge_and_unload(), tmp_path, seed=2, use_dora=True)
    assert_matches(second, base, adapter=[trained[1], tmp_path])
    backwards = producers.logits(base, adapter=[tmp_path, trained[1]])
    assert tiny.logit_error(backwards, tiny.reference_logits(second, IDS)) > 1e-3


def test_bfloat16_rslora_of_rank_16_and_alpha_16_has_scale_4(reference, base, tmp_path):
    adapted(reference, tmp_path, r=16, lora_alpha=16, use_rslora=True)
    edit_tensors(tmp_path / WEIGHTS, lambda found: {k: v.bfloat16() for k, v in found.items()})
    found = safetensors.torch.load_file(tmp_path / WEIGHTS)
    a, b = (found[f"{QUERY}.lora_{part}.weight"].double() for part in "AB")
    expected = reference.model.layers[0].self_attn.q_proj.weight.data + 4 * b @ a
    merged = values(base, adapter=tmp_path)["layers.0.attention.query"]
    np.testing.assert_allclose(merged, expected, atol=1e-6)


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_an_untied_head_stays_untied_when_saved(format, reference, base, tmp_path):
    wrapped = adapted(reference, tmp_path / "lora", modules_to_save=["embed_tokens", "lm_head"])
    convert(base, tmp_path / "out", adapter=tmp_path / "lora", format=format)
    assert_matches(wrapped, tmp_path / "out")
    if format == "hf":
        load = transformers.AutoModelForCausalLM.from_pretrained
        assert_matches(load(tmp_path / "out", attn_implementation="eager"), tmp_path / "out")


@pytest.mark.parametrize("settings", [{}, EMBEDDING, {"trainable_token_indices": [256, 258]}])
def test_the_vocabulary_grows_and_the_tokenizer_comes_along(settings, reference, base, tmp_path):
    from tokenizers import Tokenizer, models

    grown = copy.deepcopy(reference)
    grown.resize_token_embeddings(259, mean_resizing=False)
    wrapped = adapted(grown, tmp_path, **settings)
    tokenizer = Tokenizer(models.BPE({chr(0x100 + i): i for i in range(256)}, []))
    tokenizer.add_special_tokens(["<a>", "<b>", "<c>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = gj.load(base, adapter=tmp_path, dtype="float32")
    assert_matches(wrapped, model)
    assert model.tokenizer.encode("<c>") == [258]

    edit_tensors(tmp_path / WEIGHTS, lambda t: {k: t[k] for k in t if "lora_" in k or "delta" in k})
    with pytest.raises(gj.GemmaJaxError, match=r"25[89].*256"):
        gj.load(base, adapter=tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: {k.replace("layers.1.", "layers.99."): v for k, v in t.items()}, "layers.99"),
        (lambda t: {}, "no tensors"),
        (lambda t: {k: v for k, v in t.items() if "layers.0." in k}, r"no tensors for layers\.1"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": torch.ones(4, 80)}, r"q_proj.*80\].*64\]"),
        (lambda t: t | {f"{QUERY}.lora_E": torch.ones(4)}, "unused.*lora_E"),
        (lambda t: t.pop(f"{QUERY}.lora_B.weight"), "incomplete.*q_proj"),
        (lambda t: t[f"{QUERY}.lora_B.weight"][5].fill_(torch.nan), "q_proj.*adapter.*NaN"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(change, named, base, lora):
    edit_tensors(lora / WEIGHTS, change)
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(base, adapter=lora)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa.*changes the base"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias"),
        ({"r": 8}, r"\[4, 64\].*\[8, 64\]"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"rank_pattern": {"(": 2}}, "malformed"),
    ],
)
def test_settings_that_we_cannot_honour_are_refused_by_name(fields, named, base, lora):
    edit_json(lora / SETTINGS, **fields)
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(base, adapter=lora)


def test_pissa_is_refused_until_peft_has_converted_it(reference, base, tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights="pissa", target_modules=["q_proj"])
    wrapped = peft.get_peft_model(copy.deepcopy(reference), config)
    options = {"save_embedding_layers": False}
    wrapped.save_pretrained(tmp_path / "start", **options)
    with pytest.raises(gj.GemmaJaxError, match="pissa"):
        open_checkpoint(base, adapter=tmp_path / "start")
    edit_json(tmp_path / "start" / SETTINGS, init_lora_weights=True)
    wrapped.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.data *= 1.5
    options["path_initial_model_for_weight_conversion"] = str(tmp_path / "start")
    wrapped.save_pretrained(tmp_path / "plain", **options)
    assert_matches(wrapped, base, adapter=tmp_path / "plain")


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_an_untrained_adapter_gets_a_warning(settings, reference, base, tmp_path):
    adapted(reference, tmp_path, size=0, **settings)
    with pytest.warns(UserWarning, match="changes nothing"):
        open_checkpoint(base, adapter=tmp_path)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, EMBEDDING])
def test_an_update_that_bfloat16_would_lose_is_loaded_whole(settings, reference, tmp_path):
    base = producers.saved(copy.deepcopy(reference).bfloat16(), tmp_path / "base")
    rounded = copy.deepcopy(reference).bfloat16().float()
    merged = adapted(rounded, tmp_path / "lora", size=1e-5, **settings)
    layer = merged.base_model.model.model.layers[0].self_attn.v_proj
    before = layer.weight.data.clone()
    layer.merge()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = gj.load(base, adapter=tmp_path / "lora", dtype="bfloat16")
    assert any("wider type" in str(each.message) for each in caught) == ("use_dora" in settings)
    assert model.params.final_norm.dtype == "bfloat16"
    held = as_checkpoint(model.config, model.params).tensors["layers.0.attention.value"].whole()
    update = (layer.weight.data - before).numpy()
    assert np.linalg.norm(held - before.numpy() - update) < 0.02 * np.linalg.norm(update)


@pytest.mark.parametrize("count", [1, 2])
def test_adapters_that_int4_would_lose_stay_unmerged_on_the_int4_base(count, trained, base):
    model = gj.load(base, adapter=[trained[1]] * count, quantize="int4")
    weight, plain = model.params.layers[0].mlp.up, gj.load(base, quantize="int4")
    np.testing.assert_array_equal(weight.base.codes, plain.params.layers[0].mlp.up.codes)
    update = trained[0].base_model.model.model.layers[0].mlp.up_proj.get_delta_weight("default")
    product = weight.scale * np.asarray(weight.b) @ np.asarray(weight.a)
    np.testing.assert_allclose(product, count * update.detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("size", "format", "refused", "named", "holding"),
    [
        (0.02, "orbax", {"quantize": "int4"}, "quantize='int8'", {"quantize": "int8"}),
        (0.02, "gguf", {"quantize": "q4_0"}, "quantize='q8_0'", {"quantize": "q8_0"}),
        (1e-5, "hf", {"dtype": "bfloat16"}, "dtype='float32'", {"dtype": "float32"}),
    ],
)
def test_an_export_that_would_lose_the_update_names_a_type_that_holds_it(
    size, format, refused, named, holding, reference, base, tmp_path
):
    lora, out = tmp_path / "lora", tmp_path / "out"
    adapted(reference, lora, size=size)
    for export in (
        functools.partial(convert, base, adapter=lora),
        gj.load(base, adapter=lora).save,
        gj.load(base).with_adapter(lora).save,
    ):
        with pytest.raises(gj.GemmaJaxError, match=f"loses most.*{named}"):
            export(out, format=format, **refused)
        assert not out.exists()
    convert(base, out, adapter=lora, format=format, **holding)
    assert gj.verify(base, out, adapter=lora).adapter["layers.0.mlp.up"]["lost"] < 0.5


@pytest.mark.parametrize("format", ["orbax", "hf", "gguf"])
def test_an_export_names_its_adapters_without_their_paths(format, trained, base, tmp_path):
    lora = shutil.copytree(trained[1], tmp_path / "secret-client" / "french")
    convert(base, tmp_path / "old")
    earlier = {"adapter": "/home/secret-client/german", "base": "unquantised"}  # As 0.2.0 wrote it.
    edit_json(tmp_path / "old" / "gemma_jax.json", history=[earlier])
    out = tmp_path / "shared" / "model"
    convert(tmp_path / "old", out, adapter=lora, format=format)
    written = b"".join(path.read_bytes() for path in out.parent.rglob("*") if path.is_file())
    assert b"secret-client" not in written and tmp_path.name.encode() not in written
    if format != "gguf":
        assert [each["adapter"] for each in open_checkpoint(out).history] == ["german", "french"]


def test_gemma_3s_embedding_from_a_peft_that_missed_its_scale_is_refused(tmp_path):
    model = tiny.reference("gemma3")
    adapted(model, tmp_path / "lora", **EMBEDDING)
    edit_json(tmp_path / "lora" / SETTINGS, peft_version=...)
    with pytest.raises(gj.GemmaJaxError, match=r"before 0\.18"):
        open_checkpoint(producers.saved(model, tmp_path / "base"), adapter=tmp_path / "lora")
