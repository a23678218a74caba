"""Exports of multimodal models, against transformers and peft on an image and on audio."""

import copy
import functools
import json
import shutil
import warnings

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers

import gemma_jax as gj
from gemma_jax.checkpoints import tensor
from gemma_jax.checkpoints.hf import write
from gemma_jax.cli.main import main
from tests import embedders, producers, tiny
from tests.checkpoints.test_sources import hub  # noqa: F401
from tests.producers import adapted, edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("error::gemma_jax.GemmaJaxWarning", "ignore:::peft")

IMAGE, AUDIO, VIDEO = 250, 251, 252
PROCESSOR = {
    "preprocessor_config.json": b'{"image_seq_length": 4}',
    "processor_config.json": b'{"processor_class": "Gemma3Processor"}',
}
WEIGHTS, LORA = "model.safetensors", "adapter_model.safetensors"
DESIGNS = ("gemma3", "gemma4-e2b", "gemma4-e4b", "gemma4-dense", "gemma4-experts", "unified")


@functools.cache
def multimodal(design):
    """Tests must leave it as it is. The small Gemma 4s hear too, as their releases do."""
    torch.manual_seed(0)
    ids = {"image_token_id": IMAGE, "audio_token_id": AUDIO, "video_token_id": VIDEO}
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    if design == "gemma3":
        config = transformers.Gemma3Config(
            text_config=tiny.config_fields(design, vocab_size=512),
            vision_config=tower | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
            mm_tokens_per_image=4,
            image_token_index=IMAGE,
        )
    elif design == "unified":
        text = {k: v for k, v in tiny.config_fields("gemma4-dense").items() if "per_layer" not in k}
        vision = {"patch_size": 2, "pooling_kernel_size": 1, "mm_posemb_size": 4}
        vision |= {"mm_embed_dim": 8, "output_proj_dims": 8}
        config = transformers.Gemma4UnifiedConfig(
            text_config=text, vision_config=vision, audio_config={"audio_embed_dim": 8}, **ids
        )
    else:
        is_small = design in ("gemma4-e2b", "gemma4-e4b")
        vision = tower | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 4}
        vision |= {"patch_size": 2, "pooling_kernel_size": 2}
        vision |= {"use_clipped_linears": is_small, "standardize": not is_small}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        audio |= {"subsampling_conv_channels": [8, 4], "output_proj_dims": 8}
        config = transformers.Gemma4Config(
            text_config=tiny.config_fields(design),
            vision_config=vision,
            audio_config=audio if is_small else None,
            **ids,
        )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for name, weight in model.state_dict().items():
        if name.endswith(("input_min", "input_max")):  # The outputs' bounds stay infinite.
            weight.fill_(2.0 if name.endswith("max") else -2.0)
        elif weight.ndim:
            noise = 0.15 * torch.randn(weight.shape)
            weight.copy_(1 + noise if weight.ndim == 1 else noise)
    return model.eval()


def saved(design, folder, **options):
    multimodal(design).save_pretrained(folder, **options)
    for name, data in PROCESSOR.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def source(tmp_path):
    return saved("gemma3", tmp_path / "source")


@torch.no_grad()
def logits_on_media(model):
    generator, config = torch.Generator().manual_seed(1), model.config
    ids = [2, 7, *[IMAGE] * 4, 9, 11]
    if config.model_type == "gemma3":
        inputs = {"pixel_values": torch.rand(1, 3, 8, 8, generator=generator)}
    else:
        side = torch.arange(2 if config.model_type == "gemma4_unified" else 4)  # A tower pools.
        inputs = {"pixel_values": torch.rand(1, len(side) ** 2, 12, generator=generator)}
        inputs["image_position_ids"] = torch.cartesian_prod(side, side).flip(1)[None]
    if getattr(config, "audio_config", None):
        frames = 2 if config.model_type == "gemma4_unified" else 8  # The tower keeps one in four.
        inputs["input_features"] = torch.rand(1, frames, 8, generator=generator)
        inputs["input_features_mask"] = torch.ones(1, frames, dtype=torch.bool)
        ids += [AUDIO, AUDIO, 13]
    kinds = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
    inputs[kinds] = (torch.tensor([ids]) == IMAGE).long()
    return model(input_ids=torch.tensor([ids]), **inputs).logits[0].float().numpy()


