"""A Hugging Face folder. The weights come last, so one that is cut short never loads."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gemma_jax.checkpoints.checkpoint import (
    Checkpoint,
    config_differences,
    exported_stop_ids,
    first_few,
)
from gemma_jax.checkpoints.hf.config import config_from_hf, config_to_hf
from gemma_jax.checkpoints.hf.safetensors_file import write_safetensors
from gemma_jax.checkpoints.stream import Block
from gemma_jax.checkpoints.tensor_names import hf_key, stored_shape
from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.text.exported import exported_files
from gemma_jax.text.gguf_write import stops_of_unknown_name
from gemma_jax.text.tokenizer import Tokenizer

SHARD_BYTES = 20 * 10**9


def write_hf(
    folder: Path, checkpoint: Checkpoint, dtype: np.dtype, blocks: Iterator[Block]
) -> None:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    fields = config_to_hf(config)
    if lost := config_differences(config, config_from_hf(fields)):
        raise GemmaJaxError(
            f"transformers' {config.family} can't express this model's {', '.join(lost)}. "
            "Save it in the orbax format."
        )
    ids: dict[str, Any] = {}
    if tokenizer is not None:
        for file, data in exported_files(tokenizer).items():
            (folder / file).write_bytes(data)
        ids["bos_token_id"] = tokenizer.token_id(tokenizer.special_tokens.get("bos_token", ""))
        pad = tokenizer.token_id(tokenizer.special_tokens.get("pad_token", ""))
        ids["pad_token_id"] = pad if pad is not None and pad < config.vocab_size else None
    stop_ids = list(exported_stop_ids(checkpoint))
    fields |= ids | {"eos_token_id": _single_eos(tokenizer, stop_ids)}
    fields |= {"dtype": dtype.name, "torch_dtype": dtype.name}
    if checkpoint.history:
        fields["gemma_jax_history"] = checkpoint.history
    _write_json(folder / "config.json", fields)
    generation = ids | {"eos_token_id": stop_ids or None} | checkpoint.sampling
    _write_json(folder / "generation_config.json", generation)

    shards: list[dict[str, str]] = [{}]  # Each maps our names to theirs.
    sizes = {name: math.prod(t.shape) * dtype.itemsize for name, t in checkpoint.tensors.items()}
    for name, size in sizes.items():
        if shards[-1] and size + sum(sizes[held] for held in shards[-1]) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = hf_key(config, name)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        tensors = {key: checkpoint.tensors[name] for name, key in shard.items()}
        count = sum(1 for tensor in tensors.values() for _ in tensor.blocks())
        values = (block.values for block in itertools.islice(blocks, count))
        shapes = {key: stored_shape(config, checkpoint.specs[name]) for name, key in shard.items()}
        write_safetensors(folder / f"model{part}.safetensors", shapes, dtype, values)
        files |= dict.fromkeys(tensors, f"model{part}.safetensors")
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        _write_json(folder / "model.safetensors.index.json", index)


def _single_eos(tokenizer: Tokenizer | None, stop_ids: list[int]) -> int | None:
    """llama.cpp's converter passes over a list in config.json, and llama.cpp then takes token 2."""
    if not stop_ids:
        return None
    if tokenizer is None:
        return stop_ids[0]
    eos = tokenizer.eos_id if tokenizer.eos_id in stop_ids else stop_ids[0]
    if lost := [i for i in stops_of_unknown_name(tokenizer, stop_ids) if i != eos]:
        warn(
            f"transformers will stop at {first_few(repr(tokenizer.piece(i)) for i in lost)}, but "
            "llama.cpp's converter drops such a stop. For llama.cpp, use the gguf format."
        )
    return eos


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")
