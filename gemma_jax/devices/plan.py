"""The memory and bandwidth that each accelerator has, and that a model needs on it."""

import dataclasses
import functools
import math
import os
import re
from dataclasses import dataclass
from typing import Any

import jax
import jaxlib.version
from jax.sharding import AbstractMesh
from packaging.version import Version

from gemma_jax import ops, sharding
from gemma_jax.config import ModelConfig
from gemma_jax.engine.buckets import Shape, cache_length
from gemma_jax.engine.memory import Temporaries
from gemma_jax.engine.programs import KVCache
from gemma_jax.errors import GemmaJaxError, real_number
from gemma_jax.model.cache import init_cache
from gemma_jax.model.params import Params, TensorSpec, build_params, named_tensors, tensor_specs
from gemma_jax.ops import quantize
from gemma_jax.ops.backend import Backend
from gemma_jax.ops.target import AnyMesh, Target

GIB = 1 << 30
LARGE_GPU_SHARE = 0.9  # CUDA and its libraries need some of the card too.


@dataclass(frozen=True)
class Chip:
    """An accelerator: the memory that it reports, and its data sheet's bandwidth."""

    platform: str
    capacity: float  # Bytes.
    bandwidth: float  # Bytes a second.
    kind: str  # A pattern for JAX's `device_kind`.
    bfloat16: bool = True

    @property
    def memory(self) -> float:
        """Bytes that a program can use."""
        return self.capacity * gpu_share() if self.platform == "gpu" else self.capacity


def _tpu(gib: float, bandwidth: float, kind: str) -> Chip:
    return Chip("tpu", gib * GIB, bandwidth * 1e9, kind)


def _gpu(gib: float, bandwidth: float, kind: str, bfloat16: bool = True) -> Chip:
    return Chip("gpu", gib * GIB, bandwidth * 1e9, kind, bfloat16)


CHIPS = {
    "v2": _tpu(7.48, 350, "TPU v2"),  # One core, which is what JAX calls a device on v2 and v3.
    "v3": _tpu(15.48, 450, "TPU v3"),
    "v4": _tpu(30.75, 1200, "TPU v4$"),
    "v5e": _tpu(15.75, 819, "TPU v5 lite|TPU v5e"),
    "v5p": _tpu(95, 2765, "TPU v5p?$"),
    "v6e": _tpu(31.25, 1640, "TPU v6 lite|TPU v6e"),
    "tpu7x": _tpu(94.75, 3700, "TPU7x"),  # One core again: half of a chip.
    "p100": _gpu(15.9, 732, "P100.*16GB", bfloat16=False),
    "t4": _gpu(14.56, 320, r"\bT4\b", bfloat16=False),
    "l4": _gpu(22.0, 300, r"\bL4\b"),
    "l40s": _gpu(44.4, 864, r"\bL40S\b"),
    "a100-40gb": _gpu(39.4, 1555, "A100.*40GB"),
    "a100-80gb": _gpu(79.2, 2039, "A100-SXM.*80GB"),
    "a100-80gb-pcie": _gpu(79.2, 1935, "A100 80GB PCIe"),
    "h100": _gpu(79.1, 3350, "H100 80GB HBM3"),
    "h100-pcie": _gpu(79.1, 2000, "H100 PCIe"),
    "h100-nvl": _gpu(93.0, 3900, "H100 NVL"),
    "h200": _gpu(139.8, 4800, r"\bH200\b"),
    "gh200": _gpu(94.8, 4000, "GH200 (?!144G)"),  # "GH200 480GB" names the host's memory.
    "gh200-144gb": _gpu(142.0, 4900, "GH200 144G"),
    "b200": _gpu(178.3, 7700, r"\bB200\b"),
}


def gpu_share() -> float:
    """The share of a card's memory that a program can count on."""
    if takes_whole_card():
        return LARGE_GPU_SHARE
    name = share_variable()
    text = os.environ.get(name) or "0.75"
    try:
        return real_number(name, float(text), low=0.01)
    except ValueError:
        raise GemmaJaxError(f"{name} must be a number such as 0.9, not {text!r}.") from None


def share_variable() -> str:
    """The one that sets that share. JAX refuses both at once, so the old name stays if in use."""
    deprecated = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return deprecated if os.environ.get(deprecated) else "XLA_CLIENT_MEM_FRACTION"


def takes_whole_card() -> bool:
    """Whether JAX allocates until the card is full. From 0.12.1 its preallocated pool grows."""
    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower()
    if allocator == "platform":
        return True
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    has_pool = allocator in ("default", "bfc") and preallocates
    can_grow = Version(jaxlib.version.__version__) >= Version("0.12.1")
    return has_pool and can_grow and not os.environ.get(share_variable())


def parse_devices(name: str) -> tuple[Chip, int]:
    """The chip and how many, from "v5e-8", "h100" or "a100-80gb-2"."""
    spelled = name.strip().lower().replace("v5litepod", "v5e")
    match = re.fullmatch(rf"({'|'.join(CHIPS)})(?:-([1-9]\d{{0,3}}))?", spelled)
    if not match:
        raise GemmaJaxError(
            f"Unknown device {name!r}. Give one of {', '.join(CHIPS)} and a count, as in v5e-8."
        )
    count = int(match[2] or 1)
    # Google names v4 and v5p slices by their cores, two to a device.
    return CHIPS[match[1]], max(1, count // 2) if match[1] in ("v4", "v5p") else count


def find_chip(device_kind: str) -> Chip | None:
    if " MIG " in device_kind:  # A slice of a card has only a part of its bandwidth.
        return None
    return next((chip for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)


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
