"""What `load` decides before it reads a weight: the dtypes, the kernel, and whether it fits."""

import dataclasses
import math
import os

import jax

from gemma_jax import processes, sharding
from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.devices.diagnostics import missing_triton, unknown_card
from gemma_jax.devices.plan import Plan, device_bytes, find_chip, gib, takes_whole_card
from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.model.params import Params
from gemma_jax.ops.target import AnyMesh, Target

USUAL_CONTEXT = 8192  # `load` warns if the model doesn't fit with this many tokens.


def place(
    checkpoint: Checkpoint,
    dtype: str,
    quantize: str | None,
    cache_dtype: str | None = None,
    mesh: jax.sharding.Mesh | str | None = None,
    attention: str = "auto",
) -> tuple[Plan, Target]:
    """Choose the dtypes and kernels for this machine, and refuse a model that can't fit."""
    config = checkpoint.config
    dtype, quantize = checkpoint.base_precision.or_given(dtype, quantize)
    if cache_dtype is not None:
        config.check_generates(Option("cache_dtype"))
    if attention == "fused":
        config.check_generates(Option("attention", "fused"))
    mesh = sharding.resolve_mesh(mesh, config)
    device = mesh.local_devices[0] if mesh else sharding.default_device()
    available, native_bfloat16 = free_memory(device), has_bfloat16(device)
    wanted = Plan(
        config,
        device.platform,
        dtype,
        quantize or checkpoint.quantize,
        cache_dtype or "auto",
        context=min(config.context_length, USUAL_CONTEXT),
        mesh_shape=(mesh.shape["data"], mesh.shape["model"]) if mesh else (1, 1),
    )
    plan = settle(wanted, available, native_bfloat16, checkpoint.stored_dtype)
    target = target_for(plan, mesh, attention, device)
    plan = dataclasses.replace(plan, attention=target.attention)
    if missing := missing_kernels(device):
        warn(f"The model will run slower, without its kernels. {missing}")
    _check_fit(plan, available, checkpoint.name)
    return plan, target


def settle(plan: Plan, available: float, native_bfloat16: bool, stored_dtype: str) -> Plan:
    """Fill in a `dtype` or `cache_dtype` of "auto".

    A CPU keeps a checkpoint's precision, and has float32 for an embedding model, whose vectors are
    stored and compared. A GPU without bfloat16 gets float32, never float16, which Gemma overflows.
    Where float32 doesn't fit, both store bfloat16.
    """

    def using(dtype: str) -> Plan:
        usual = "float32" if plan.platform == "cpu" else dtype
        cache_dtype = usual if plan.cache_dtype == "auto" else plan.cache_dtype
        return dataclasses.replace(
            plan, dtype=dtype, cache_dtype=cache_dtype, native_bfloat16=native_bfloat16
        )

    if plan.dtype != "auto":
        return using(plan.dtype)
    exact = plan.platform == "cpu" and (stored_dtype == "float32" or plan.config.embedding_size)
    wide = using("float32")
    return wide if (exact or not native_bfloat16) and wide.total <= available else using("bfloat16")


def target_for(
    plan: Plan, mesh: AnyMesh | None, attention: str, device: jax.Device | None = None
) -> Target:
    """Which kernels to use. With no `device` they are only to be compiled."""
    of_device = None if device is None else device_obstacle(device)
    obstacle = f"{plan.kernel_obstacle}." if plan.kernel_obstacle else of_device
    if attention == "fused" and obstacle:
        raise GemmaJaxError(
            "Can't use ", Option("attention", "fused"), f": {obstacle} 'auto' and 'xla' will work."
        )
    return Target(
        plan.platform,
        mesh,
        attention="xla" if obstacle or attention == "xla" else "fused",
        product_kernels=plan.platform != "gpu" or of_device is None,
        kernels_required=attention == "fused",
        native_bfloat16=plan.native_bfloat16,
        wide_vectors=plan.dtype != "float32" or plan.quantize is not None,
    )


def missing_kernels(device: jax.Device) -> str | None:
    """Why the device lacks kernels that another JAX would give it, with the pip command."""
    if device.platform != "gpu" or not has_bfloat16(device):
        return None
    return missing_triton() or unknown_card()


def device_obstacle(device: jax.Device) -> str | None:
    """Why no model gets the attention kernels on this device, nor on a GPU any other kernel."""
    if device.platform == "cpu":
        return "A CPU uses XLA alone."
    if device.device_kind in ("TPU v2", "TPU v3"):
        return f"JAX doesn't test its attention kernel on a {device.device_kind}."
    if not has_bfloat16(device):
        return f"They need compute capability 8.0, and this card has {device.compute_capability}."
    return missing_kernels(device)


def kernels_in_use(device: jax.Device) -> str:
    """For `info` and `check`: the kernels that the device has, and why it lacks any."""
    obstacle = device_obstacle(device)
    if device.platform == "tpu":
        return f"int4 only. {obstacle}" if obstacle else "attention, int4"
    return f"none. {obstacle}" if obstacle else "attention, int4, experts"


def has_bfloat16(device: jax.Device) -> bool:
    capability = str(getattr(device, "compute_capability", ""))
    return not (capability.replace(".", "").isdigit() and float(capability) < 8)


def free_memory(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    return _usable_memory(device, stats.get("bytes_limit")) - stats.get("bytes_in_use", 0)


def _usable_memory(device: jax.Device, limit: int | None) -> float:
    if device.platform == "cpu":
        has_sysconf = hasattr(os, "sysconf")
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_sysconf else math.inf
    chip = find_chip(device.device_kind)
    listed = chip.memory if chip else math.inf
    if not limit:  # XLA's "platform" allocator keeps no statistics.
        return listed
    # A pool that grows gives the whole card as its limit, though CUDA holds some of that.
    return min(limit, listed) if device.platform == "gpu" and takes_whole_card() else limit


def spare_memory(params: Params) -> float:
    """What a cache may take on each device that holds `params`. All processes get one answer."""
    device = params.final_norm.addressable_shards[0].device
    free = free_memory(device)
    if not device.memory_stats():  # Then that figure is all of its memory.
        free -= device_bytes(params)
    return processes.from_leader(min(max(0.0, free), 2.0**50))


def _check_fit(plan: Plan, available: float, name: str) -> None:
    if plan.total <= available:
        return
    weights, remedies = plan.memory["weights"], plan.remedies(available)
    message = (
        f"{name} in {plan.quantize or plan.dtype} needs {gib(weights)} for weights and "
        f"{gib(plan.total - weights)} more for {plan.context:,} tokens, but the device has "
        f"{gib(available)}. It would fit with: {'; or '.join(remedies) or 'a larger device'}."
    )
    if weights > available:
        raise GemmaJaxError(message)
    warn(message)
