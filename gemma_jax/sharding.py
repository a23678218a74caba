"""Meshes, and how weights, caches and activations lie on them.

Rows of a batch are split over the axis "data"; heads, the MLP, the experts and the vocabulary over
"model". Whatever an axis doesn't divide is copied along it.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from gemma_jax import processes
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops import target
from gemma_jax.ops.target import AnyMesh, axis_dividing
from gemma_jax.ops.weights import Int4, LowRank

Function = TypeVar("Function", bound=Callable[..., object])
Tree = TypeVar("Tree")

AXES = ("data", "model")
NO_MESH = Mesh(np.empty((), object), ())  # For `jax.set_mesh`, which in JAX 0.7 refuses None.


def resolve_mesh(mesh: Mesh | str | None, config: ModelConfig) -> Mesh | None:
    """A mesh with both axes, automatic, from a user's own, from "auto" or from "data=2,model=4"."""
    if mesh is None:
        return None
    if isinstance(mesh, Mesh):
        sizes = dict(mesh.shape)
        _checked(sizes, config, mesh.size)
        sizes |= {axis: 1 for axis in AXES if axis not in sizes}
        return Mesh(mesh.devices.reshape(*sizes.values()), tuple(sizes))
    devices = jax.devices()
    shape = mesh_shape(mesh, config, len(devices))
    if math.prod(shape) == len(devices):
        from jax.experimental import mesh_utils

        return Mesh(mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True), AXES)
    if processes.several():
        raise _refusal("With several processes a mesh must use every device", config, len(devices))
    return Mesh(np.array(devices[: math.prod(shape)]).reshape(shape), AXES)


def default_device() -> Any:
    return jax.device_put(np.zeros(0)).device


def mesh_shape(text: str, config: ModelConfig, devices: int) -> tuple[int, int]:
    """The sizes of the two axes. "auto" splits the model as far as it goes."""
    if text == "auto":
        model = math.gcd(devices, config.num_heads, config.mlp_width)
        return devices // model, model
    parts = [re.fullmatch(r"\s*(\w+)\s*=\s*([1-9]\d{0,5})\s*", p) for p in str(text).split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise _refusal(f"Can't read the mesh {text!r}", config, devices)
    return _checked(sizes, config, devices)


def weight_sharding(
    config: ModelConfig, mesh: AnyMesh | None, axes: tuple[str, ...], weight: Any
) -> Any:
    """A sharding for each leaf of a weight, given what its axes count."""
    if mesh is None:
        return jax.tree.map(lambda _: jax.device_put(np.zeros(0)).sharding, weight)
    if isinstance(weight, LowRank):  # The factors are small, so each device has all of them.
        whole = jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec()), weight)
        return dataclasses.replace(whole, base=weight_sharding(config, mesh, axes, weight.base))
    size = mesh.shape["model"]
    if axes[0] in ("expert_gates", "expert_outputs"):
        by_experts = axis_dividing(mesh, "model", config.num_experts)
        return jax.tree.map(lambda leaf: _fitting(mesh, leaf, by_experts), weight)
    split = {"heads", "mlp", "vocab"}
    if "kv_heads" in axes and _divides_kv_heads(config, size, weight.shape[0]):
        split = {"kv_heads"}
    if "vocab" in axes and config.vocab_size % size:
        split = {"width"}
    wanted = ["model" if axis in split else None for axis in axes]
    if isinstance(weight, Int4):  # Always by rows: a split of the columns could cut a group.
        shardings = weight.map_rows(lambda leaf: _fitting(mesh, leaf, "model"))
        order: Any = None if weight.order is None else _fitting(mesh, weight.order)
        return dataclasses.replace(shardings, order=order)
    return jax.tree.map(lambda leaf: _fitting(mesh, leaf, *wanted), weight)


def placed(value: np.ndarray, where: jax.sharding.Sharding) -> jax.Array:
    """Place a value that every process has. `device_put` would make them compare copies."""
    return jax.make_array_from_callback(value.shape, where, value.__getitem__)


def cache_sharding(cache: Any, mesh: AnyMesh) -> Any:
    """Every leaf is split by rows, and the keys and values by heads too."""
    return jax.tree.map(
        lambda leaf: _fitting(mesh, leaf, "data", "model" if leaf.ndim == 4 else None), cache
    )


def keep_cache(cache: Any, mesh: AnyMesh | None) -> Any:
    return jax.lax.with_sharding_constraint(cache, cache_sharding(cache, mesh)) if mesh else cache


def constrain(tree: Any, mesh: AnyMesh | None, *axes: str | None) -> Any:
    """Split the leading axes of each traced array as named, and no others."""
    if mesh is None:
        return tree
    shardings = jax.tree.map(lambda leaf: _fitting(mesh, leaf, *axes), tree)
    return jax.lax.with_sharding_constraint(tree, shardings)


def by_rows(x: jax.Array) -> jax.Array:
    """Split an activation by rows alone. This is where the compiler puts its all-reduces."""
    return constrain(x, target.current().mesh, "data")


