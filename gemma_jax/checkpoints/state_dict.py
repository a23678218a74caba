"""PyTorch state dictionaries: Hugging Face's and gemma_pytorch's, in any container."""

import dataclasses
from pathlib import Path

from gemma_jax.checkpoints.checkpoint import Checkpoint, assemble
from gemma_jax.checkpoints.files import file_kind, optional_json, parsing
from gemma_jax.checkpoints.hf_config import config_from_hf, hf_stop_ids
from gemma_jax.checkpoints.locate import shard_names
from gemma_jax.checkpoints.names import IGNORED, bare, hf_module
from gemma_jax.checkpoints.safetensors_file import read_safetensors
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.config import ModelConfig


def read_tensors(path: Path) -> dict[str, Tensor]:
    if file_kind(path) == "json":
        return {k: v for n in shard_names(path) for k, v in read_tensors(path.parent / n).items()}
    return read_safetensors(path)


def read_state_dict(path: Path, config: ModelConfig | None) -> Checkpoint:
    fields = optional_json(path.parent / "config.json")
    with parsing(path.parent / "config.json"):
        config = config or config_from_hf(fields)
        stop_ids = hf_stop_ids(fields, optional_json(path.parent / "generation_config.json"))
    found = {bare(key): t for key, t in read_tensors(path).items() if not IGNORED.search(key)}
    checkpoint = assemble(config, found, lambda name: bare(f"{hf_module(config, name)}.weight"))
    return dataclasses.replace(checkpoint, stop_ids=tuple(stop_ids))
