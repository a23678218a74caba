"""Fuzzing: a damaged file gives a GemmaJaxError, or still reads, in bounded memory."""

import contextlib
import json
import pickle
import tracemalloc
import zipfile

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints import tensor
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.stream import convert_rows
from tests import producers, tiny

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = 120
ODD_VALUES = [None, True, -1, 0, 10**12, 1.5, float("nan"), "", "x", [], [[]], [-1], {}, {"a": 1}]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tensor, "BLOCK_VALUES", 1 << 16)


@pytest.fixture(scope="module")
def small():
    return tiny.reference(num_hidden_layers=1)


def refused(source, **options):
    try:
        checkpoint = open_checkpoint(source, **options)
        for name, each in checkpoint.tensors.items():
            for rows in each.blocks():
                convert_rows(checkpoint, name, rows, tensor.FLOAT32, None)
    except gj.GemmaJaxError:
        return True
    return False


@contextlib.contextmanager
def bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def mutations(data, region=slice(None)):
    rng = np.random.default_rng(0)
    for at in rng.choice(range(len(data))[region], ROUNDS).tolist():
        patch = [rng.bytes(1), rng.bytes(4), b"\xff\xff\xff\x7f", b"\0", b"9"][rng.integers(5)]
        yield data[:at] + patch + data[at + len(patch) :]


def fuzz(file, variants, source, **options):
    assert not refused(source, **options)
    original, count = file.read_bytes(), 0
    with bounded_memory():
        for variant in variants:
            file.write_bytes(variant)
            count += refused(source, **options)
        for end in np.linspace(0, len(original) - 40, 8, dtype=int):
            file.write_bytes(original[:end])
            assert refused(source, **options)
    assert count > 10


def odd_fields(file, inside=lambda fields: fields):
    text = file.read_text()
    for key in inside(json.loads(text)):
        for value in ODD_VALUES[len(key) % 3 :: 3]:
            fields = json.loads(text)
            inside(fields)[key] = value
            yield json.dumps(fields).encode()


def test_gguf(small, tmp_path):
    file = producers.write_gguf(small, tmp_path / "model.gguf")
    fuzz(file, mutations(file.read_bytes(), slice(1400)), file)


def test_safetensors_with_gptq(tmp_path):
    model = tiny.reference(num_hidden_layers=1)
    file = producers.gptq_folder(model, tmp_path, producers.gptq_state(model)) / "model.safetensors"
    fuzz(file, mutations(file.read_bytes(), slice(3500)), tmp_path)


@pytest.fixture
def ckpt(small, tmp_path):
    small.config.save_pretrained(tmp_path)
    torch.save({"model_state_dict": producers.gemma_pytorch_state(small, True)}, tmp_path / "m.pt")
    return tmp_path / "m.pt"


def with_pickle(file, data):
    """The archive around another pickle, with checksums that fit it."""
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(file.with_suffix(".zip"), "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name.endswith("data.pkl") else old.read(name))
    return file.with_suffix(".zip").read_bytes()


def test_the_directory_of_a_torch_file(ckpt):
    fuzz(ckpt, mutations(ckpt.read_bytes(), slice(-1500, None)), ckpt)


def test_the_pickle_of_a_torch_file(ckpt):
    with zipfile.ZipFile(ckpt) as archive:
        pickles = list(mutations(archive.read("m/data.pkl")))
    pickles += [pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f" + pickle.STOP]
    pickles += [pickle.BYTEARRAY8 + (1 << 33).to_bytes(8, "little") + pickle.STOP]
    fuzz(ckpt, [with_pickle(ckpt, data) for data in pickles], ckpt)


def test_the_state_of_a_bitsandbytes_weight(small, tmp_path):
    name, file = "model.layers.0.mlp.up_proj.weight", tmp_path / "model.safetensors"
    codes, state = bnb.quantize_4bit(small.get_parameter(name).data, compress_statistics=True)
    parts = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    producers.saved(small, tmp_path)
    producers.edit_tensors(file, lambda found: found | parts | {name: codes})
    data = file.read_bytes()
    start = data.index(b'{"quant_type"')
    fuzz(file, mutations(data, slice(start, data.index(b"}", start))), tmp_path)


def test_every_field_of_a_config(small, tmp_path):
    file = producers.saved(small, tmp_path) / "config.json"
    fuzz(file, list(odd_fields(file)), tmp_path)


def test_every_field_of_an_adapters_config(small, tmp_path):
    producers.adapted(
        small, tmp_path / "lora", trainable_token_indices=[3], target_modules=["q_proj"]
    )
    base, file = (
        producers.saved(small, tmp_path / "base"),
        tmp_path / "lora" / "adapter_config.json",
    )
    fuzz(file, list(odd_fields(file)), base, adapter=file.parent)


def test_our_own_format(small, tmp_path):
    out = tmp_path / "out"
    convert(producers.saved(small, tmp_path / "hf"), out, quantize="int4")
    for file in sorted(out.glob("params/embedding.*/**/*")) + [out / "params" / "_METADATA"]:  # noqa: RUF005
        if file.is_file():
            original = file.read_bytes()
            file.write_bytes(original[:50] + bytes([original[50] ^ 1]) + original[51:])
            assert refused(out) or file.name == "_METADATA"
            file.unlink()
            assert refused(out)
            file.write_bytes(original)
    file = out / "gemma_jax.json"
    fuzz(file, [*odd_fields(file), *odd_fields(file, lambda fields: fields["config"])], out)
