"""PyTorch state dictionaries: Hugging Face's and gemma_pytorch's, plain or quantised."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

from gemma_jax.checkpoints.checkpoint import Checkpoint, Origin, TowerSource, assemble, first_few
from gemma_jax.checkpoints.files import file_kind, first_bytes, optional_json, parsing, read_json
from gemma_jax.checkpoints.hf.config import config_from_json, hf_sampling, hf_stop_ids
from gemma_jax.checkpoints.hf.containers import read_safetensors, read_torch
from gemma_jax.checkpoints.hf.quantized import dequantize, read_quantization, scaled_int8
from gemma_jax.checkpoints.shapes import Shapes, config_for
from gemma_jax.checkpoints.sources import shard_names
from gemma_jax.checkpoints.tensor import Tensor, same_values
from gemma_jax.checkpoints.tensor_names import hf_key, is_text, is_tower, is_unused, plain_key
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError

_MATRIX = re.compile(r"(_proj|embed_tokens|lm_head|lora_[AB](\.default)?)\.weight$")


def read_state_dict(path: Path, given: ModelConfig | None) -> Checkpoint:
    folder = path.parent
    fields = optional_json(folder / "config.json")
    generation_file = folder / "generation_config.json"
    generation = optional_json(generation_file)
    if generation_file.exists():
        sampling = hf_sampling(generation, generation_file)
    else:  # As transformers does.
        sampling = hf_sampling(fields, folder / "config.json")
    refuse_known(folder, "field", [key for key, value in fields.items() if type(value) is dict])
    with parsing(folder / "config.json"):
        config = config_from_json(fields) if fields and not given else None
        quantization = read_quantization(folder, fields)
        stop_ids = tuple(hf_stop_ids(fields, generation))
        history = tuple(fields.get("gemma_jax_history", ()))
    stored = read_tensors(path)
    keys = stored_keys(path) if file_kind(path) == "json" else list(stored)
    found = _by_plain_key(stored)
    if any(".lora_" in key for key in found):
        raise GemmaJaxError(
            f"{path} holds LoRA tensors that were never merged. Save the adapter with PEFT's "
            "save_pretrained and pass its folder, or call merge_and_unload() before saving."
        )
    with parsing(path):
        dequantize(found, quantization)
        _decode_gemma_pytorch(found)
        config = config or _config_from_shapes(path, found, given)
    used = {key: tensor for key, tensor in found.items() if not is_unused(config, key)}
    checkpoint = assemble(config, used, lambda name: plain_key(hf_key(config, name)))
    return dataclasses.replace(
        checkpoint,
        stop_ids=stop_ids,
        history=history,
        origin=_origin(path, keys, multimodal="text_config" in fields),
        sampling=sampling,
    )


def read_tensors(path: Path, part: Literal["all", "text", "towers"] = "text") -> dict[str, Tensor]:
    """The tensors in one file, or in the shards of an index that hold that part of the model."""
    files = [path]
    if file_kind(path) == "json":
        files = [path.parent / name for name in shard_names(path, part)]
    tensors: dict[str, Tensor] = {}
    for file in files:
        reader = {"safetensors": read_safetensors, "torch": read_torch}.get(file_kind(file))
        if reader is None:
            refuse_known(file, "file", [file.name])
            refuse_known(file, "start", [first_bytes(file, 64).decode("latin-1")])
            raise GemmaJaxError(
                f"{file} is not a safetensors, PyTorch or GGUF file, or its start is damaged."
            )
        for key, tensor in reader(file).items():
            _add(tensors, key, tensor)
    refuse_known(path, "tensor", tensors)
    if empty := [key for key, tensor in tensors.items() if _is_ungathered(key, tensor)]:
        raise GemmaJaxError(
            f"{path} has empty or flattened tensors ({first_few(empty)}): it was saved under "
            "DeepSpeed ZeRO-3 or FSDP without gathering the shards. Recover them with the run's "
            "zero_to_fp32.py, or save again with stage3_gather_16bit_weights_on_model_save or "
            "FULL_STATE_DICT."
        )
    return tensors


def _is_ungathered(key: str, tensor: Tensor) -> bool:
    if not key.endswith(".weight") or not is_text(key):
        return False
    return 0 in tensor.shape or (len(tensor.shape) == 1 and bool(_MATRIX.search(key)))


def stored_keys(path: Path) -> list[str]:
    """The keys in one file, or all that an index lists, even of shards that aren't downloaded."""
    if file_kind(path) != "json":
        return list(read_tensors(path))
    with parsing(path):
        return list(read_json(path)["weight_map"])


