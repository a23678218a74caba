"""Compile the engine's programs with XLA's GPU compiler, with no GPU, and report on them.

A case is preset,weights,cache,devices,rows, and then maybe tokens, and then maybe "xla" for no
kernels. The weights, cache and rows may be "auto". A count after the card makes a mesh: "l4-2".

The first run installs the compiler beside the environment, about 220 MB. Nothing is run and nothing
is autotuned, so this shows memory and waits, not speed, and a real card may choose other kernels.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cores: int
    threads_per_core: int
    shared_kib: int  # For each core. A block may have all but 1 KiB, or on a T4 all.
    l2_mib: int


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 1024, 64, 4),
    "l4": Card("NVIDIA L4", (8, 9), 58, 1536, 100, 48),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 164, 40),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228, 50),
}
# The models that the README, the notebooks and docs/gemma4.md name.
CASES = [
    "gemma2-2b,auto,auto,t4,auto,512",
    "gemma2-2b,auto,auto,t4,1",
    "gemma2-2b,auto,auto,t4-2,auto,512",
    "gemma2-2b,bfloat16,bfloat16,t4-2,1",
    "gemma2-2b,auto,auto,l4,auto,512",
    "gemma2-2b,auto,auto,h100,auto",
    "gemma4-e2b,auto,auto,t4,auto,512",
    "gemma4-e2b,auto,auto,t4,auto",
    "gemma4-e2b,auto,auto,t4-2,auto,512",
    "gemma4-e2b,auto,auto,t4-2,1",
    "gemma4-e2b,auto,auto,l4,auto",
    "gemma4-e2b,auto,auto,h100,auto",
    "gemma4-e4b,int8,auto,t4,auto,512",
    "gemma4-e4b,int8,auto,l4,auto,512",
    "gemma4-e4b,auto,auto,l4,1,131072,xla",
    "gemma2-9b,int8,auto,t4,auto,512",
    "gemma2-9b,auto,auto,t4-2,1",
    "gemma2-9b,int8,int8,l4,auto,8192,xla",
    "gemma2-9b,int4,bfloat16,l4-2,4",
    "gemma2-9b,auto,auto,h100,auto,512",
    "gemma3-12b,int4,auto,t4,auto,512",
    "gemma3-12b,int4,auto,t4-2,auto,512",
    "gemma3-12b,int4,auto,l4,auto,512",
    "gemma3-270m,auto,auto,t4,auto,512",
    "training,gemma2-2b,auto,t4,8,256",
    "training,gemma4-e2b,auto,t4-2,8,256",
    "grpo,gemma2-2b,auto,t4,8,512",
    "own_loss,gemma2-2b,auto,t4,4,1024",
]


def install_compiler() -> Path:
    """Beside the environment, not in it: there JAX would look for a GPU at each start."""
    version = metadata.version("jaxlib")
    folder = Path(sys.prefix, f"gpu-compiler-{version}")
    if not (folder / "whole").exists():
        packages = [f"jax-cuda12-plugin=={version}", f"jax-cuda12-pjrt=={version}"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        command = [*pip, "--target", str(folder), *packages, "nvidia-cuda-nvcc-cu12"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        (folder / "whole").touch()
    return folder


def description(card: Card, memory: float, bandwidth: float) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    block_kib = card.shared_kib - 1 if card.capability >= (8, 0) else card.shared_kib
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32
          threads_per_core_limit: {card.threads_per_core} core_count: {card.cores}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {block_kib << 10}
          shared_memory_per_core: {card.shared_kib << 10} fpus_per_core: 128 clock_rate_ghz: 1.6
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: {int(bandwidth)} device_memory_size: {int(memory)}
          l2_cache_size: {card.l2_mib << 20}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
          driver_version: "12.9.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0"
        }}
        platform_name: "CUDA" device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
    """


def is_wrong(row: dict[str, Any]) -> bool:
    is_misplanned = "planned" in row and abs(row["planned"] / row["peak"] - 1) > 0.05
    is_too_large = "memory" in row and row["peak"] > row["memory"]
    return is_misplanned or is_too_large or bool(row.get("table_copies"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"such as {CASES[0]}")
    parser.add_argument("--layers", type=int, help="compile only the first layers")
    parser.add_argument("--decode-only", action="store_true", help="compile no other program")
    parser.add_argument("--no-scoring", action="store_true", help="only decode and prefill")
    parser.add_argument("--first-token", action="store_true", help="only time that compiling")
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    return parser.parse_intermixed_args()


def main() -> None:
    args, folder = parse_arguments(), install_compiler()
    sys.path.append(str(folder))
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={folder}/nvidia/cuda_nvcc"

    # JAX reads all three as it loads.
    import jax
    import numpy as np
    from jax.experimental import topologies

    from benchmarks.compiled import compile_case, first_token_seconds, table
    from benchmarks.parts import PARTS
    from gemma_jax.devices.plan import CHIPS, parse_devices
    from gemma_jax.sharding import AXES

    rows = []
    for case in args.cases:
        chip, count = parse_devices(case.split(",")[3])
        card = next(name for name in CARDS if CHIPS[name] == chip)
        text = description(CARDS[card], chip.capacity, chip.bandwidth)
        topology = f"1x1x{count}"
        found = topologies.get_topology_desc(card, "cuda", topology=topology, target_config=text)
        mesh = jax.sharding.Mesh(np.array(found.devices)[None], AXES)
        # From JAX 0.12, Pallas compiles a kernel itself, for the card that it finds named here.
        device = jax.sharding.AbstractDevice(CARDS[card].name, None, "cuda")
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=device)
        ):
            if part := PARTS.get(case.split(",")[0]):
                rows.append(part(case, mesh))
            elif args.first_token:
                rows.append({"case": case, "first_token_seconds": first_token_seconds(case, mesh)})
            else:
                prefill, scoring = not args.decode_only, not args.no_scoring
                rows.append(compile_case(case, mesh, args.layers, prefill, scoring))
        print(rows[-1], file=sys.stderr)
    heading = f"JAX {jax.__version__}\n\n"
    print(json.dumps(rows) if args.json else heading + table(rows))
    if failed := [case for case, row in zip(args.cases, rows, strict=True) if is_wrong(row)]:
        sys.exit(f"These copy a table or don't fit, or `plan` is over 5% off: {' '.join(failed)}")


if __name__ == "__main__":
    main()
