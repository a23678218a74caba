"""The memory and bandwidth that a model needs on each device, computed from shapes alone."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh

from gemma_jax import ops, sharding
from gemma_jax.config import ModelConfig
from gemma_jax.devices.catalog import GIB, LARGE_GPU_SHARE, gpu_share, share_variable
from gemma_jax.engine.buckets import Shape, cache_length
from gemma_jax.engine.memory import Temporaries
from gemma_jax.engine.programs import KVCache
from gemma_jax.model.cache import init_cache
from gemma_jax.model.params import Params, TensorSpec, build_params, named_tensors, tensor_specs
from gemma_jax.ops import quantize
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.target import AnyMesh, Target


@dataclass(frozen=True)
class Plan:
    """A model with its dtypes, batch and mesh. `load` and `gemma-jax plan` both go by it."""

    config: ModelConfig
    platform: str
    dtype: str
    quantize: str | None
    cache_dtype: str
    context: int
    batch: int = 1
    mesh_shape: tuple[int, int] = (1, 1)
    native_bfloat16: bool = True
    attention: str = "auto"  # "xla" where the kernels are absent or not wanted.

    @property
    def backend(self) -> Backend:
        return ops.backend_for(Target(self.platform, native_bfloat16=self.native_bfloat16))

    @property
    def cache_shape(self) -> Shape:
        """The shape that `generate` would have grown the KV cache to."""
        return Shape(self.batch, cache_length(self.context, self.config.context_length, self.batch))

    @property
    def temporaries(self) -> Temporaries:
        attention = "xla" if self.attention == "xla" or self.kernel_obstacle else "fused"
        backend = ops.backend_for(dataclasses.replace(self.backend.target, attention=attention))
        dtypes = self.dtype, self.quantize, self.cache_dtype
        return Temporaries(self.config, backend, *dtypes, *self.mesh_shape)

    @property
    def kernel_obstacle(self) -> str | None:
        """Why attention can't use the fused kernels, in some layer and therefore in all."""
        sizes = sorted({spec.head_dim for spec in self.config.layers})
        found = (self.backend.kernel_obstacle(size, self.cache_dtype) for size in sizes)
        return next(filter(None, found), None)

    def params(self, mesh: AnyMesh) -> Params:
        """Abstract weights, as `load` would lay them on `mesh`."""

        def weight(spec: TensorSpec) -> Any:
            shapes: Any = jax.ShapeDtypeStruct(spec.shape, self.dtype)
            if mode := quantize.mode_of(spec.role, self.quantize):
                shapes = quantize.abstract(spec.shape, mode, self.dtype, self.backend)
            return _placed(shapes, sharding.weight_sharding(self.config, mesh, spec.axes, shapes))

        return build_params(self.config, weight)

    def cache(self, mesh: AnyMesh) -> KVCache:
        """An abstract KV cache."""
        if self.config.embedding_size:
            return ()
        shapes = jax.eval_shape(
            lambda: init_cache(self.config, *self.cache_shape, self.cache_dtype)
        )
        return _placed(shapes.layers, sharding.cache_sharding(shapes.layers, mesh))

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        """Bytes on each device, by part."""
        mesh = AbstractMesh(self.mesh_shape, sharding.AXES)
        return {
            "weights": device_bytes(self.params(mesh)),
            "cache": device_bytes(self.cache(mesh)),
            "prefill": self.temporaries.largest(self.cache_shape),
        }

    @property
    def total(self) -> int:
        return sum(self.memory.values())

    @property
    def step_bytes(self) -> float:
        """The bytes of weights that a decode step reads, on each device."""
        params = self.params(AbstractMesh(self.mesh_shape, sharding.AXES))
        return bytes_read(self.config, params, -(-self.batch // self.mesh_shape[0]))

    def speed_limit(self, bandwidth: float) -> float:
        """Tokens a second over all rows, if a step only read its weights and a full cache."""
        entries = self.cache(AbstractMesh(self.mesh_shape, sharding.AXES))
        layers = self.config.layers
        last = {spec.kind: entry for spec, entry in zip(layers, entries, strict=False)}
        read_again = [last[spec.kind] for spec in layers if spec.shares_keys]
        return self.batch * bandwidth / (self.step_bytes + device_bytes((entries, read_again)))

    def remedies(self, available: float) -> list[str]:
        """Changes that would make it fit: single ones if any do, or else the smallest model."""
        changes: dict[str, dict[str, Any]] = {}
        if self.dtype == "float32":
            changes["dtype=bfloat16"] = {"dtype": "bfloat16"}
        changes |= {f"quantize={mode}": {"quantize": mode} for mode in quantize.MODES}
        changes["cache_dtype=int8"] = {"cache_dtype": "int8"}

        def fits(**change: Any) -> bool:
            return dataclasses.replace(self, **change).total <= available

        found = [name for name, change in changes.items() if fits(**change)]
        if not found and fits(quantize="int4", cache_dtype="int8"):
            found = ["quantize=int4 with cache_dtype=int8"]
        if self.platform == "gpu" and self.total <= available / gpu_share() * LARGE_GPU_SHARE:
            found.append(f"{share_variable()}={LARGE_GPU_SHARE} in the environment")
        for name, minimum in (("batch", 1), ("context", 512)):
            smaller = (1 << bit for bit in reversed(range(getattr(self, name).bit_length())))
            fitting = (size for size in smaller if size >= minimum and fits(**{name: size}))
            if size := next(fitting, None):
                found.append(f"a {name} of {size:,}")
        shapes = (sharding.mesh_shape("auto", self.config, 1 << bit) for bit in range(1, 9))
        if shape := next((shape for shape in shapes if fits(mesh_shape=shape)), None):
            found.append(f"{math.prod(shape)} devices with mesh=auto")
        return found


def device_bytes(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def bytes_read(config: ModelConfig, params: Params, rows: int) -> float:
    """The bytes that a decode step reads on each device, if all experts are equally likely."""
    head = "embedding" if config.tied_head else "head"

    def share(spec: TensorSpec) -> float:
        if spec.role == "experts":
            return 1 - (1 - config.experts_per_token / config.num_experts) ** rows
        if spec.role == "table" and spec.name != head:
            return min(1, rows / config.vocab_size)
        return 1

    weights = named_tensors(params)
    return sum(share(s) * device_bytes(weights[name]) for name, s in tensor_specs(config).items())


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def _placed(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(lambda leaf, where: leaf.update(sharding=where), shapes, shardings)
