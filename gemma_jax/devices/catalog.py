"""Accelerators by name: their memory and its bandwidth, from their makers' data sheets."""

import re
from dataclasses import dataclass

from gemma_jax.errors import GemmaJaxError

GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    platform: str
    memory: float  # Bytes that a program can use.
    bandwidth: float  # Bytes a second.
    kind: str  # A pattern for JAX's `device_kind`.
    bfloat16: bool = True


def _tpu(gib: float, bandwidth: float, kind: str) -> Chip:
    return Chip("tpu", gib * GIB, bandwidth * 1e9, kind)


def _gpu(gib: float, bandwidth: float, kind: str, bfloat16: bool = True) -> Chip:
    # JAX takes 75% of a card unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
    return Chip("gpu", 0.75 * gib * GIB, bandwidth * 1e9, kind, bfloat16)


CHIPS = {
    "v2": _tpu(7.48, 350, "TPU v2"),  # One core, which is what JAX calls a device on v2 and v3.
    "v3": _tpu(15.48, 450, "TPU v3"),
    "v4": _tpu(30.75, 1200, "TPU v4$"),
    "v5e": _tpu(15.75, 819, "TPU v5 lite|TPU v5e"),
    "v5p": _tpu(95, 2765, "TPU v5p?$"),
    "v6e": _tpu(31.25, 1640, "TPU v6 lite|TPU v6e"),
    "t4": _gpu(15, 320, r"\bT4\b", bfloat16=False),
    "l4": _gpu(22.5, 300, r"\bL4\b"),
    "a100-40gb": _gpu(40, 1555, "A100.*40GB"),
    "a100-80gb": _gpu(80, 2039, "A100-SXM.*80GB"),
    "h100": _gpu(79.6, 3350, "H100 80GB HBM3"),
    "h200": _gpu(140, 4800, "H200"),
}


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
    return next((chip for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)
