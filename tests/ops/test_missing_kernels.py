"""A stand-in for a GPU, under a JAX that has no Triton back end or doesn't know the card."""

import json
import sys
import warnings
from types import SimpleNamespace

import jax
import pytest

import gemma_jax as gj
from gemma_jax import sharding
from gemma_jax.cli import check
from gemma_jax.cli.main import main
from gemma_jax.devices.bench import random_checkpoint
from gemma_jax.devices.placement import place

TRITON = "jax.experimental.pallas.triton"
PIP = 'pip install "jax[cuda12]>=0.11.2,<0.12.2"'


def unknown_card():
    raise ValueError("Unsupported GPU device kind: NVIDIA L40S")


@pytest.fixture
def card(monkeypatch):
    device = SimpleNamespace(
        platform="gpu", device_kind="NVIDIA L40S", compute_capability="8.9", memory_stats=dict
    )
    monkeypatch.setattr(sharding, "default_device", lambda: device)
    return device


@pytest.fixture(
    params=[
        ("0.12.2", None, "JAX 0.12.2 has no Pallas Triton back end"),
        ("0.11.0", SimpleNamespace(get_gpu_info=unknown_card), "doesn't know this card"),
    ],
    ids=["removed", "unknown card"],
)
def cause(request, monkeypatch):
    version, triton, words = request.param
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setitem(sys.modules, TRITON, triton)
    return words


def placed(attention="auto"):
    return place(random_checkpoint(check.CONFIG, "tiny"), "bfloat16", None, None, None, attention)


def test_loading_warns_once_with_the_cause_and_the_command_and_plans_without_kernels(card, cause):
    with pytest.warns(UserWarning) as caught:
        plan, target = placed()
    [warning] = caught
    assert cause in str(warning.message) and PIP in str(warning.message)
    assert (plan.attention, target.attention, target.product_kernels) == ("xla", "xla", False)


def test_asking_for_the_kernels_is_refused_with_the_cause(card, cause):
    with pytest.raises(gj.GemmaJaxError, match=cause) as caught:
        placed("fused")
    assert PIP in str(caught.value)


def test_no_other_jax_is_advised_for_a_card_that_is_too_old(card, cause):
    card.compute_capability = "7.5"
    with warnings.catch_warnings(action="error"):
        assert placed()[1].attention == "xla"
    with pytest.raises(gj.GemmaJaxError, match=r"compute capability 8\.0"):
        placed("fused")


def test_info_tells_the_cause_and_check_fails_for_it(card, cause, monkeypatch, capsys):
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(check, "cases", lambda target, cache_dtype: [])
    monkeypatch.setattr(check, "bandwidth_reached", lambda target: 1e9)
    card.client = SimpleNamespace(platform_version="cuda 12090")
    assert not main(["info", "gemma2-2b", "--json"])
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    assert kernels.startswith("none.") and cause in kernels and PIP in kernels

    assert main(["check", "--json"]) == 1
    [failed] = [
        each for each in json.loads(capsys.readouterr().out)["checks"] if not each["passed"]
    ]
    assert cause in failed["detail"] and PIP in failed["detail"]