def assert_exported(folder, expected):
    """It loads whole in the source's own class, and computes what `expected` does."""
    expected = expected.merge_and_unload() if isinstance(expected, peft.PeftModel) else expected
    assert json.loads((folder / "config.json").read_text())["architectures"] == [
        type(expected).__name__
    ]
    again, report = type(expected).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    tiny.assert_same_logits(logits_on_media(again), logits_on_media(expected))
    assert {name: (folder / name).read_bytes() for name in PROCESSOR} == PROCESSOR


def export(source, output, **options):
    gj.convert(source, output, **{"format": "hf", "progress": False} | options)
    return output


@pytest.mark.parametrize("design", DESIGNS)
def test_a_merge_equals_pefts_on_an_image(design, tmp_path):
    source, base = saved(design, tmp_path / "source"), multimodal(design)
    theirs = adapted(base, tmp_path / "lora")
    assert tiny.logit_error(logits_on_media(base), logits_on_media(theirs)) > 0.01
    out = export(source, tmp_path / "out", adapter=tmp_path / "lora")
    assert_exported(out, theirs)
    stored = [safetensors.torch.load_file(each / WEIGHTS) for each in (source, out)]
    assert {k: v.shape for k, v in stored[0].items()} == {k: v.shape for k, v in stored[1].items()}


RECIPES = {
    "towers alone": {"target_modules": ["fc1", "out_proj"]},
    "DoRA": {"target_modules": ["q_proj", "patch_embedding"], "use_dora": True},
    "a convolution and a table": {"target_modules": ["patch_embedding", "position_embedding"]},
    "ranks": {"target_modules": ["q_proj", "fc1"], "rank_pattern": {"fc1": 2}, "use_rslora": True},
    "biases": {"target_modules": ["q_proj"], "bias": "lora_only"},
    "a copy": {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]},
    "an untied head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loaded_model_saves_an_adapters_changes_to_the_towers(recipe, source, tmp_path):
    base = multimodal("gemma3")
    theirs = adapted(base, tmp_path / "lora", **RECIPES[recipe])
    expected = logits_on_media(theirs)
    tuned = gj.load(source, dtype="float32").with_adapter(tmp_path / "lora")
    tuned.save(tmp_path / "again", "peft")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "again")
    tiny.assert_same_logits(logits_on_media(again), expected)
    tuned.save(tmp_path / "out", "hf")
    assert_exported(tmp_path / "out", theirs)


def test_a_fine_tune_keeps_the_towers_and_the_lora_that_was_on_them(source, tmp_path):
    producers.add_demo_tokenizer(source)
    base = multimodal("gemma3")
    adapted(base, tmp_path / "lora", target_modules=["q_proj"])
    model = gj.load(source, dtype="float32").with_adapter(tmp_path / "lora")
    shutil.rmtree(tmp_path / "lora")
    options = {"steps": 1, "batch_size": 1, "learning_rate": 0.05, "format": "hf"}
    run = gj.finetune(model, [{"text": "one, two, three"}], output=tmp_path / "run", **options)
    run.model.save(tmp_path / "trained", "peft")
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "trained")
    assert any(p.any() for n, p in theirs.named_parameters() if "vision" in n and "lora_B" in n)
    assert_exported(tmp_path / "run", theirs)


def test_the_releases_keys_are_kept_across_shards(source, tmp_path, monkeypatch):
    def as_released(found):
        plain = {key.replace(".vision_model.", "."): value for key, value in found.items()}
        return {k.replace("vision_tower.", "vision_tower.vision_model."): plain[k] for k in plain}

    edit_tensors(source / WEIGHTS, as_released)
    theirs = adapted(multimodal("gemma3"), tmp_path / "lora")
    monkeypatch.setattr(write, "SHARD_BYTES", 5000)
    out = export(source, tmp_path / "out", adapter=tmp_path / "lora")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == safetensors.torch.load_file(source / WEIGHTS).keys()
    assert_exported(out, theirs)


