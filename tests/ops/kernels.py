"""The accelerators' kernels in Pallas's interpreter. Without Triton, the GPU's are skipped."""

import functools
import importlib
from unittest import mock

import pytest

from gemma_jax.devices.diagnostics import missing_triton

needs_triton = pytest.mark.skipif(bool(missing_triton()), reason="This JAX has no Triton back end.")

KERNELS = {  # The file and the function of each.
    "decode": ("attention", "decode"),
    "flash": ("attention", "prefill"),
    "splash": ("attention", "prefill"),
    "int4": ("int4", "product"),
    "grouped": ("grouped", "product"),
}


def interpreted(monkeypatch, name, **changed):
    """Gives a spy on a kernel such as "gpu.decode". `changed` replaces its keyword arguments."""
    if name.startswith("gpu") and (reason := missing_triton()):
        pytest.skip(reason)
    platform, short_name = name.split(".")
    file, function = KERNELS[short_name]
    module = importlib.import_module(f"gemma_jax.ops.{platform}.{file}")
    kernel = functools.partial(getattr(module, function), interpret=True)
    spy = mock.Mock(wraps=lambda *args, **options: kernel(*args, **options | changed))
    monkeypatch.setattr(module, function, spy)
    return spy
