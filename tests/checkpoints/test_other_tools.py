"""What trainers, wrappers and publishers save is read rightly, or called what it is."""

import argparse
import json
import pathlib
import shutil
import zipfile

import gguf
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import producers, tiny
from tests.producers import edit_json, edit_tensors, values

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "error:The adapter")

WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def trained(reference, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    producers.adapted(reference, folder, alpha_pattern={r"0\.mlp\.up_proj": 50})
    edit_json(folder / SETTINGS, base_model_name_or_path=str(base))
    return folder


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "lora")


def refused(named, source, **options):
    with pytest.raises(gj.GemmaJaxError, match=named) as caught:
        open_checkpoint(source, **options)
    assert "damaged" not in str(caught.value)


def test_a_compiled_and_wrapped_model_loads(base, tmp_path):
    model = tiny.reference()
    model.model.layers[0] = checkpoint_wrapper(torch.compile(model.model.layers[0]))
    state = dict(torch.nn.DataParallel(model).named_parameters())
    assert "module.model.layers.0._checkpoint_wrapped_module._orig_mod.mlp.up_proj.weight" in state
    torch.save(state, tmp_path / "model.pt")
    np.testing.assert_equal(values(tmp_path, config=base), values(base))


def test_an_adapter_with_wrapped_names_keeps_its_patterns(trained, lora):
    def wrap(key):
        return "_orig_mod." + key.replace(".mlp.", "._fsdp_wrapped_module.mlp.")

    edit_tensors(lora / WEIGHTS, lambda found: {wrap(key): t for key, t in found.items()})
    np.testing.assert_equal(values(lora), values(trained))


def test_a_trainers_checkpoint_loads_without_its_bookkeeping(reference, base, tmp_path):
    saved = {
        "state_dict": {f"llm.{key}": value for key, value in reference.state_dict().items()},
        "hyper_parameters": argparse.Namespace(folder=pathlib.Path("runs"), dtype=torch.bfloat16),
        "callbacks": {"best": np.float32(0.5), "seen": {1, 2}, "shape": torch.Size([2])},
        "random_state": np.random.RandomState(0).get_state(),
        "optimizer_states": [torch.optim.AdamW(reference.parameters()).state_dict()],
    }
    torch.save(saved, tmp_path / "epoch=1-step=5.ckpt")
    np.testing.assert_equal(values(tmp_path, config=base), values(base))


def test_two_models_in_one_file_are_refused(folder):
    edit_tensors(
        folder / "model.safetensors", lambda t: t | {f"module.{UP}.weight": -t[f"{UP}.weight"]}
    )
    refused("same weight, with different values", folder)


@pytest.mark.parametrize("name", ["pytorch_model_fsdp.bin", "pytorch_model.bin"])
def test_a_trainers_copy_beside_an_adapter_is_not_a_model(name, base, trained, lora):
    shutil.copy(base / "config.json", lora)
    (lora / "global_step5").mkdir()
    torch.save(producers.safetensors.torch.load_file(lora / WEIGHTS), lora / name)
    np.testing.assert_equal(values(lora), values(trained))


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_pytorchs_distributed_checkpoint_is_named(reference, tmp_path):
    folder = tmp_path / "pytorch_model_fsdp_0"
    torch.distributed.checkpoint.save(reference.state_dict(), checkpoint_id=folder, no_dist=True)
    for source in (tmp_path, folder, folder / "__0_0.distcp"):
        refused("FSDP.*merge-weights", source)


@pytest.mark.parametrize("shape", [(0,), (12,)])
def test_shards_that_were_never_gathered_are_named(shape, folder, base, lora):
    edit_tensors(folder / "model.safetensors", lambda t: t | {f"{UP}.weight": torch.ones(shape)})
    refused("ZeRO-3 or FSDP without gathering", folder)
    edit_tensors(lora / WEIGHTS, lambda t: {key: torch.ones(shape) for key in t})
    refused("ZeRO-3 or FSDP without gathering", base, adapter=lora)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ("latest zero_to_fp32.py", "DeepSpeed"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "DeepSpeed"),
        ("model_world_size_2_rank_0.pt model_world_size_2_rank_1.pt", "verl"),
        ("hf_model_0001_0.pt hf_model_0002_0.pt recipe_state.pt", "torchtune"),
        ("consolidated.00.pth params.json", "Meta"),
        ("lit_model.pth", "LitGPT"),
        ("model.weights.h5 metadata.json", "Keras.*export_to_transformers"),
        ("flax_model.msgpack", "Flax"),
        ("model.onnx model.onnx_data", "ONNX"),
        ("gemma3-1b-it-int4.task gemma3.litertlm", "LiteRT"),
        ("openvino_model.bin openvino_model.xml openvino_tokenizer.bin", "OpenVINO"),
        ("params_shard_0.bin params_shard_1.bin", "MLC"),
        ("qmodel.pt", "HQQ"),
        ("gemma-3-4b.mmproj-f16.gguf", "mmproj"),
        ("imatrix.dat", "imatrix"),
        ("adapter_model.safetensors", "no adapter_config.json"),
    ],
)
def test_a_folder_is_known_by_its_files(files, named, base, tmp_path):
    shutil.copy(base / "config.json", tmp_path)
    for name in files.split():
        (tmp_path / name).write_bytes(b"\1" * 64)
    refused(named, tmp_path)


