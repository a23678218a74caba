"""Attention alone, sampling alone and a training step, for a device that isn't there."""

import dataclasses
import functools
import math
import re
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gemma_jax as gj
from benchmarks.compiled import (
    CONTEXT,
    cache_copies,
    computations,
    kernels,
    largest_gather,
    peak_bytes,
    plan_of,
    shortened,
    table_copies,
    target_of,
)
from gemma_jax import ops, sharding
from gemma_jax.devices.plan import Plan, device_bytes, parse_devices
from gemma_jax.engine.runner import stack_sampling
from gemma_jax.model.sampler import SamplingFlags, choose
from gemma_jax.ops.attention import KeyValues, Queries
from gemma_jax.ops.target import Program, Target
from gemma_jax.ops.weights import Int8
from gemma_jax.train.batching import Packing, Padding
from gemma_jax.train.lora import attach
from gemma_jax.train.objectives.grpo import GrpoLoss
from gemma_jax.train.objectives.sft import cross_entropy
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer

_HEADS, _KV_HEADS = 16, 4


def attention(case: str, mesh: Mesh) -> dict[str, Any]:
    """`case` is attention,head size,cache,devices,batch. It compiles prefill and decoding."""
    _, head_dim, cache_dtype, _, batch = case.split(",")
    rows, narrow = int(batch), jnp.dtype(jnp.bfloat16)
    shape = (rows, _KV_HEADS, CONTEXT, int(head_dim))
    stored: Any = jax.ShapeDtypeStruct(shape, cache_dtype)
    if cache_dtype == "int8":
        stored = Int8(stored, _shaped(*shape[:3], 1), narrow)
    held = KeyValues(stored, stored, _shaped(rows, CONTEXT, dtype=jnp.int32))
    held = _placed(held, sharding.cache_sharding(held, mesh))

    def attend(queries: Queries, held: KeyValues) -> jax.Array:
        return ops.current().attend_cache(queries, held, None)

    program = Program(attend, _target(case, mesh))

    def compiled(time: int) -> Any:
        vectors = _shaped(rows, time, _HEADS, int(head_dim))
        queries = Queries(vectors, _shaped(rows, time, dtype=jnp.int32), 4096, 50.0, narrow)
        return program.jitted.lower(_copied(queries, mesh), held).compile()

    decode = compiled(1)
    return {
        "case": case,
        "kernels": kernels(decode.as_text()),
        "prefill_kernels": kernels(compiled(512).as_text()),
        "cache_copies": cache_copies(decode.as_text(), {shape}),
        "temporary_share": decode.memory_analysis().temp_size_in_bytes / device_bytes(held),
    }


def sampling(case: str, mesh: Mesh) -> dict[str, Any]:
    """`case` is sampling,preset,needs,devices,batch, with needs such as samples+top_k+top_p.

    The share is of the model's weights in bfloat16.
    """
    _, preset, needs, _, batch = case.split(",")
    rows, config, target = int(batch), gj.ModelConfig.preset(preset), _target(case, mesh)
    logits = _shaped(rows, config.vocab_size)
    filters = {name: name in needs.split("+") for name in SamplingFlags._fields}
    settings = jax.eval_shape(lambda: stack_sampling([None] * rows))
    arguments = logits, settings, _shaped(rows, dtype=jnp.int32)
    program = Program(functools.partial(choose, flags=SamplingFlags(**filters)), target)
    text = program.jitted.lower(*_copied(arguments, mesh)).compile().as_text()
    launches, moved = traffic(text)
    weights = Plan(config, target.platform, "bfloat16", None, "bfloat16", 1).memory["weights"]
    return {"case": case, "launches": launches, "bytes": moved, "share": moved / weights}


def training(case: str, mesh: Mesh) -> dict[str, Any]:
    """`case` is training,preset,weights,devices,batch,tokens: the default LoRA, on two layers."""
    _, preset, weights, devices, batch, tokens = case.split(",")
    plan = plan_of(f"{preset},{weights},auto,{devices},1", mesh)
    plan = dataclasses.replace(plan, config=shortened(plan.config, 2))
    target, options = target_of(plan, mesh), TrainingOptions()
    trainer = Trainer(plan.config, plan.params(mesh), target, options, cross_entropy)
    step = trainer.lower(Padding(int(batch), int(tokens)).largest()).compile()
    return {
        "case": case,
        "peak": peak_bytes(step),
        "temporary_bytes": step.memory_analysis().temp_size_in_bytes,
        "table_copies": table_copies(step.as_text(), plan, mesh),
        "largest_gather": largest_gather(step.as_text()),
    }


