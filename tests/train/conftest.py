import shutil

import pytest

import gemma_jax as gj
from gemma_jax.checkpoints.sources import DEMO
from tests import producers, tiny


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    """A tiny Gemma 2 with the demo's tokenizer."""
    folder = tmp_path_factory.mktemp("base")
    tiny.reference(vocab_size=512).save_pretrained(folder)
    for path in DEMO.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="session")
def base(base_folder):
    return gj.load(base_folder)


@pytest.fixture(scope="session")
def demo():
    return gj.load("demo")


@pytest.fixture(scope="session")
def shallow_folder(tmp_path_factory):
    """The demo's first layer alone. A gradient takes about a second a layer to compile."""
    folder = shutil.copytree(DEMO, tmp_path_factory.mktemp("shallow") / "model")
    producers.edit_json(folder / "config.json", num_hidden_layers=1)
    producers.edit_tensors(
        folder / "model.safetensors",
        lambda found: {k: v for k, v in found.items() if ".layers." not in k or ".layers.0." in k},
    )
    return folder


@pytest.fixture(scope="session")
def shallow(shallow_folder):
    return gj.load(shallow_folder)
