"""Say whether a model fits a device, and how fast it can be, before any download."""

import argparse
import json
import math

from gemma_jax import sharding
from gemma_jax.api.options import PlacementOptions
from gemma_jax.checkpoints.resolve import read_base_precision, read_config
from gemma_jax.cli import flags
from gemma_jax.devices.diagnostics import missing_triton
from gemma_jax.devices.placement import USUAL_CONTEXT, settle
from gemma_jax.devices.plan import CHIPS, Plan, gib, parse_devices
from gemma_jax.errors import GemmaJaxError, counted, whole_number

_MAX_ROWS = 2**31 - 1  # Rows are indexed by an int32.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a preset such as gemma2-9b, a config file, a checkpoint or a hub name")
    add("--device", default="v5e-1", help=f"{', '.join(CHIPS)}, with a count (default: v5e-1)")
    add("--context", type=int, help=f"tokens in a row (default: up to {USUAL_CONTEXT})")
    add("--batch", type=int, default=1, help="rows (default: 1)")
    helps = {"mesh": "such as data=2,model=4 (default: auto)"}
    flags.add_flags(parser, PlacementOptions, without=("attention",), helps=helps)
    parser.set_defaults(dtype="auto", cache_dtype="auto", mesh="auto")
    add("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(args: argparse.Namespace) -> None:
    chip, count = parse_devices(args.device)
    config = read_config(args.model)
    config.check_generates("plan")
    context = min(config.context_length, USUAL_CONTEXT) if args.context is None else args.context
    if whole_number("--context", context, 1) > config.context_length:
        raise GemmaJaxError(f"This model's context is {config.context_length:,}. Lower --context.")
    dtype, quantize = read_base_precision(args.model).or_given(args.dtype, args.quantize)
    no_kernels = missing_triton() if chip.platform == "gpu" and chip.bfloat16 else None
    wanted = Plan(
        config,
        chip.platform,
        dtype,
        quantize,
        args.cache_dtype,
        context,
        whole_number("--batch", args.batch, 1, _MAX_ROWS),
        sharding.mesh_shape(args.mesh, config, count),
        attention="xla" if no_kernels else "auto",
    )
    plan = settle(wanted, chip.memory, chip.bfloat16, "bfloat16")
    fits = plan.total <= chip.memory
    limit = plan.speed_limit(chip.bandwidth)
    remedies = [] if fits else plan.remedies(chip.memory)
    sizes = plan.memory | {"total": plan.total, "available": math.floor(chip.memory)}
    if args.json:
        verdict = {"fits": fits, "tokens_per_second_limit": limit, "would_fit_with": remedies}
        print(json.dumps({"bytes_per_device": sizes, **verdict}))
        return
    data, model = plan.mesh_shape
    shape = f"{plan.batch} x {counted(context, 'token')}"
    print(f"{args.model} in {plan.quantize or plan.dtype}, {shape}")
    print(f"On each device of {args.device} (data={data},model={model}):")
    for part, size in sizes.items():
        print(f"  {part:<10}{gib(size):>12}")
    print("It fits." if fits else "It doesn't fit.")
    if not fits:
        print("It would with:", "\n            or ".join(remedies) or "a larger device")
    print(f"Memory bandwidth limits decoding at this length to {limit:,.0f} tokens/s.")
    if no_kernels:
        print(f"This counts no kernels. {no_kernels}")
