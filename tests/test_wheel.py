import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

CHECK = """
import sys, gemma_jax as gj
from gemma_jax.cli.main import main
assert gj.__file__.startswith(sys.argv[1]), gj.__file__
assert gj.ModelConfig.preset("gemma2-9b").num_layers == 42
sys.exit(main(["generate", "one two three", "--max-new-tokens", "3"]))
"""


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout_without_torch(tmp_path):
    builder = WheelBuilder(str(Path(__file__).parent.parent))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert sum(file.stat().st_size for file in site.glob("gemma_jax/demo/*")) < 3e6
    for forbidden in ("torch", "transformers"):
        (site / f"{forbidden}.py").write_text("raise ImportError")
    done = subprocess.run(
        [sys.executable, "-c", CHECK, site],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(" four five six\n")
    assert "demo" in done.stderr
