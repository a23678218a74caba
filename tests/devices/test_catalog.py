import json
from types import SimpleNamespace

import jaxlib.version
import pytest

from gemma_jax.cli.main import main
from gemma_jax.devices.placement import free_memory
from gemma_jax.devices.plan import CHIPS, GIB, find_chip, parse_devices

SHARE, OLD_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
ALLOCATOR, PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture(autouse=True)
def usual_share(monkeypatch):
    for name in (SHARE, OLD_SHARE, ALLOCATOR, PREALLOCATE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jaxlib.version, "__version__", "0.10.2")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU7x", "tpu7x"),
        ("Tesla P100-PCIE-16GB", "p100"),
        ("Tesla T4", "t4"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA GB200", None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None),
    ],
)
def test_a_device_is_known_by_the_name_that_it_reports(kind, name):
    assert find_chip(kind) is CHIPS.get(name)


@pytest.mark.parametrize(
    ("given", "name", "count"),
    [("TPU7x-8", "tpu7x", 8), ("v4-8", "v4", 4), ("h100-pcie-2", "h100-pcie", 2)],
)
def test_a_count_becomes_jaxs_devices(given, name, count):
    assert parse_devices(given) == (CHIPS[name], count)


def plan_on_a_t4(capsys, *flags):
    assert not main(["plan", "gemma2-2b", "--device", "t4", "--json", *flags])
    return json.loads(capsys.readouterr().out)


def test_2b_gets_bfloat16_on_a_t4_where_float32_just_misses(capsys):
    sizes = plan_on_a_t4(capsys)["bytes_per_device"]
    assert sizes["available"] == pytest.approx(0.75 * 14.56 * GIB)
    assert sizes == plan_on_a_t4(capsys, "--dtype", "bfloat16")["bytes_per_device"]


def test_a_larger_share_of_the_card_is_offered_and_then_counted(capsys, monkeypatch):
    answer = plan_on_a_t4(capsys, "--dtype", "float32")
    assert f"{SHARE}=0.9 in the environment" in answer["would_fit_with"]
    monkeypatch.setenv(SHARE, "0.9")
    assert plan_on_a_t4(capsys, "--dtype", "float32")["fits"]


def test_the_deprecated_variable_is_advised_where_it_is_set_since_jax_refuses_both(
    capsys, monkeypatch
):
    monkeypatch.setenv(OLD_SHARE, "0.7")
    answer = plan_on_a_t4(capsys, "--dtype", "float32")
    assert f"{OLD_SHARE}=0.9 in the environment" in answer["would_fit_with"]


@pytest.mark.parametrize(
    ("version", "variables", "share"),
    [
        ("0.12.0", {}, 0.75),
        ("0.12.1", {}, 0.9),
        ("0.12.1", {SHARE: "0.5"}, 0.5),
        ("0.12.1", {PREALLOCATE: "false"}, 0.75),
        ("0.12.1", {ALLOCATOR: "cuda_async"}, 0.75),
        ("0.7.2", {ALLOCATOR: "platform"}, 0.9),
    ],
)
def test_the_share_of_a_card_follows_jaxs_allocator(monkeypatch, version, variables, share):
    monkeypatch.setattr(jaxlib.version, "__version__", version)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert CHIPS["l4"].memory == pytest.approx(share * 22 * GIB)


@pytest.mark.parametrize(
    ("allocator", "stats", "free"),
    [("default", {"bytes_limit": 22 * GIB, "bytes_in_use": GIB}, 18.8), ("platform", None, 19.8)],
)
def test_load_counts_on_what_plan_does_if_jax_reports_the_whole_card_or_nothing(
    monkeypatch, allocator, stats, free
):
    monkeypatch.setattr(jaxlib.version, "__version__", "0.12.1")
    monkeypatch.setenv(ALLOCATOR, allocator)
    card = SimpleNamespace(platform="gpu", device_kind="NVIDIA L4", memory_stats=lambda: stats)
    assert free_memory(card) == pytest.approx(free * GIB)


@pytest.mark.parametrize("share", ["most", "0", "nan"])
def test_a_share_that_makes_no_sense_is_named(capsys, monkeypatch, share):
    monkeypatch.setenv(SHARE, share)
    assert main(["plan", "gemma2-2b", "--device", "t4"])
    assert SHARE in capsys.readouterr().err
