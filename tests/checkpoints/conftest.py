import shutil

import fsspec
import pytest

from gemma_jax.checkpoints import tensor
from tests import producers, tiny
from tests.fake_storage import FakeStorage


@pytest.fixture(autouse=True)
def small_blocks(request, monkeypatch):
    """Tiny tensors then span several blocks, whose edges fall inside heads and packed words."""
    if "real" not in request.node.name:
        monkeypatch.setattr(tensor, "BLOCK_VALUES", 1900)


@pytest.fixture(scope="session")
def reference():
    """Gemma 2. Tests must leave it as it is."""
    return tiny.reference()


@pytest.fixture(scope="session")
def base(reference, tmp_path_factory):
    return producers.saved(reference, tmp_path_factory.mktemp("base"))


@pytest.fixture
def folder(base, tmp_path):
    """A copy of `base` to alter."""
    return shutil.copytree(base, tmp_path / "model")


@pytest.fixture(autouse=True)
def storage(monkeypatch):
    """gs:// names lead here in every test, so that none can reach the real service."""
    fake = FakeStorage()
    monkeypatch.setattr(fsspec, "filesystem", fake.in_place_of(fsspec.filesystem))
    return fake
