"""Meshes, and how weights and caches are laid over them."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gemma_jax.model.params import TensorSpec


def resolve_mesh(mesh: Any, config: Any) -> Mesh | None:
    if mesh is not None:
        raise NotImplementedError
    return None


def weight_sharding(config: Any, mesh: Mesh | None, spec: TensorSpec, weight: Any) -> Any:
    """A sharding for each leaf of `weight`."""
    device = jax.local_devices()[0]
    return jax.tree.map(lambda _: jax.device_put(0, device).sharding, weight)


def keep_cache(cache: Any, mesh: Mesh | None) -> Any:
    return cache


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))
