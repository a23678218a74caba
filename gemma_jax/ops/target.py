"""What a program is being compiled for, which selects its matmuls and attention."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.ops import mmap_limit

AnyMesh = Mesh | AbstractMesh

# XLA's CPU backend splits a long sum into a tree and hands it to a library; either step first
# writes the products to memory. Without them a bfloat16 [9216, 2304] matrix-vector product is one
# loop over the weights: 1.7 ms in place of 10. JAX 0.10 also drops barriers before it fuses, and
# would then compute the vector again for each row of the matrix.
_CPU_OPTIONS = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# LLVM's default is 256 bits even with AVX-512, where an int8 row then takes 1.8 times as long.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


@dataclass(frozen=True)
class Target:
    platform: str  # "cpu", "gpu" or "tpu"
    mesh: AnyMesh | None = None
    attention: str = "xla"  # Or "fused": the kernels for prefill and decoding.
    product_kernels: bool = True  # For int4 and for experts, where the device has them.
    kernels_required: bool = False  # Whether one that fails to compile is an error.
    native_bfloat16: bool = True  # Whether an accelerator multiplies in bfloat16.
    wide_vectors: bool = True  # A CPU's 512 bits, which make a float32 step 1.5 times as slow.
    tuned: bool = False  # Whether the compiler has the CPU's options, which only `Program` can set.

    def shards(self, axis: str) -> int:
        """The number of devices along an axis of the mesh, or 1 with no mesh."""
        return self.mesh.shape[axis] if self.mesh else 1


_TUNING, _ATTENTION, _PRODUCTS = "CPU tuning", "attention kernels", "product kernels"
_unsupported: dict[Target, set[str]] = {}  # The features that have failed to compile for each.
_active = jax.make_user_context(None)


def current() -> Target:
    """The target being traced for. Under a user's own `jax.jit`, the default backend."""
    if _active.value:
        return _active.value
    # JAX has deprecated the GPU's kernels, and there is no `Program` here to fall back to XLA.
    return Target(jax.default_backend(), product_kernels=jax.default_backend() != "gpu")


def tracing_for(target: Target) -> AbstractContextManager[None]:
    return _active(target)


def on_mesh(mesh: AnyMesh | None) -> AbstractContextManager[None]:
    """A context for tracing on `mesh`, unless the target has one already."""
    return tracing_for(dataclasses.replace(current(), mesh=current().mesh or mesh))


def axis_dividing(mesh: AnyMesh | None, axis: str, size: int) -> str | None:
    """An entry of a `PartitionSpec`: `axis` if it divides `size`, or else None, to replicate."""
    return axis if mesh and size % mesh.shape[axis] == 0 else None


def on_each_device(
    function: Callable[..., jax.Array], mesh: AnyMesh | None, splits: Any, result: PartitionSpec
) -> Callable[..., jax.Array]:
    """`shard_map` if there is a mesh. The compiler can't split a kernel on its own."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=splits, out_specs=result, check_vma=False)


class Program:
    """`jax.jit` for an outermost function, with `target`'s kernels and compiler options."""

    def __init__(self, function: Callable[..., Any], target: Target, **options: Any) -> None:
        self._function, self._target, self._options = function, target, options
        self._compiled_for = self._first_choice()
        self.jitted = self._jit(self._compiled_for)

    def __call__(self, *args: Any) -> Any:
        mmap_limit.make_room()
        try:
            return self.jitted(*args)
        except Exception as error:  # Pallas and the kernels' compilers share no class of error.
            if not self._may_be_unsupported(error, args):
                raise
            return self._fall_back(error, args)

    def _first_choice(self) -> Target:
        fastest = dataclasses.replace(self._target, tuned=self._target.platform == "cpu")
        return _without(fastest, _unsupported.get(self._target, set()))

    def _may_be_unsupported(self, error: Exception, args: Sequence[Any]) -> bool:
        if self._target.platform == "cpu":
            return any(option in str(error) for option in _CPU_OPTIONS | _WIDE_VECTORS)
        if self._target.kernels_required or isinstance(error, GemmaJaxError):
            return False
        return not is_out_of_memory(error) and not _any_donated(args)

    def _fall_back(self, first_error: Exception, args: Sequence[Any]) -> Any:
        """Turn off as few features as it takes to compile, or else raise the last error."""
        last_error = first_error
        for features in _fallbacks(self._compiled_for):
            slower = _without(self._compiled_for, features)
            jitted = self._jit(slower)
            try:
                result = jitted(*args)
            except Exception as error:
                if not self._may_be_unsupported(error, args):
                    raise
                last_error = error
                continue
            self.jitted, self._compiled_for = jitted, slower
            self._remember(features, first_error)
            return result
        raise last_error

    def _remember(self, features: set[str], first_error: Exception) -> None:
        unsupported = _unsupported.setdefault(self._target, set())
        new = sorted(features - unsupported)
        unsupported.update(features)
        if new:
            message = f"This JAX can't compile our {' and '.join(new)}, so it runs slower"
            warn(f"{message}: {first_error!s:.300}")

    def _jit(self, target: Target) -> Any:
        @functools.wraps(self._function)
        def traced(*args: Any) -> Any:
            with tracing_for(target):
                return self._function(*args)

        options = _CPU_OPTIONS | (_WIDE_VECTORS if target.wide_vectors else {})
        return jax.jit(traced, compiler_options=options if target.tuned else None, **self._options)


def _fallbacks(target: Target) -> list[set[str]]:
    """The features to turn off, in turn. Attention goes first: int4 in XLA may not fit."""
    if target.platform == "cpu":
        return [{_TUNING}] if target.tuned else []
    choices = []
    if target.attention == "fused":
        choices.append({_ATTENTION})
    if target.product_kernels and target.native_bfloat16:
        choices.append({_PRODUCTS})
    if len(choices) == 2:
        choices.append({_ATTENTION, _PRODUCTS})
    return choices


def _without(target: Target, features: set[str]) -> Target:
    return dataclasses.replace(
        target,
        attention="xla" if _ATTENTION in features else target.attention,
        product_kernels=target.product_kernels and _PRODUCTS not in features,
        tuned=target.tuned and _TUNING not in features,
    )


def is_out_of_memory(error: Exception) -> bool:
    """Whether main memory ran out. A kernel too large for on-chip memory has the same status."""
    # What follows the headline may list the allocations in every kind of memory.
    on_chip = re.search("vmem|smem|shared memory|register", str(error)[:300], re.IGNORECASE)
    return isinstance(error, MemoryError) or ("RESOURCE_EXHAUSTED" in str(error) and not on_chip)


def _any_donated(args: Sequence[Any]) -> bool:
    """If an argument has been donated, the program had started, so it did compile."""
    return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(args))
