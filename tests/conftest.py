import os

# Set before JAX loads. Tests of meshes start their own processes, with simulated devices.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Keep the command's compiled programs out of the user's own cache."""
    os.environ["GEMMA_JAX_CACHE"] = str(tmp_path_factory.mktemp("compiled"))