def test_bfloat16_towers_keep_their_bits_and_a_lost_update_is_refused(tmp_path):
    model, source = copy.deepcopy(multimodal("gemma3")).bfloat16(), tmp_path / "source"
    model.save_pretrained(source)
    out = export(source, tmp_path / "out")
    stored = [safetensors.torch.load_file(each / WEIGHTS) for each in (source, out)]
    torch.testing.assert_close(*stored, rtol=0, atol=0)
    adapted(model, tmp_path / "lora", size=1e-5, target_modules=["fc1"])
    with pytest.raises(gj.GemmaJaxError, match=r"loses most of the adapter's update.*fc1"):
        export(source, tmp_path / "lost", adapter=tmp_path / "lora", dtype="bfloat16")


@pytest.mark.filterwarnings("ignore:::bitsandbytes")
def test_quantised_towers_are_written_as_floats(source, tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    expected = copy.deepcopy(multimodal("gemma3"))
    with torch.compiler.set_stance("force_eager"):
        model = type(expected).from_pretrained(
            source, quantization_config=settings, dtype=torch.float32, device_map="cpu"
        )
        model.save_pretrained(source)
        for name, weight in model.named_parameters():
            if state := getattr(weight, "quant_state", None):
                # Its AVX-512 kernel is only right for rows of whole blocks.
                shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
                expected.get_parameter(name).data = dequantize_4bit(weight, state).reshape(shape)
    assert_exported(export(source, tmp_path / "out"), expected)


def test_an_embedding_model_keeps_its_towers_too(tmp_path):
    config = transformers.EmbeddingGemma2Config(
        text_config=embedders.reference().config.text_config,
        vision_config=multimodal("gemma4-dense").config.vision_config,
    )
    model = tiny.fill_like_gemma4(transformers.AutoModel.from_config(config))
    out = export(producers.saved(model, tmp_path / "source"), tmp_path / "out")
    again = transformers.AutoModel.from_pretrained(out)
    assert type(again) is type(model)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        states = [each(torch.tensor([producers.IDS])).last_hidden_state for each in (again, model)]
    tiny.assert_same_logits(*(each.numpy() for each in states))


def test_a_tower_is_never_held_whole(source, tmp_path, monkeypatch):
    def counted(path, offset, count, dtype):
        counts.append(count)
        return read_values(path, offset, count, dtype)

    large, counts, read_values = torch.ones(100, 20, 30), [], tensor.read_values
    edit_tensors(source / WEIGHTS, lambda found: found | {tower_weight(found): large})
    monkeypatch.setattr(tensor, "read_values", counted)
    export(source, tmp_path / "out")
    assert sum(counts) > 2 * large.numel()  # Written, and read back.
    assert max(counts) < 2 * tensor.BLOCK_VALUES


def test_text_only_writes_the_text_model_and_replaces_the_processor(source, tmp_path):
    out = export(source, tmp_path / "out")
    flags = ["--format", "hf", "--text-only", "--overwrite"]
    assert not main(["convert", str(source), str(out), *flags])
    again = transformers.AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager")
    assert type(again) is transformers.Gemma3ForCausalLM
    assert not any((out / name).exists() for name in PROCESSOR)
    logits = [tiny.reference_logits(each, [2, 7, 9]) for each in (again, multimodal("gemma3"))]
    tiny.assert_same_logits(*logits)


@pytest.mark.parametrize("format", ["orbax", "gguf"])
def test_a_format_that_cannot_hold_towers_says_so_unless_told(format, source, tmp_path):
    producers.add_demo_tokenizer(source)
    with warnings.catch_warnings(record=True, action="always") as caught:
        export(source, tmp_path / "first", format=format)
        export(source, tmp_path / "second", format=format, text_only=True)
    (message,) = [str(each.message) for each in caught if "towers" in str(each.message)]
    assert message.startswith(f"The {format} format can't hold")


def tower_weight(found):
    return next(key for key in found if "fc1.weight" in key)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("nan", r"fc1\.weight in model\.safetensors holds NaN"),
        ("processor", r"preprocessor_config\.json is not valid JSON"),
        ("half an adapter", r"lora has no tensors for .*fc2"),
        ("another tower", r"lora has tensors for .*layers\.9"),
    ],
)
def test_damage_is_named_and_leaves_nothing(damage, named, source, tmp_path):
    lora = tmp_path / "lora"
    adapted(multimodal("gemma3"), lora, target_modules=["q_proj", "fc2", "out_proj"])
    if damage == "nan":
        edit_tensors(source / WEIGHTS, lambda found: found[tower_weight(found)].fill_(torch.nan))
    elif damage == "processor":
        (source / "preprocessor_config.json").write_text('{"size": ')
    elif damage == "half an adapter":
        edit_tensors(lora / LORA, lambda t: {k: v for k, v in t.items() if "fc2" not in k})
    else:
        edit_tensors(lora / LORA, lambda t: {k.replace("0.mlp", "9.mlp"): t[k] for k in t})
    with pytest.raises(gj.GemmaJaxError, match=named):
        export(source, tmp_path / "out", adapter=lora)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lora", "source"]
    export(source, tmp_path / "out", adapter=lora, text_only=True)


