"""A model from a GGUF file: its config from the metadata, and llama.cpp's changes undone."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint, Origin, assemble, first_few
from gemma_jax.checkpoints.families import FAMILIES, Family, periodic_kinds
from gemma_jax.checkpoints.files import (
    COUNT,
    FLAG,
    NUMBER,
    POSITIVE,
    SIZE,
    TOKEN_ID,
    TOKEN_IDS,
    check_values,
    named_by,
    parsing,
)
from gemma_jax.checkpoints.gguf import gemma4
from gemma_jax.checkpoints.gguf.file import read_gguf_file
from gemma_jax.checkpoints.hf.config import SAMPLING, hf_sampling
from gemma_jax.checkpoints.shapes import preset_for, shapes_of
from gemma_jax.checkpoints.sources import gguf_parts
from gemma_jax.checkpoints.tensor import Tensor, same_values
from gemma_jax.checkpoints.tensor_names import gguf_name
from gemma_jax.config import Fields, ModelConfig, Rope
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.layers import rope_frequencies
from gemma_jax.model.params import TensorSpec
from gemma_jax.text.gguf import tokenizer_from_gguf

ARCHITECTURES = ("gemma", "gemma2", "gemma3", "gemma4", "llama")
DIVISORS = "rope_freqs.weight"  # Of the global RoPE's frequencies.
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
# generation_config.json's names, and GGUF's.
GGUF_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
OTHER_SAMPLING = "gemma-jax.generation_config"  # As JSON, the defaults that GGUF has no key for.
_TOWERS = ("v.", "mm.")  # Ollama keeps the vision tower in the model's own file.
_STOPS = tuple(f"tokenizer.ggml.{end}_token_id" for end in ("eos", "eot", "eom"))
_ALL_STOPS = "tokenizer.ggml.eos_token_ids"
# Our name for each of a model's sizes, and GGUF's key for it, after the architecture.
SIZES = {
    "vocab_size": "vocab_size",
    "context_length": "context_length",
    "num_layers": "block_count",
    "width": "embedding_length",
    "mlp_width": "feed_forward_length",
    "num_heads": "attention.head_count",
    "num_kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
# The same, for every name that an error of `ModelConfig` may mention.
_KEYS = SIZES | {
    "shared_mlp_width": "feed_forward_length",
    "global_kv_heads": "attention.head_count_kv",
    "global_head_dim": "attention.key_length",
    "norm_epsilon": "attention.layer_norm_rms_epsilon",
    "window": "attention.sliding_window",
    "attention_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    **gemma4.SIZES,
    **gemma4.EXPERT_SIZES,
    "RoPE's factor": "rope.scaling.factor",
}
_REQUIRED = ("num_layers", "context_length", "width", "mlp_width", "num_heads")
# The values that are acted on before `ModelConfig` can check them.
_EXPECTED = {
    "block_count": SIZE,
    "embedding_length": SIZE,
    "attention.head_count": SIZE,
    "attention.key_length": SIZE,
    "attention.key_length_swa": SIZE,
    "attention.shared_kv_layers": COUNT,
    "attention.sliding_window_pattern": SIZE.or_else(FLAG.listed("a flag for each layer")),
    "rope.freq_base": POSITIVE,
    "rope.freq_base_swa": POSITIVE,
    "rope.global.freq_base": POSITIVE,
    "rope.local.freq_base": POSITIVE,
    "rope.scale_linear": NUMBER,
}
# A model's keys that are read, that the tensors' shapes show, or that aren't for its text.
_KNOWN = (
    r"block_count|(context|embedding|feed_forward)_length|vocab_size|(attn|final)_logit_softcapping"
    r"|attention\.(head_count(_kv)?|(key|value)_length|layer_norm_rms_epsilon|causal)"
    r"|attention\.sliding_window(_pattern)?|rope\.((global\.|local\.)?freq_base(_swa)?)"
    r"|rope\.(dimension_count|scale_linear|scaling\.(type|factor|finetuned|original_context_length))"
    r"|(vision|audio|mm)\..*|tensor_data_layout"
)


def read_gguf(path: Path, given: ModelConfig | None, with_tokenizer: bool) -> Checkpoint:
    """A `given` config takes the place of the one in the metadata."""
    metadata, found = _read_parts(path)
    if "token_embd.weight" not in found:
        problem = "has no token_embd.weight" if found else "holds only a vocabulary, and no weights"
        raise GemmaJaxError(
            f"{path} {problem}. Name a model's GGUF file. This one may serve as the option ",
            Option("tokenizer"),
            ".",
        )
    has_towers = any(name.startswith(_TOWERS) for name in found)
    found = {name: tensor for name, tensor in found.items() if not name.startswith(_TOWERS)}
    divisors = found.pop(DIVISORS, None)
    with parsing(path):
        config = given or _config(metadata, found, divisors)
        config = dataclasses.replace(config, vocab_size=found["token_embd.weight"].shape[0])
        stop_ids = _stop_ids(metadata)
        sampling = _sampling(metadata)
    if config.family == "gemma4":
        found = gemma4.normalize_tensors(config, found)
    checkpoint = assemble(config, found, gguf_name)
    tensors = {
        name: _undo_conversion(config, checkpoint.specs[name], tensor)
        for name, tensor in checkpoint.tensors.items()
    }
    tokenizer = None
    if with_tokenizer and "tokenizer.ggml.tokens" in metadata:
        tokenizer = tokenizer_from_gguf(metadata)
    return dataclasses.replace(
        checkpoint,
        tensors=tensors,
        tokenizer=tokenizer,
        stop_ids=stop_ids,
        sampling=sampling,
        origin=Origin(skipped_towers=has_towers),
    )


def _read_parts(path: Path) -> tuple[Fields, dict[str, Tensor]]:
    """Any part of a split model stands for them all. The first has the metadata."""
    first, *others = (path.with_name(name) for name in gguf_parts(path.name))
    metadata, found = read_gguf_file(first if first.exists() else path)
    count = metadata.get("split.count", 1)
    if count in (0, 1):
        return metadata, found
    if count != 1 + len(others):
        raise GemmaJaxError(
            f"{path} is one part of {count!s:.20}. Give the parts the names that llama-gguf-split "
            "did (NAME-00001-of-0000N.gguf), in one folder."
        )
    if missing := [part.name for part in (first, *others) if not part.exists()]:
        raise GemmaJaxError(f"{path} is one part of {count}. Put {first_few(missing)} beside it.")
    for part in others:
        found |= read_gguf_file(part)[1]
    return metadata, found


def _stop_ids(metadata: Fields) -> tuple[int, ...]:
    check_values(metadata, dict.fromkeys(_STOPS, TOKEN_ID))
    ids = [metadata[key] for key in _STOPS if key in metadata]
    if metadata.get("general.converter") == "gemma-jax":
        check_values(metadata, {_ALL_STOPS: TOKEN_IDS})
        ids += metadata.get(_ALL_STOPS, [])
    return tuple(ids)


def _sampling(metadata: Fields) -> Fields:
    keys = GGUF_SAMPLING | {"suppress_tokens": SUPPRESSED}
    check_values(metadata, {key: SAMPLING[name] for name, key in keys.items()})
    stored = {name: metadata[key] for name, key in keys.items() if key in metadata}
    sampling_keys = {"temperature", "top_k", "top_p", "min_p"}
    if stored.get("temperature") == 0:
        stored = {name: value for name, value in stored.items() if name not in sampling_keys}
        stored["do_sample"] = False
    elif sampling_keys & stored.keys():
        stored["do_sample"] = True
    return stored | hf_sampling(json.loads(metadata.get(OTHER_SAMPLING, "{}")), OTHER_SAMPLING)


def _undo_conversion(config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
    if spec.role == "norm":  # GGUF stores the whole gain, without Gemma's offset of 1.
        return tensor.mapped(lambda gain, _: gain - np.float32(config.norm_offset))
    if not spec.name.endswith(FAMILIES[config.family].gguf_interleaved):
        return tensor
    return tensor.take_rows(np.argsort(interleaved_rows(spec.shape[0], config.head_dim)))


def interleaved_rows(rows: int, head_dim: int) -> np.ndarray:
    """Our row for each of GGUF's. Its RoPE for Llama pairs neighbours, and ours a head's halves."""
    return np.arange(rows).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()


def _config(metadata: Fields, found: dict[str, Tensor], divisors: Tensor | None) -> ModelConfig:
    architecture = metadata.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise GemmaJaxError(
            f"The GGUF file's architecture, {architecture!r:.60}, isn't supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    keys = _KEYS | {"head_dim": "attention.key_length_swa"} if architecture == "gemma4" else _KEYS
    with named_by({field: f"{architecture}.{key}" for field, key in keys.items()}):
        _check_keys(architecture, metadata)
        return _config_of(architecture, metadata, found, divisors)


def _config_of(
    architecture: str, metadata: Fields, found: dict[str, Tensor], divisors: Tensor | None
) -> ModelConfig:
    family = FAMILIES[architecture]
    stored = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    stored = family.gguf_defaults | stored
    width, heads = stored["embedding_length"], stored["attention.head_count"]
    head_dim = stored.get("attention.key_length", width // heads)
    embedding, head = found["token_embd.weight"], found.get("output.weight")
    if stored.get("rope.dimension_count", head_dim) != head_dim:
        raise GemmaJaxError(
            f"{architecture}.rope.dimension_count rotates only part of each head, "
            "which isn't supported."
        )
    if (scaling := stored.get("rope.scaling.type", "linear")) not in ("none", "linear"):
        raise GemmaJaxError(f"{architecture}.rope.scaling.type, {scaling!r:.60}, isn't supported.")
    fields = {
        "family": family.name,
        "vocab_size": embedding.shape[0],
        **{name: stored[SIZES[name]] for name in _REQUIRED},
        "num_kv_heads": stored.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "query_scalar": head_dim,
        "norm_epsilon": stored.get("attention.layer_norm_rms_epsilon", 1e-6),
        "tied_head": head is None or same_values(embedding, head),
    }
    if architecture == "gemma4":
        fields |= gemma4.config_fields(stored, found)
    else:
        release = _release(fields, metadata)
        if release:  # The query scale is never stored.
            fields["query_scalar"] = release.query_scalar
        elif fields["num_layers"] == family.depth_of_27b:
            fields["query_scalar"] = width // heads
        stored |= family.correct_gguf(stored, release)
    fields["attention_cap"] = stored.get("attn_logit_softcapping") or None
    fields["logit_cap"] = stored.get("final_logit_softcapping") or None
    config = ModelConfig.from_dict(fields | _windows(family, stored) | _ropes(family, stored))
    if architecture == "gemma4" and "global" in config.layer_kinds:
        return gemma4.with_rope_share(config, divisors)
    return config if divisors is None else _with_llama3_rope(config, divisors)


def _release(fields: Fields, metadata: Fields) -> ModelConfig | None:
    """The preset with these shapes, which supplies what other converters leave out."""
    if metadata.get("general.converter") == "gemma-jax":
        return None
    preset = preset_for(shapes_of(ModelConfig.from_dict(fields)), any_depth=True)
    return ModelConfig.preset(preset) if preset else None


def _check_keys(architecture: str, metadata: Fields) -> None:
    if metadata.get(f"{architecture}.attention.causal") is False:
        raise GemmaJaxError("The GGUF file's attention isn't causal: it is an embedding model.")
    for name in _REQUIRED:
        if (key := f"{architecture}.{SIZES[name]}") not in metadata:
            raise GemmaJaxError(f"{key} is missing. Convert the model again.")
    check_values(metadata, {f"{architecture}.{key}": each for key, each in _EXPECTED.items()})
    own = [key for key, value in metadata.items() if key.startswith(f"{architecture}.") and value]
    known = f"{_KNOWN}|{gemma4.KEYS}" if architecture == "gemma4" else _KNOWN
    if metadata.get(f"{architecture}.rope.scaling.attn_factor") == 1:
        known += r"|rope\.scaling\.attn_factor"
    if unknown := [key for key in own if not re.fullmatch(known, key.partition(".")[2])]:
        raise GemmaJaxError(
            f"It sets {first_few(unknown)}, which gemma-jax doesn't implement and which could "
            "change the result. Run it with llama.cpp, or set the option ",
            Option("config"),
            " to the model's config.json.",
        )


def _windows(family: Family, stored: Fields) -> Fields:
    window = stored.get("attention.sliding_window")
    if family.window_period is None or not window:
        return {}
    pattern = stored.get("attention.sliding_window_pattern", family.window_period)
    if isinstance(pattern, list):
        kinds = ["local" if is_local else "global" for is_local in pattern]
    else:
        kinds = periodic_kinds(pattern)
    return {"window": window, "layer_kinds": kinds}


def _ropes(family: Family, stored: Fields) -> Fields:
    base = stored.get("rope.freq_base", stored.get("rope.global.freq_base", Rope.base))
    factor = stored.get("rope.scaling.factor", stored.get("rope.scale_linear"))
    if not factor or stored.get("rope.scaling.type") == "none":
        factor = 1.0
    global_rope = {"base": base, "factor": factor}
    if family.one_rope:
        local_rope = dict(global_rope)
    else:
        local_rope = {"base": stored.get("rope.local.freq_base", Rope.base)}
    if "rope.freq_base_swa" in stored:
        local_rope["base"] = stored["rope.freq_base_swa"]
    return {"global_rope": global_rope, "local_rope": local_rope}


def _with_llama3_rope(config: ModelConfig, tensor: Tensor) -> ModelConfig:
    """Llama 3's RoPE scaling is stored as its result, so look for the settings that give it."""
    divisors = tensor.expect(config.head_dim // 2).whole().astype(np.float32)
    wanted = rope_frequencies(config.global_rope, config.head_dim) / divisors
    for power in range(1, 21):
        rope = Rope(config.global_rope.base, float(divisors.max()), (1.0, 4.0, 2**power))
        if np.allclose(rope_frequencies(rope, config.head_dim), wanted, rtol=1e-5, atol=0):
            return dataclasses.replace(config, global_rope=rope)
    raise GemmaJaxError(
        f"{tensor.label} isn't Llama 3's usual RoPE scaling. Set the option ",
        Option("config"),
        " to the model's config.json.",
    )