def _origin(path: Path, keys: list[str], multimodal: bool) -> Origin:
    has_towers = any(map(is_tower, keys))
    if not has_towers or not multimodal:  # Without their config, transformers couldn't load them.
        return Origin(multimodal=multimodal, skipped_towers=has_towers)
    shards = shard_names(path, "towers") if file_kind(path) == "json" else []
    files = [path, *(path.parent / name for name in ("config.json", *shards))]
    return Origin(multimodal=True, towers=TowerSource(path.absolute()).watching(files))


def _by_plain_key(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = {key: tensor for key, tensor in stored.items() if is_text(key)}
    # A Lightning module keeps the model under a name of its author's choice.
    holders = {key.partition(".")[0] for key in stored}
    holder = f"{holders.pop()}." if len(holders) == 1 else ""
    found: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        _add(found, plain_key(key.removeprefix(holder)), tensor)
    return found


def _add(tensors: dict[str, Tensor], key: str, tensor: Tensor) -> None:
    earlier = tensors.setdefault(key, tensor)
    if not same_values(earlier, tensor):
        raise GemmaJaxError(
            f"{earlier.label} and {tensor.label} are the same weight, with different values. "
            "Save one model alone, into an empty folder."
        )


def _decode_gemma_pytorch(found: dict[str, Tensor]) -> None:
    """Apply its int8 scales and split its fused projections."""
    for key in [key for key in found if key.endswith(".weight_scaler")]:
        weight = key.removesuffix("_scaler")
        found[weight] = scaled_int8(found[weight], found.pop(key), 1)
    fused = [key for key in found if key.endswith(".qkv_proj.weight")]
    for key in fused:
        tensor = found.pop(key)
        queries = found[key.replace("qkv_", "o_")].shape[1]
        rows = tensor.shape[0]
        if rows <= queries:
            raise ValueError(f"{tensor.label} has no rows for keys and values")
        values_start = (queries + rows) // 2
        found[key.replace("qkv_", "q_")] = tensor.row_range(0, queries)
        found[key.replace("qkv_", "k_")] = tensor.row_range(queries, values_start)
        found[key.replace("qkv_", "v_")] = tensor.row_range(values_start, rows)


def _config_from_shapes(
    path: Path, found: dict[str, Tensor], given: ModelConfig | None
) -> ModelConfig:
    def shape(module: str) -> tuple[int, ...]:
        tensor = found.get(f"{module}.weight")
        return tensor.shape if tensor else ()

    matrices = [f"layers.0.{name}_proj" for name in ("mlp.up", "self_attn.q", "self_attn.k")]
    if missing := [name for name in ("embed_tokens", *matrices) if not shape(name)]:
        raise GemmaJaxError(f"{path} has no {missing[0]}.weight: it is not a Gemma or Llama model.")
    vocab_size, width = shape("embed_tokens")
    layers = {match[1] for key in found if (match := re.match(r"layers\.(\d+)\.", key))}
    post_norms = bool(shape("layers.0.pre_feedforward_layernorm"))
    head_norm = shape("layers.0.self_attn.q_norm")
    mlp, queries, keys = (shape(name)[0] for name in matrices)
    shapes = Shapes(len(layers), width, mlp, queries, keys, post_norms, bool(head_norm))
    return config_for(shapes, vocab_size, given)
