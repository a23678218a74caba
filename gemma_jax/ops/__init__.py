"""Weight types, and the matmuls and attention of each backend: CPU, GPU and TPU."""

from gemma_jax.ops import target
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.cpu import CpuBackend
from gemma_jax.ops.gpu import GpuBackend
from gemma_jax.ops.target import Target
from gemma_jax.ops.tpu import TpuBackend

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "gpu": GpuBackend, "tpu": TpuBackend}


def backend_for(where: Target) -> Backend:
    return _BACKENDS.get(where.platform, Backend)(where)


def current() -> Backend:
    """The backend of the program that is being traced."""
    return backend_for(target.current())
