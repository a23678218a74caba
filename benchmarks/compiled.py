"""Compiles the engine's own programs for a device that isn't there, and reads the result."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.stages import Lowered

import gemma_jax as gj
from benchmarks.lowering import lower_chunks, lower_decode, lower_step
from gemma_jax.devices.placement import settle, target_for
from gemma_jax.devices.plan import GIB, Plan, device_bytes, parse_devices
from gemma_jax.engine.runner import Weights
from gemma_jax.model.params import named_tensors, tensor_specs
from gemma_jax.ops.target import Target

CONTEXT = 8192
_INSTRUCTION = r"(%[\w.-]+) = (?:\w+\[([\d,]*)\]\S*|\(.*?\)) ([\w-]+)\(([^)]*)\)"
_EXCHANGES = "all-gather|all-to-all|collective-permute"
_HANDS_ON = {"bitcast", "call", "conditional", "fusion", "tuple", "while"}


def compile_case(
    case: str, mesh: Mesh, layers: int | None, prefill: bool, scoring: bool = False
) -> dict[str, Any]:
    """Shares are those of the whole model, and `planned` is for the programs that were compiled."""
    plan = plan_of(case, mesh)
    whole = device_bytes((plan.params(mesh), plan.cache(mesh)))
    if layers:
        plan = dataclasses.replace(plan, config=shortened(plan.config, layers))
    target = target_of(plan, mesh)

    decode, decode_seconds = timed_compile(lambda: lower_decode(plan, mesh, target))
    text, memory = decode.as_text(), decode.memory_analysis()
    row = {
        "model": case.split(",")[0],
        "weights": plan.quantize or plan.dtype,
        "devices": case.split(",")[3],
        "batch": plan.batch,
        "context": plan.context,
        "layers": plan.config.num_layers,
        "temporary_bytes": memory.temp_size_in_bytes,
        "temporary_share": memory.temp_size_in_bytes / whole,
        "cache_in_place": memory.alias_size_in_bytes >= device_bytes(plan.cache(mesh)),
        "cache_copies": cache_copies(text, {layer.keys.shape for layer in plan.cache(mesh)}),
        "table_copies": table_copies(text, plan, mesh),
        "host_waits": host_waits(text) if plan.platform == "gpu" else 0,
        "kernels": kernels(text),
        "all_reduces": len(re.findall(r" all-reduce(?:-start)?\(", text)),
        "largest_gather": largest_gather(text),
        "readers": readers(text, partly_read_sizes(plan, mesh)),
        "compile_seconds": decode_seconds,
    }
    if not prefill:
        return row
    prefills = lower_chunks(plan, mesh, target)
    scorings = lower_chunks(plan, mesh, target, scoring=True) if scoring else []
    step = lower_step(plan, mesh, target) if plan.batch == 1 else []
    stages = [(name, lowered.compile()) for name, lowered in prefills + scorings + step]
    largest = max(working_bytes(stage) for _, stage in stages)
    estimates = [
        plan.temporaries.decode(plan.cache_shape),
        plan.temporaries.prefill(plan.cache_shape),
    ]
    estimates += [plan.temporaries.scoring(plan.cache_shape)] if scoring else []
    copies = [table_copies(stage.as_text(), plan, mesh) for _, stage in stages]
    layers = [stage.as_text() for name, stage in stages[: len(prefills)] if name == "run_layer"]
    return row | {
        "peak": max(peak_bytes(decode), memory.argument_size_in_bytes + largest),
        "planned": plan.memory["weights"] + plan.memory["cache"] + max(estimates),
        "planned_temporary_bytes": estimates,
        "stage_bytes": [(name, working_bytes(stage)) for name, stage in stages],
        "table_copies": row["table_copies"] + sum(copies),
        "prefill_kernels": kernels(layers[0]),  # In one layer.
    }


def first_token_seconds(case: str, mesh: Mesh) -> float:
    """The CPU time of all that is compiled before one long prompt's first sampled token."""
    plan = plan_of(case, mesh)
    target, start = target_of(plan, mesh), sum(os.times()[:4])
    lower_chunks(plan, mesh, target)
    lower_step(plan, mesh, target)
    return sum(os.times()[:4]) - start


def plan_of(case: str, mesh: Mesh) -> Plan:
    """`case` is preset,weights,cache,devices,rows, and then maybe tokens, and then maybe "xla".

    With "auto", the weights and the cache are as `load` chooses, and the rows are the most that
    the engine would run.
    """
    preset, weights, cache_dtype, devices, rows, *rest = case.split(",")
    chip, config = parse_devices(devices)[0], gj.ModelConfig.preset(preset)
    quantize = weights if weights.startswith("int") else None
    dtype = weights
    if quantize:
        dtype = "bfloat16" if cache_dtype == "int8" else cache_dtype
    plan = Plan(config, chip.platform, dtype, quantize, cache_dtype, CONTEXT)
    attention = "xla" if rest[1:] == ["xla"] else "auto"
    plan = dataclasses.replace(plan, mesh_shape=mesh.devices.shape, attention=attention)
    plan = settle(plan, chip.memory, chip.bfloat16, "bfloat16")
    plan = dataclasses.replace(plan, context=int(rest[0]) if rest else CONTEXT)
    if rows != "auto":
        return dataclasses.replace(plan, batch=int(rows))
    free = chip.memory - plan.memory["weights"]
    loaded = Weights(config, plan.params(mesh), target_of(plan, mesh), plan.cache_dtype, free)
    return dataclasses.replace(plan, batch=loaded.limits().running_rows(plan.context))


