"""Real shapes with two layers, through the real TPU compiler. docs/devices.md has all layers."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="libtpu is for x86 Linux"
)

CASES = {
    "batch": "gemma2-2b,bfloat16,bfloat16,v5e-1,8",
    "int8": "gemma2-9b,int8,bfloat16,v5e-1,1",
    "int4": "gemma2-27b,int4,bfloat16,v6e-1,1",
    "slice": "gemma2-27b,bfloat16,bfloat16,v5e-8,1",
}


@pytest.fixture(scope="module")
def compiled():
    offline = ["unshare", "-rn"]  # Where the system allows it, libtpu gets no network at all.
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        offline = []
    script = [sys.executable, "-m", "benchmarks.tpu_compile", "--json", "--layers", "2"]
    root = Path(__file__).parents[2]
    lines = subprocess.check_output([*offline, *script, *CASES.values()], cwd=root).splitlines()
    return dict(zip(CASES, map(json.loads, lines), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_decoding_updates_the_cache_in_place_with_few_temporaries(compiled, case):
    row = compiled[case]
    assert row["cache_in_place"]
    # Layers reuse one another's temporaries, so the bound is that of the whole model.
    assert row["decode_temporary"] < 0.02 * row["weights_and_cache_of_all_layers"]


@pytest.mark.parametrize("case", CASES)
def test_prefill_uses_a_kernel_and_plan_is_within_a_tenth(compiled, case):
    row = compiled[case]
    assert row["kernels"] >= 1
    assert row["planned"] == pytest.approx(row["peak"], rel=0.1)


def test_tensor_parallel_decoding_has_two_all_reduces_a_layer_and_gathers_only_logits(compiled):
    row = compiled["slice"]
    assert row["all_reduces"] == 2 * 2 + 1  # And one for the embedding.
    assert row["largest_gather"] <= 256_000
