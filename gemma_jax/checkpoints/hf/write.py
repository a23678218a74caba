"""A Hugging Face folder. The weights come last, so one that is cut short never loads."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gemma_jax.checkpoints.checkpoint import (
    Checkpoint,
    config_differences,
    exported_stop_ids,
    first_few,
)
from gemma_jax.checkpoints.files import write_json
from gemma_jax.checkpoints.hf.config import config_from_hf, config_to_hf, multimodal_config
from gemma_jax.checkpoints.hf.containers import write_safetensors
from gemma_jax.checkpoints.hf.towers import Towers
from gemma_jax.checkpoints.stream import Block
from gemma_jax.checkpoints.tensor_names import hf_key, stored_shape
from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.text.exported import exported_files
from gemma_jax.text.gguf import stops_of_unknown_name
from gemma_jax.text.tokenizer import Tokenizer

SHARD_BYTES = 20 * 10**9


def write_hf(
    folder: Path,
    checkpoint: Checkpoint,
    towers: Towers | None,
    dtype: np.dtype,
    blocks: Iterator[Block],
) -> None:
    """`blocks` are those of the checkpoint's tensors, and then of the towers'."""
    config = checkpoint.config
    _write_configs(folder, checkpoint, towers, dtype)
    files = exported_files(checkpoint.tokenizer) if checkpoint.tokenizer else {}
    for name, data in (files | (towers.processor_files if towers else {})).items():
        (folder / name).write_bytes(data)

    tensors, shapes = {}, {}
    for name, tensor in checkpoint.tensors.items():
        key = towers.text_key(hf_key(config, name)) if towers else hf_key(config, name)
        tensors[key], shapes[key] = tensor, stored_shape(config, checkpoint.specs[name])
    if towers:
        tensors |= towers.tensors
        shapes |= towers.shapes
    sizes = {key: math.prod(shape) * dtype.itemsize for key, shape in shapes.items()}
    shards = _shards(sizes)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = f"model{part}.safetensors"
        count = sum(1 for key in keys for _ in tensors[key].blocks())
        values = (block.values for block in itertools.islice(blocks, count))
        write_safetensors(folder / file, {key: shapes[key] for key in keys}, dtype, values)
        weight_map |= dict.fromkeys(keys, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def _write_configs(
    folder: Path, checkpoint: Checkpoint, towers: Towers | None, dtype: np.dtype
) -> None:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    ids: dict[str, int | None] = {}
    if tokenizer is not None:
        ids["bos_token_id"] = tokenizer.token_id(tokenizer.special_tokens.get("bos_token", ""))
        pad = tokenizer.token_id(tokenizer.special_tokens.get("pad_token", ""))
        ids["pad_token_id"] = pad if pad is not None and pad < config.vocab_size else None
    stop_ids = list(exported_stop_ids(checkpoint))
    eos = {"eos_token_id": _single_eos(tokenizer, stop_ids)}
    if towers:  # Its pad_token_id stays: Gemma 4 gives an image's tokens that id's per-layer input.
        fields = multimodal_config(towers.config, config_to_hf(config) | eos) | eos
    else:
        fields = config_to_hf(config) | ids | eos
    if lost := config_differences(config, config_from_hf(fields)):
        raise GemmaJaxError(
            f"transformers' {config.family} can't express this model's {', '.join(lost)}. "
            "Save it in the orbax format."
        )
    fields |= {"dtype": dtype.name, "torch_dtype": dtype.name}
    if checkpoint.history:
        fields["gemma_jax_history"] = checkpoint.history
    write_json(folder / "config.json", fields)
    generation = ids | {"eos_token_id": stop_ids or None} | checkpoint.sampling
    write_json(folder / "generation_config.json", generation)


def _shards(sizes: dict[str, int]) -> list[list[str]]:
    """The keys in order, in runs of at most `SHARD_BYTES`."""
    shards: list[list[str]] = [[]]
    filled = 0
    for key, size in sizes.items():
        if shards[-1] and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(key)
        filled += size
    return shards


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
