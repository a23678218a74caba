"""The accelerators' kernels in Pallas's interpreter. Without Triton, the GPU's are skipped."""

import functools
import importlib
from unittest import mock

import pytest

from gemma_jax.devices.diagnostics import missing_triton

needs_triton = pytest.mark.skipif(bool(missing_triton()), reason="This JAX has no Triton back end.")

KERNELS = {  # The function of each.
    "decode": "decode",
    "flash": "prefill",
    "splash": "prefill",
    "int4": "int4_product",
    "grouped": "expert_product",
}


def interpreted(monkeypatch, name, **changed):
    """Gives a spy on a kernel such as "gpu.decode". `changed` replaces its keyword arguments."""
    if name.startswith("gpu") and (reason := missing_triton()):
        pytest.skip(reason)
    platform, short_name = name.split(".")
    function = KERNELS[short_name]
    module = importlib.import_module(f"gemma_jax.ops.{platform}.kernels")
    kernel = functools.partial(getattr(module, function), interpret=True)
    spy = mock.Mock(wraps=lambda *args, **options: kernel(*args, **options | changed))
    monkeypatch.setattr(module, function, spy)
    return spy
