"""Compile prefill and decode for TPUs, with no TPU, and report what the compiler made of them.

Needs libtpu, which scripts/test installs. Nothing is run, so this shows memory and
communication, not speed.
"""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

# Without these libtpu asks a cloud metadata server what machine it is on.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # It locks a chip for one process; we use none.
if (_library := Path(sys.prefix, "tpu-compiler/libtpu/libtpu.so")).exists():
    os.environ["TPU_LIBRARY_PATH"] = str(_library)

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

import gemma_jax as gj
from benchmarks.compiled import compile_case, peak_bytes, table
from benchmarks.parts import PARTS
from gemma_jax import sharding
from gemma_jax.devices.plan import GIB, Plan
from gemma_jax.ops.target import Target
from gemma_jax.train.batching import Padding
from gemma_jax.train.objectives.sft import cross_entropy
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer

# preset, weights, cache, devices, batch
CASES = [
    "gemma2-2b,bfloat16,bfloat16,v5e-1,1",
    "gemma2-2b,bfloat16,bfloat16,v5e-1,8",
    "gemma2-9b,int8,bfloat16,v5e-1,1",
    "gemma2-27b,int4,bfloat16,v6e-1,1",
    "gemma2-27b,bfloat16,bfloat16,v5e-8,1",
]
_TOPOLOGIES = {"v5e-8": "v5e:2x4", "v5e-4": "v5e:2x2", "v6e-4": "v6e:2x2", "v4-8": "v4:2x2x1"}


def tpu_mesh(name: str) -> Mesh:
    if name in _TOPOLOGIES:
        found = topologies.get_topology_desc(_TOPOLOGIES[name], "tpu")
    else:
        one_chip = name.replace("-1", ":1x1")
        found = topologies.get_topology_desc(one_chip, "tpu", chips_per_host_bounds=(1, 1, 1))
    return Mesh(np.array(found.devices)[None], sharding.AXES)


def lora_peak(layers: int | None) -> int:
    """A training step of Gemma 2 2B on 2,048 tokens on one v5e, with the default LoRA."""
    config, mesh = gj.ModelConfig.preset("gemma2-2b"), tpu_mesh("v5e-1")
    config = dataclasses.replace(config, layer_kinds=config.layer_kinds[:layers])
    params = Plan(config, "tpu", "bfloat16", None, "bfloat16", 2048).params(mesh)
    trainer = Trainer(config, params, Target("tpu", mesh), TrainingOptions(), cross_entropy)
    return peak_bytes(trainer.lower(Padding(1, 2048).largest()).compile())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"such as {CASES[0]}")
    parser.add_argument("--layers", type=int, help="compile only the first layers")
    parser.add_argument("--decode-only", action="store_true", help="leave out prefill and `plan`")
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    parser.add_argument("--lora", action="store_true", help="compile a training step instead")
    args = parser.parse_intermixed_args()
    if args.lora:
        return print(
            f"LoRA on gemma2-2b, 2,048 tokens, v5e-1: {lora_peak(args.layers) / GIB:.2f} GiB"
        )
    rows = []
    for case in args.cases:
        mesh, part = tpu_mesh(case.split(",")[3]), PARTS.get(case.split(",")[0])
        if part:
            rows.append(part(case, mesh))
        else:
            rows.append(compile_case(case, mesh, args.layers, prefill=not args.decode_only))
        print(rows[-1], file=sys.stderr)
    heading = f"JAX {jax.__version__}\n\n"
    print(json.dumps(rows) if args.json else heading + table(rows))


if __name__ == "__main__":
    main()
