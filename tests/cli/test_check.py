"""A few cases of each kind. `.ci/run` runs the whole command in a fresh install."""

import dataclasses
import json

import jax
import pytest

from gemma_jax import sharding
from gemma_jax.cli import check
from gemma_jax.ops.cpu import attention
from gemma_jax.ops.target import Target
from tests.ops.kernels import interpreted

GPU = Target("gpu", attention="fused", kernels_required=True)


@pytest.fixture
def only(monkeypatch):
    """Leaves the command the cases with these names."""
    monkeypatch.setattr(check, "bandwidth_reached", lambda target: 1e9)  # It reads 24 GiB.
    every = check.cases

    def keep(*names):
        monkeypatch.setattr(check, "cases", lambda *a: [c for c in every(*a) if c.name in names])

    return keep


def passes(name):
    [case] = [case for case in check.cases(GPU, "bfloat16") if case.name == name]
    result = check.attempt(case)
    assert result.exception is None
    return result.passed


def test_a_sound_installation_passes_and_the_json_describes_it(cli, only):
    only("products in int8", "a gradient through int4 on the mesh")
    result = cli("check", "--json")
    report = json.loads(result.out)
    assert (result.status, report["passed"]) == (0, True)
    assert [0 < each["error"] < 0.05 for each in report["checks"][2:]] == [True, True]
    assert report["jax"] == jax.__version__ and "jaxlib" in report["packages"]
    assert report["kernels"].startswith("none.") and len(report["memory_stats"]) == 8


def test_check_fails_and_names_the_form_that_is_wrong(cli, only, monkeypatch):
    right = attention.attend_cache
    monkeypatch.setattr(
        attention,
        "attend_cache",
        lambda asked, *rest: right(dataclasses.replace(asked, cap=None), *rest),
    )
    only("products in int8", "decode attention past the window")
    result = cli("check")
    assert result.status == 1 and "NOT right" in result.out
    [failure] = [line for line in result.out.splitlines() if line.startswith("FAIL")]
    assert "decode attention past the window" in failure


def test_nan_and_an_exception_each_fail_and_the_other_cases_still_run(cli, only, monkeypatch):
    monkeypatch.setattr(check, "product_error", lambda *args: 1 / 0)
    monkeypatch.setattr(check, "expert_error", lambda *args: float("nan"))
    only("products in int8", "experts in int8")
    result = cli("check", "--json")
    raised, not_finite = json.loads(result.out, parse_constant=pytest.fail)["checks"][2:]
    assert (result.status, raised["passed"], not_finite["passed"]) == (1, False, False)
    assert "Traceback" in raised["exception"] and "ZeroDivisionError" in raised["exception"]


def test_there_is_a_report_even_if_jax_cannot_start(cli, monkeypatch):
    def refuse():
        raise RuntimeError("Unable to initialize backend 'tpu'")

    monkeypatch.setattr(sharding, "default_device", refuse)
    result = cli("check", "--json")
    assert result.status == 1
    assert "Unable to initialize" in json.loads(result.out)["checks"][-1]["exception"]


@pytest.mark.parametrize(("short_by", "sound"), [(0, True), (1, False)])
def test_a_kernel_whose_window_is_one_short_is_caught(monkeypatch, short_by, sound):
    interpreted(monkeypatch, "gpu.decode", window=check.WINDOW - short_by)
    assert passes("decode attention past the window") == sound


def test_a_kernel_that_is_wrong_inside_the_engine_on_a_mesh_is_caught(monkeypatch):
    two_devices = sharding.resolve_mesh("model=2", check.CONFIG)  # Each interprets the kernels.
    monkeypatch.setattr(sharding, "resolve_mesh", lambda mesh, config: mesh and two_devices)
    prefill = interpreted(monkeypatch, "gpu.flash")
    decode = interpreted(monkeypatch, "gpu.decode", window=96)
    assert not passes("the engine in bfloat16 on the mesh")
    assert prefill.called and decode.called
