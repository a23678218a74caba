"""What `load` decides before it reads any weight: the devices and the dtypes."""

from typing import Any

import jax

from gemma_jax import sharding
from gemma_jax.config import ModelConfig
from gemma_jax.ops.target import Target


def choose_target(config: ModelConfig, mesh: Any, attention: str) -> Target:
    return Target(jax.default_backend(), sharding.resolve_mesh(mesh, config), attention)


def choose_dtypes(
    checkpoint: Any, target: Target, dtype: str, quantize: str | None, cache_dtype: str | None
) -> tuple[str, str]:
    """The dtypes of the weights and of the cache."""
    if dtype == "auto":
        exact = target.platform == "cpu" and not (quantize or checkpoint.quantize)
        dtype = checkpoint.stored_dtype if exact else "bfloat16"
    return dtype, cache_dtype or ("float32" if target.platform == "cpu" else dtype)
