"""Real shapes with few layers, through the TPU's and the GPU's compilers. See docs/kernels.md."""

import json
import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.gpu_compile import install_compiler

ON_X86_LINUX = (sys.platform, platform.machine()) == ("linux", "x86_64")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ON_X86_LINUX, reason="They need x86 Linux")]

TPU_CASES = {
    "batch": "gemma2-2b,bfloat16,bfloat16,v5e-1,8",
    "int8": "gemma2-9b,int8,bfloat16,v5e-1,1",
    "int4": "gemma2-27b,int4,bfloat16,v6e-1,1",
    "slice": "gemma2-27b,bfloat16,bfloat16,v5e-8,1",
}
GPU_CASES = {
    "h100": "gemma2-9b,bfloat16,bfloat16,h100,1",
    "l4 int4": "gemma2-9b,int4,bfloat16,l4,16",
    "t4": "gemma2-9b,int8,bfloat16,t4,1",
    "experts": "gemma4-26b-a4b,int8,bfloat16,h100,1",
}
# With one layer, and scoring too.
MEMORY_CASES = {
    "many rows": "gemma2-2b,auto,auto,t4,auto,512",
    "one row on two cards": "gemma2-2b,bfloat16,bfloat16,t4-2,1",
    "int4 on two cards": "gemma2-2b,int4,bfloat16,l4-2,4,512",
    "no kernels": "gemma3-4b,auto,auto,l4,1,131072,xla",
}
TPU_PARTS = {"tpu heads": "attention,512,int8,v5e-8,1"}
GPU_PARTS = {
    "gpu heads": "attention,512,int8,l4,16",  # Of the cards with kernels, it has least room.
    "filters": "sampling,gemma2-9b,samples+top_k+top_p,h100,64",
}


def compiled_by(module, cases, *flags):
    offline = ["unshare", "-rn"]  # Where the system allows it, a compiler gets no network at all.
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        offline = []
    script = [sys.executable, "-m", f"benchmarks.{module}", "--json", *flags]
    output = subprocess.check_output(
        [*offline, *script, *cases.values()],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""},
    )
    return dict(zip(cases, json.loads(output), strict=True))


@pytest.fixture(scope="module")
def for_tpus():
    if not Path(sys.prefix, "tpu-compiler/libtpu").exists() and not find_spec("libtpu"):
        pytest.skip("The TPU's compiler, libtpu, isn't installed")
    return compiled_by("tpu_compile", TPU_CASES | TPU_PARTS, "--layers=2")


@pytest.fixture(scope="module")
def for_gpus():
    install_compiler()
    return compiled_by("gpu_compile", GPU_CASES | GPU_PARTS, "--layers=2", "--no-scoring")


@pytest.fixture(scope="module")
def with_scoring():
    install_compiler()
    return compiled_by("gpu_compile", MEMORY_CASES, "--layers=1")


@pytest.fixture
def row(request, case):
    compiler = "for_tpus" if case in TPU_CASES | TPU_PARTS else "for_gpus"
    return request.getfixturevalue(compiler)[case]


@pytest.mark.parametrize("case", TPU_CASES | GPU_CASES)
def test_decoding_updates_the_cache_in_place_with_few_temporaries_and_no_wait(row):
    assert (row["cache_in_place"], row["cache_copies"], row["host_waits"]) == (True, 0, 0)
    # Layers reuse one another's temporaries, so the share is that of the whole model.
    assert row["temporary_share"] < 0.02


@pytest.mark.parametrize("case", GPU_CASES)
def test_a_gpu_writes_out_no_matrix_in_16_bits(row):
    assert row["temporary_bytes"] < 2 * 14336 * 3584


@pytest.mark.parametrize("case", TPU_CASES | GPU_CASES)
def test_attention_uses_the_kernels_and_plan_is_within_3_percent(row, case):
    assert (row["kernels"] >= 2 and row["prefill_kernels"] >= 1) == (case != "t4")
    assert row["planned"] == pytest.approx(row["peak"], rel=0.03)


@pytest.mark.parametrize("case", MEMORY_CASES)
def test_no_program_copies_a_table_and_plan_covers_them_all(with_scoring, case):
    row = with_scoring[case]
    assert row["table_copies"] == 0
    assert row["largest_gather"] <= row["batch"] * 262_144  # The logits.
    assert row["peak"] <= row["planned"] <= 1.05 * row["peak"]


@pytest.mark.parametrize("case", ["tpu heads", "gpu heads"])
def test_the_kernels_compile_for_heads_of_512_and_an_int8_cache(row):
    assert (row["kernels"], row["prefill_kernels"], row["cache_copies"]) == (1, 1, 0)


def test_a_gpu_reads_experts_by_slices_in_decoding_and_by_its_kernel_in_prefill(for_gpus):
    row = for_gpus["experts"]
    assert row["readers"] and set(row["readers"]) <= {"gather", "dynamic-slice"}
    assert row["temporary_bytes"] < 8 * 1408 * 2816  # Not even the chosen ones are copied.
    assert row["prefill_kernels"] == 1 + 2


def test_filtering_64_rows_moves_under_an_eighth_of_the_weights_bytes(for_gpus):
    passes = 16 * 4 * 64 * 256_000  # Neither search can do without its 8.
    assert for_gpus["filters"]["bytes"] > passes
    assert for_gpus["filters"]["share"] < 1 / 8


def test_tensor_parallel_decoding_has_two_all_reduces_a_layer_and_gathers_only_logits(for_tpus):
    row = for_tpus["slice"]
    assert row["all_reduces"] == 2 * 2 + 1  # And one for the embedding.
    assert row["largest_gather"] <= 256_000
