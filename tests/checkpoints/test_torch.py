import copy
import json
import os

import pytest
import torch

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from gemma_jax.checkpoints.shapes import config_for, shapes_of
from tests import producers, tiny
from tests.producers import assert_matches, gemma_pytorch_state


def test_sharded_bin_files_load(reference, tmp_path):
    reference.config.save_pretrained(tmp_path)
    state = reference.state_dict()
    files = {key: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, key in enumerate(state)}
    for name in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == name}, tmp_path / name)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    torch.save({"learning_rate": 1e-4}, tmp_path / "training_args.bin")
    assert_matches(reference, tmp_path)


def test_parameters_that_are_views_of_a_storage_load(reference, base, tmp_path):
    def view(weight):  # Transposed, and at an offset.
        padded = torch.cat([weight.t(), weight.t()]).contiguous()
        return torch.nn.Parameter(padded[len(padded) // 2 :].t())

    state = {f"_orig_mod.{key}": view(weight) for key, weight in reference.state_dict().items()}
    assert not state["_orig_mod.lm_head.weight"].is_contiguous()
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "named-wrongly.gguf")
    assert_matches(reference, tmp_path / "named-wrongly.gguf", config=base / "config.json")


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gemma", torch.float16), ("gemma2", torch.bfloat16), ("gemma3", torch.float32)],
)
def test_gemma_pytorch_checkpoints_load(family, dtype, tmp_path):
    model = tiny.reference(family)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype).float()
    state = gemma_pytorch_state(copy.deepcopy(model).to(dtype))
    torch.save({"model_state_dict": state}, tmp_path / "model.ckpt")
    assert_matches(model, tmp_path, config=tiny.pair(family)[1].config)


def test_gemma_pytorchs_int8_loads_and_can_keep_its_codes(base, tmp_path):
    model = tiny.reference()
    state = gemma_pytorch_state(model, int8=True)
    for weight in model.parameters():
        if weight.ndim == 2:
            scales = weight.data.abs().amax(1, keepdim=True) / 127
            weight.data = (weight.data / scales).round() * scales
    torch.save({"model_state_dict": state}, tmp_path / "quant.ckpt")
    assert_matches(model, tmp_path, config=base)
    kept = gj.load(tmp_path, config=base, quantize="int8").params.layers[1].attention.value.codes
    assert kept.tolist() == state["model.layers.1.self_attn.qkv_proj.weight"][-32:].tolist()


def test_the_real_shapes_of_a_release_give_its_config(tmp_path):
    preset = gj.ModelConfig.preset("gemma3-270m")
    shape = {
        "hidden_size": 640,
        "intermediate_size": 2048,
        "head_dim": 256,
        "num_attention_heads": 4,
    }
    state = gemma_pytorch_state(tiny.reference("gemma3", num_key_value_heads=1, **shape))
    for key in [key for key in state if ".layers.0." in key]:  # They share storage on disk.
        state |= {key.replace(".0.", f".{index}."): state[key] for index in range(18)}
    torch.save({"model_state_dict": state}, tmp_path / "model.pt")
    assert read_config(tmp_path).to_dict() == preset.to_dict() | {"vocab_size": tiny.VOCAB}
    with pytest.raises(gj.GemmaJaxError, match=r"width is 640, not 1152.*fits is gemma3-270m"):
        gj.load(tmp_path, config="gemma3-1b")


@pytest.mark.parametrize(
    ("name", "scalar"), [("gemma2-9b", 256), ("gemma2-27b", 144), ("gemma3-27b", 168)]
)
def test_shapes_alone_give_the_query_scalar(name, scalar):
    shapes = shapes_of(gj.ModelConfig.preset(name))
    assert config_for(shapes, 256128, None).query_scalar == scalar


def test_unreleased_shapes_need_a_config(tmp_path):
    model = tiny.reference("gemma")
    torch.save({"model_state_dict": gemma_pytorch_state(model)}, tmp_path / "fused.ckpt")
    with pytest.raises(gj.GemmaJaxError, match=r"no config.*option config"):
        gj.load(tmp_path / "fused.ckpt")
    model.config.save_pretrained(tmp_path / "settings")
    assert_matches(model, tmp_path / "fused.ckpt", config=tmp_path / "settings" / "config.json")


def test_shapes_that_several_llamas_share_need_a_config():
    with pytest.raises(gj.GemmaJaxError, match=r"another RoPE.*option config"):
        config_for(shapes_of(gj.ModelConfig.preset("llama3.1-8b")), 32000, None)


def test_a_pickle_runs_no_code(reference, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": reference.state_dict(), "x": MakesAFolder()}, tmp_path / "model.pt")
    with pytest.raises(gj.GemmaJaxError, match=r"mkdir.*Nothing was run"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_other_things_that_torch_saves_are_refused(reference, tmp_path):
    path = tmp_path / "model.pt"
    torch.save(reference.state_dict(), path, _use_new_zipfile_serialization=False)
    with pytest.raises(gj.GemmaJaxError, match=r"before 1\.6"):
        gj.load(path)
    torch.save(producers.adapted(reference, tmp_path / "lora").state_dict(), path)
    with pytest.raises(gj.GemmaJaxError, match="never merged"):
        gj.load(path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(gj.GemmaJaxError, match="not a Gemma or Llama"):
        gj.load(path)
