"""What a program gives up when a compiler raises. The messages are those of XLA and libtpu."""

import warnings

import jax
import pytest

from gemma_jax.ops import target
from gemma_jax.ops.target import Program, Target

FUSED = Target("tpu", attention="fused")
ON_CHIP = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating on stack"


@pytest.fixture(autouse=True)
def nothing_refused_yet(monkeypatch):
    monkeypatch.setattr(target, "_unsupported", {})


def traced_forms(wanted, refused=(), message=ON_CHIP, tried=None):
    """Runs a program that raises while it has any `refused` kernels. Gives those of each try."""
    tried = [] if tried is None else tried

    def function():
        now = target.current()
        kernels = {"attention": now.attention == "fused", "product": now.product_kernels}
        tried.append({name for name, used in kernels.items() if used})
        if refused == "always" or tried[-1] & set(refused):
            raise jax.errors.JaxRuntimeError(message)

    Program(function, wanted)()
    return tried


@pytest.mark.parametrize(
    "message", [ON_CHIP, "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 110592"]
)
@pytest.mark.parametrize("refused", [["attention"], ["product"], ["attention", "product"]])
def test_only_the_refused_kernels_are_given_up_and_later_programs_know(refused, message):
    kept = {"attention", "product"} - set(refused)
    with pytest.warns(UserWarning, match=f"compile our {refused[0]} kernels") as caught:
        assert traced_forms(FUSED, refused, message)[-1] == kept
        assert traced_forms(FUSED, refused, message) == [kept]
    assert len(caught) == 1


@pytest.mark.parametrize(
    "message",
    [
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.71GiB.",
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 33.07G of 31.25G hbm.",
    ],
)
def test_running_out_of_main_memory_is_raised_at_once_and_costs_no_kernel(message):
    tried = []
    with warnings.catch_warnings(action="error"):
        with pytest.raises(jax.errors.JaxRuntimeError, match="of memory"):
            traced_forms(FUSED, ["attention"], message, tried)
        assert tried == traced_forms(FUSED) == [{"attention", "product"}]


def test_a_fault_that_is_no_kernels_is_raised_and_costs_no_kernel():
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        traced_forms(FUSED, "always", "INTERNAL")
    assert traced_forms(FUSED) == [{"attention", "product"}]


def test_a_card_with_no_kernels_compiles_once_before_it_raises():
    tried = []
    with pytest.raises(jax.errors.JaxRuntimeError):
        traced_forms(Target("gpu", native_bfloat16=False), "always", tried=tried)
    assert len(tried) == 1