@contextlib.contextmanager
def auto_axes(*trees: object) -> Iterator[AbstractMesh | None]:
    """Trace on the mesh that these arrays or the caller use, with its axes made automatic."""
    mesh = next(_meshes(trees), None)
    if mesh is None or mesh.manual_axes:
        yield None
        return
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    ours = mesh if set(mesh.axis_names) == set(AXES) else None
    with jax.sharding.use_abstract_mesh(mesh), target.on_mesh(ours):
        yield mesh


def with_auto_axes(function: Function) -> Function:
    """Lets `function(config, params, inputs, ...)` be traced on a mesh whose axes are explicit.

    The model leaves its shardings to the compiler, so inside it the axes are automatic. Each result
    is then made explicit again, with its rows split as those of `inputs.tokens` are.
    """

    @functools.wraps(function)
    def wrapped(config: ModelConfig, *args: Any, **keywords: Any) -> Any:
        explicit = next((mesh for mesh in _meshes(args) if mesh.explicit_axes), None)
        tokens = args[1].tokens
        with auto_axes(args) as mesh:
            if mesh is None or explicit is None:
                return function(config, *args, **keywords)
            args = jax.tree.map(functools.partial(_with_auto_axes, mesh=mesh), args)
            results = function(config, *args, **keywords)
        rows = jax.typeof(tokens).sharding.spec[0]

        def made_explicit(result: Any) -> Any:
            if _is_cache(result):  # It is left to `placed_like`.
                return result
            spec = PartitionSpec(rows) if result.shape[:1] == tokens.shape[:1] else PartitionSpec()
            return _resharded(result, NamedSharding(explicit, spec))

        return jax.tree.map(made_explicit, results, is_leaf=_is_cache)

    return cast(Function, wrapped)


def placed_like(new: Tree, old: Tree) -> Tree:
    """Give `new` the shardings of `old`, so that a caller's cache comes back as it was sharded."""

    def place(new: jax.Array, old: object) -> jax.Array:
        if not isinstance(old, jax.Array):
            return new
        if isinstance(new, jax.core.Tracer):
            wanted = jax.typeof(old).sharding
            return _resharded(new, wanted) if wanted.mesh.explicit_axes else new
        same_devices = new.sharding.device_set == old.sharding.device_set
        moves = same_devices and new.sharding != old.sharding
        return jax.device_put(new, old.sharding) if moves else new

    return jax.tree.map(place, new, old)


def _is_cache(node: object) -> bool:
    return hasattr(node, "max_length")  # `Cache` is in a package that imports this module.


def _meshes(trees: object) -> Iterator[AbstractMesh]:
    """The meshes of the arrays, and then the one that the caller has set."""
    arrays = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array))
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return (mesh for mesh in [*meshes, jax.sharding.get_abstract_mesh()] if not mesh.empty)


def _with_auto_axes(leaf: object, mesh: AbstractMesh) -> object:
    if isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.explicit_axes:
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))  # It moves nothing.
    return leaf


def _resharded(array: jax.Array, where: NamedSharding) -> jax.Array:
    with jax.sharding.use_abstract_mesh(where.mesh.abstract_mesh):
        return jax.sharding.reshard(array, where)


def _divides_kv_heads(config: ModelConfig, size: int, rows: int) -> bool:
    """The number of heads differs by a layer's kind, which the projection's `rows` identify."""
    layers = [spec for spec in config.layers if spec.num_kv_heads * spec.head_dim == rows]
    return all(spec.num_kv_heads % size == 0 for spec in layers)


def _fitting(mesh: AnyMesh, leaf: Any, *axes: str | None) -> NamedSharding:
    pairs = zip(axes, leaf.shape, strict=False)
    spec = [axis and axis_dividing(mesh, axis, size) for axis, size in pairs]
    while spec and spec[-1] is None:  # The spelling that `jit` gives its results.
        spec.pop()
    return NamedSharding(mesh, PartitionSpec(*spec))


def _checked(sizes: dict[str, int], config: ModelConfig, devices: int) -> tuple[int, int]:
    data, model = (sizes.get(axis, 1) for axis in AXES)
    if unknown := sizes.keys() - AXES:
        why = f"A mesh's axes are 'data' and 'model', not {min(unknown)!r}"
    elif data * model > devices:
        why = f"The mesh needs {data * model} devices, but there are {devices}"
    elif config.num_heads % model or config.mlp_width % model:
        why = (
            f"model={model} doesn't divide this model's {config.num_heads} query heads "
            f"and MLP width of {config.mlp_width:,}"
        )
    else:
        return data, model
    raise _refusal(why, config, devices)


def _refusal(why: str, config: ModelConfig, devices: int) -> GemmaJaxError:
    data, model = mesh_shape("auto", config, devices)
    return GemmaJaxError(f'{why}. Use "data={data},model={model}", which "auto" chooses.')
