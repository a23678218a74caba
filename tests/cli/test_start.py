import contextlib
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy

import gemma_jax as gj
from gemma_jax.api import load, precompile
from gemma_jax.engine import runner

PROMPT = ("generate", "one, two, three,", "--model", "demo", "--max-new-tokens", 4)


@contextlib.contextmanager
def compiled_by_thread():
    """The names of the programs that are compiled on this thread, and on others."""
    here, elsewhere = [], []

    def listen(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            names = here if threading.current_thread() is threading.main_thread() else elsewhere
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    runner.compiled.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield here, elsewhere
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    "argv",
    [
        PROMPT,
        (*PROMPT, "--quantize", "int4", "--mesh", "data=1,model=2"),
        (*PROMPT, "--json", "--num-return", 3, "--temperature", 1, "--top-logprobs", 2),
        ("generate", "", "--model", "demo", "--max-new-tokens", 4),
        ("chat", "--model", "demo", "--max-new-tokens", 4),
    ],
    ids=["plain", "int4 on a mesh", "samples", "no prefill", "chat"],
)
def test_just_the_programs_that_the_call_runs_are_compiled_ahead(cli, argv, monkeypatch):
    with compiled_by_thread() as (here, ahead):
        assert cli(*argv, stdin=b"Count to four.\n").status == 0
    assert here == []
    monkeypatch.setattr(precompile, "_dry_run", lambda *args: None)
    with compiled_by_thread() as (needed, _):
        assert cli(*argv, stdin=b"Count to four.\n").status == 0
    assert ahead == needed


def test_compiling_starts_before_the_weights_are_read(cli, monkeypatch):
    compiling, read = threading.Event(), load.load_params
    lower = runner.programs.run_model

    def read_once_compiling(*args):
        assert compiling.wait(120)
        return read(*args)

    monkeypatch.setattr(load, "load_params", read_once_compiling)
    monkeypatch.setattr(runner.programs, "run_model", lambda *args: compiling.set() or lower(*args))
    runner.compiled.cache_clear()
    assert cli(*PROMPT).out == " four, five,\n"


def test_nothing_is_compiled_for_a_call_that_is_refused(cli):
    with compiled_by_thread() as (here, elsewhere):
        assert "context of 4,096" in cli(*PROMPT, "--max-new-tokens", 5000).err
    assert here == elsewhere == []


def test_damaged_weights_are_reported_while_compiling(cli, tmp_path):
    gj.convert("demo", tmp_path / "damaged", format="hf")
    (file,) = (tmp_path / "damaged").glob("*.safetensors")
    tensors = safetensors.numpy.load_file(file)
    tensors["model.norm.weight"] = np.full_like(tensors["model.norm.weight"], np.nan)
    safetensors.numpy.save_file(tensors, file)
    result = cli(*PROMPT, "--model", "damaged")
    assert result.status == 1 and "holds NaN" in result.err
