"""Random LoRA adapters in PEFT's format, where only their sizes matter."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.tensor_names import hf_module
from gemma_jax.model.params import tensor_specs


def write_random_adapter(base: str | Path, folder: Path, rank: int, size: float = 0.03) -> Path:
    """On every matrix of every layer."""
    config, rng, tensors = open_checkpoint(base).config, np.random.default_rng(rank), {}
    for name, spec in tensor_specs(config).items():
        if spec.role == "matrix" and name.startswith("layers."):
            outputs, inputs = spec.shape
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                key = f"base_model.model.{hf_module(config, name)}.lora_{factor}.weight"
                tensors[key] = size * rng.standard_normal(shape, np.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    modules = sorted({key.split(".")[-3] for key in tensors})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
