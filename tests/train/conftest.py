import shutil

import pytest

import gemma_jax as gj
from gemma_jax.checkpoints.sources import DEMO
from tests import tiny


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