@pytest.mark.parametrize(
    ("start", "named"),
    [(b"\x1c\0\0\0TFL3", "LiteRT"), (b"\x89HDF\r\n\x1a\n", "HDF5"), (b"tjgg\3", "GGML")],
)
def test_a_file_is_known_by_its_start(start, named, tmp_path):
    (tmp_path / "model.bin").write_bytes(start + bytes(64))
    refused(named, tmp_path)


def test_a_keras_archive_is_not_taken_for_pytorchs(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.weights.h5", "")
    refused("Keras", tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("key", "named"),
    [
        (f"{UP}.biases", "MLX"),
        (f"{UP}.weight_scale_inv", "FP8"),
        (f"{UP}.q_weight", "EXL2"),
        (f"{UP}.W_q", "HQQ"),
        (f"{UP}._weight_qdata", "torchao"),
        ("score.weight", "reward model"),
        ("v_head.summary.weight", "reward model"),
        ("_fsdp_wrapped_module._flat_param", "FSDP"),
        ("tok_embeddings.weight", "torchtune"),
    ],
)
def test_a_checkpoint_is_known_by_its_tensors(key, named, folder):
    edit_tensors(folder / "model.safetensors", lambda found: found | {key: torch.ones(2, 2)})
    refused(named, folder)


def test_fp8_and_unlabelled_awq_are_named(folder):
    path, small = folder / "model.safetensors", torch.float8_e4m3fn
    edit_tensors(path, lambda found: {key: value.to(small) for key, value in found.items()})
    refused("FP8", folder)
    torch.save({f"{UP}.weight": torch.ones(2, 2).to(small)}, folder / "fp8.pt")
    refused("FP8", folder / "fp8.pt")
    packed = {"qweight": (64, 12), "qzeros": (2, 12), "scales": (2, 96)}
    edit_tensors(path, lambda _: {f"{UP}.{k}": torch.ones(s).int() for k, s in packed.items()})
    refused("AWQ", folder)


def test_mlx_is_known_by_its_configs(folder, base, lora):
    settings = {"group_size": 64, "bits": 4, "mode": "mxfp4"}
    edit_json(folder / "config.json", quantization=settings, quantization_config=settings)
    refused("MLX.*--dequantize", folder)
    (lora / SETTINGS).write_text(json.dumps({"lora_parameters": {"rank": 2}}))
    refused(r"mlx_lm\.fuse", base, adapter=lora)
    refused(r"mlx_lm\.fuse", lora)


@pytest.mark.parametrize(
    ("architecture", "kind", "named"),
    [
        ("gemma2", "adapter", "LoRA.*llama-export-lora"),
        ("clip", "model", "mmproj"),
        ("", "imatrix", "importance matrix"),
    ],
)
def test_a_gguf_file_that_is_no_model_is_named(architecture, kind, named, base, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", architecture)
    writer.add_type(kind)
    writer.add_tensor("blk.0.attn_q.weight.part", np.ones((2, 64), np.float32))
    producers.finish_gguf(writer)
    refused(named, tmp_path / "a.gguf")
    refused(named, base, adapter=tmp_path / "a.gguf")
    refused(named, base, adapter=tmp_path)


def test_a_gguf_vocabulary_serves_as_a_tokenizer_but_not_as_a_model(base, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "a"])
    writer.add_token_scores([0.0] * 4)
    writer.add_token_types([2, 3, 3, 1])
    producers.finish_gguf(writer)
    assert open_checkpoint(base, tokenizer=tmp_path / "v.gguf").tokenizer.token_id("a") == 3
    refused("only a vocabulary", tmp_path / "v.gguf")


def test_a_split_gguf_loads_by_its_folder_or_any_part(tmp_path):
    whole = producers.write_gguf(tiny.reference("gemma"), tmp_path / "whole.gguf")
    parts = producers.split_gguf(whole, tmp_path / "parts")
    (tmp_path / "parts" / "m.mmproj-f16.gguf").write_text("unwanted")
    assert len(parts) == 3
    for source in (tmp_path / "parts", *parts):
        np.testing.assert_equal(values(source), values(whole))
    parts[0].unlink()
    refused("Put m-00001-of-00003.gguf beside it", tmp_path / "parts")