def grpo(case: str, mesh: Mesh) -> dict[str, Any]:
    """`case` is grpo,preset,weights,devices,completions,tokens: every layer, with the KL term.

    The rollouts' KV cache is freed before this pass, and is an ordinary case.
    """
    _, preset, weights, devices, completions, tokens = case.split(",")
    plan = plan_of(f"{preset},{weights},auto,{devices},1", mesh)
    target, loss = target_of(plan, mesh), GrpoLoss(beta=0.04, temperature=1.0)
    trainer = Trainer(plan.config, plan.params(mesh), target, TrainingOptions(), loss)
    step = trainer.lower(Packing(int(completions), int(tokens), target).largest()).compile()
    peak = peak_bytes(step) + device_bytes(trainer.abstract_state.moments)
    return {"case": case, "peak": peak, "memory": parse_devices(devices)[0].memory}


def own_loss(case: str, mesh: Mesh) -> dict[str, Any]:
    """`case` is own_loss,preset,weights,devices,batch,tokens: a LoRA's gradient under `jax.jit`."""
    _, preset, weights, devices, batch, tokens = case.split(",")
    plan = plan_of(f"{preset},{weights},auto,{devices},1", mesh)
    config, params, target = plan.config, plan.params(mesh), target_of(plan, mesh)
    trainer = Trainer(config, params, target, TrainingOptions(), cross_entropy)

    def loss(factors: Any, params: gj.Params, ids: jax.Array) -> jax.Array:
        return -gj.token_logprobs(config, attach(config, params, factors, trainer.lora), ids).mean()

    ids = _copied(_shaped(int(batch), int(tokens), dtype=jnp.int32), mesh)
    with mock.patch("jax.default_backend", lambda: target.platform):  # As on that machine.
        step = jax.jit(jax.value_and_grad(loss)).lower(
            trainer.abstract_state.trainable, params, ids
        )
    memory = parse_devices(devices)[0].memory
    return {"case": case, "peak": peak_bytes(step.compile()), "memory": memory}


def traffic(text: str) -> tuple[int, int]:
    """The fusions that a program runs, and the bytes of their operands and results.

    XLA's own count takes a loop's body once. This takes it as often as it runs.
    """
    bodies = computations(text)

    def of(body: str) -> tuple[int, int]:
        lines = re.findall(r"(%[\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", body)
        sizes = {name: _bytes(result) for name, result, *_ in lines}
        launches = moved = 0
        for name, _, operation, operands, rest in lines:
            if operation == "while":
                loop = dict(re.findall(r"(body|condition)=(%[\w.-]+)", rest))
                turns = _turns(rest, bodies[loop["condition"]])
                inner = of(bodies[loop["body"]])
                launches, moved = launches + turns * inner[0], moved + turns * inner[1]
            elif operation in ("fusion", "reduce", "reshape", "copy", "copy-start"):
                read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
                launches, moved = launches + 1, moved + read + sizes[name]
        return launches, moved

    return of(next(body for name, body in bodies.items() if name.startswith("ENTRY")))


def _turns(attributes: str, condition: str) -> int:
    """A GPU's compiler states them. On a TPU they are the bound in the loop's condition."""
    stated = re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes)
    (turns,) = stated or re.findall(r" constant\((\d+)\)", condition)
    return int(turns)


def _bytes(result: str) -> int:
    """In the device's main memory. A TPU keeps what is marked S(1) on the chip."""
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]+)\](\S*)", result)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, shape.split(",")))
        for bits, shape, layout in arrays
        if "S(1)" not in layout
    )


def _target(case: str, mesh: Mesh) -> Target:
    chip = parse_devices(case.split(",")[3])[0]
    return Target(
        chip.platform,
        mesh if mesh.size > 1 else None,
        attention="fused" if chip.bfloat16 else "xla",
        native_bfloat16=chip.bfloat16,
    )


def _shaped(*shape: int, dtype: Any = jnp.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _placed(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(lambda leaf, where: leaf.update(sharding=where), shapes, shardings)


def _copied(shapes: Any, mesh: Mesh) -> Any:
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: leaf.update(sharding=everywhere), shapes)


PARTS = {
    "attention": attention,
    "sampling": sampling,
    "training": training,
    "grpo": grpo,
    "own_loss": own_loss,
}
