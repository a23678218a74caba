"""Accelerators by name: the memory that they report, and their data sheets' bandwidth."""

import os
import re
from dataclasses import dataclass

import jaxlib.version
from packaging.version import Version

from gemma_jax.errors import GemmaJaxError, real_number

GIB = 1 << 30
LARGE_GPU_SHARE = 0.9  # CUDA and its libraries need some of the card too.


@dataclass(frozen=True)
class Chip:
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