def test_towers_are_never_taken_from_a_source_that_has_changed(source, tmp_path):
    model = gj.load(source)
    edit_tensors(source / WEIGHTS, lambda found: found[tower_weight(found)].zero_())
    with pytest.raises(gj.GemmaJaxError, match=r"model\.safetensors has been changed.*text_only"):
        model.save(tmp_path / "out", "hf")
    model.save(tmp_path / "out", "hf", text_only=True)


def test_a_hub_models_towers_are_fetched_only_for_an_export(hub, tmp_path, monkeypatch):  # noqa: F811
    source = saved("gemma3", hub.root / "pictures", max_shard_size="2KB")
    shards = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    text = {file for key, file in shards.items() if "language_model" in key}
    unneeded = set(shards.values()) - text | PROCESSOR.keys()
    assert len(unneeded) > len(PROCESSOR)
    model = gj.load("owner/pictures")
    export("owner/pictures", tmp_path / "text", text_only=True)
    assert not hub.sent & unneeded
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(gj.GemmaJaxError, match="text_only"):
            model.save(tmp_path / "out", "hf")
    model.save(tmp_path / "out", "hf")
    assert_exported(tmp_path / "out", multimodal("gemma3"))


def test_verify_compares_the_towers(tmp_path):
    source, lora = saved("gemma4-e4b", tmp_path / "source"), tmp_path / "lora"
    adapted(multimodal("gemma4-e4b"), lora, target_modules=["input_proj"])

    def findings(other):
        report = gj.verify(source, other, adapter=lora)
        return " ".join(report.problems), " ".join(report.warnings)

    out = export(source, tmp_path / "out", adapter=lora)
    assert not findings(out)[0]
    assert "update is missing" in findings(source)[0]
    problems, notes = findings(export(source, tmp_path / "text", text_only=True))
    assert not problems
    assert "is text only" in notes

    def damage(found):
        next(found[key] for key in found if key.endswith("output_max")).fill_(1.0)
        del found[next(key for key in found if "embed_audio" in key)]

    edit_tensors(out / WEIGHTS, damage)
    edit_json(out / "config.json", image_token_id=3)
    for name in PROCESSOR:
        (out / name).unlink()
    problems = findings(out)[0]
    for named in ("output_max differs", "embed_audio", "image_token_id", "processor's files"):
        assert named in problems
    edit_tensors(out / WEIGHTS, lambda t: t[next(k for k in t if "input_proj" in k)].div_(0))
    assert "holds NaN or infinity" in findings(out)[0]