def target_of(plan: Plan, mesh: Mesh) -> Target:
    """With "xla" it has no kernel of any kind, as on a JAX that has no Triton."""
    target = target_for(plan, mesh if mesh.size > 1 else None, plan.attention)
    return dataclasses.replace(target, product_kernels=plan.attention != "xla")


def shortened(config: gj.ModelConfig, layers: int) -> gj.ModelConfig:
    """With both kinds of layer, and one more that shares keys if any of the model's do."""
    kinds = ["global", *config.layer_kinds[: layers - 1]]
    shared = min(1, config.shared_layers)
    return dataclasses.replace(config, layer_kinds=(*kinds, *kinds[:shared]), shared_layers=shared)


def timed_compile(lower: Callable[[], Lowered]) -> tuple[Any, float]:
    """In seconds of CPU, with tracing, and with the assembler that a GPU's compiler starts."""
    start = sum(os.times()[:4])
    return lower().compile(), sum(os.times()[:4]) - start


def working_bytes(compiled: Any) -> int:
    """What a program takes beside its arguments."""
    return peak_bytes(compiled) - compiled.memory_analysis().argument_size_in_bytes


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + fresh_outputs + memory.temp_size_in_bytes


def results(text: str, operations: str) -> list[int]:
    """The count of values in each result of such operations."""
    found = re.findall(rf"= (.*?) (?:{operations})(?:-start)?\(", text)
    shapes = [shape for result in found for shape in re.findall(r"\w\[([\d,]+)\]", result)]
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


def largest_gather(text: str) -> int:
    return max(results(text, _EXCHANGES), default=0)


def table_copies(text: str, plan: Plan, mesh: Mesh) -> int:
    """Arrays that are written to memory with as many values as a table, or a device's part.

    With one layer of Gemma 4, a chunk's logits have as many as its per-layer table. Compile two.
    """
    weights = named_tensors(plan.params(mesh))
    names = [name for name, spec in tensor_specs(plan.config).items() if spec.role == "table"]
    sizes = {math.prod(weights[name].shape) // parts for name in names for parts in (1, mesh.size)}
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    unfused = "".join(body for name, body in computations(text).items() if name not in fused)
    written = results(unfused, f"fusion|convert|copy|transpose|{_EXCHANGES}")
    return sum(size in sizes for size in written)


def computations(text: str) -> dict[str, str]:
    """The body of each, by its name. That of the outermost starts with "ENTRY"."""
    return dict(re.findall(r"^((?:ENTRY )?%[\w.-]+) .*?\{\n(.*?)^\}", text, re.M | re.S))


def cache_copies(text: str, shapes: set[tuple[int, ...]]) -> int:
    """Within main memory. A TPU also moves a small ring to its chip, marked S(1), and back."""
    sizes = set(map(math.prod, shapes))
    text = re.sub(r".*S\(1\).* copy-start\(.*", "", text)
    return sum(size in sizes for size in results(text, "copy|transpose"))


def partly_read_sizes(plan: Plan, mesh: Mesh) -> set[int]:
    """The count of values that a device has of the per-layer table, and of each layer's experts."""
    weights = named_tensors(plan.params(mesh))
    names = [name for name, spec in tensor_specs(plan.config).items() if spec.role == "experts"]
    names += {"layer_inputs.table"} & weights.keys()
    codes = [jax.tree.leaves(weights[name])[0] for name in names]
    return {math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in codes}


def readers(text: str, sizes: set[int]) -> list[str]:
    """The kinds of operation, fused or not, that take an array with one of those counts of values.

    Those that only hand it on are left out.
    """
    found, large = set(), set()
    for name, shape, operation, operands in re.findall(_INSTRUCTION, text):
        if operation not in _HANDS_ON and large & set(re.findall(r"%[\w.-]+", operands)):
            found.add(operation)
        if shape and math.prod(map(int, shape.split(","))) in sizes:
            large.add(name)
    return sorted(found)


def kernels(text: str) -> int:
    return len(re.findall(r'custom_call_target="(tpu_custom_call|[^"]*triton[^"]*)"', text))


def host_waits(text: str) -> int:
    """A GPU sends the host the predicate of each branch, and of each loop of unknown length."""
    loops = re.findall(r" while\(.*", text)
    return text.count(" conditional(") + sum("known_trip_count" not in loop for loop in loops)


def table(rows: list[dict[str, Any]]) -> str:
    """In Markdown, with GiB on each device. Rows from `parts` follow, as they are."""
    columns = {
        "Model": lambda row: row["model"],
        "Weights": lambda row: row["weights"],
        "Devices": lambda row: row["devices"],
        "Rows": lambda row: row["batch"],
        "Tokens": lambda row: f"{row['context']:,}",
        "Compiler": lambda row: f"{row['peak'] / GIB:.2f}" if "peak" in row else "",
        "`plan`": lambda row: f"{row['planned'] / GIB:.2f}" if "peak" in row else "",
        "Decode temporaries": lambda row: f"{row['temporary_share']:.2%}",
        "Cache copies": lambda row: row["cache_copies"] if row["cache_in_place"] else "all",
        "Table copies": lambda row: row["table_copies"],
        "Host waits": lambda row: row["host_waits"],
        "All-reduces": lambda row: row["all_reduces"],
        "Compile, CPU s": lambda row: f"{row['compile_seconds']:.0f}",
    }
    lines = [list(columns), ["---"] * len(columns)]
    lines += [[str(cell(row)) for cell in columns.values()] for row in rows if "model" in row]
    parts = [str(row) for row in rows if "model" not in row]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines if len(lines) > 2), *parts])
