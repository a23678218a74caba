"""`config.json` and `generation_config.json`, as transformers 4 and 5 write them."""

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

from gemma_jax.checkpoints.families import FAMILIES, Family
from gemma_jax.checkpoints.families.family import HF_RAMP, unsupported
from gemma_jax.checkpoints.settings import check_type
from gemma_jax.checkpoints.signs import refuse_known
from gemma_jax.config import MAX_LAYERS, ModelConfig
from gemma_jax.errors import GemmaJaxError, whole_number

_MODEL_TYPES = {name: family for family in FAMILIES.values() for name in family.hf_model_types}

# Their name for a field, and ours. A family has those in its `hf_defaults`.
_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "intermediate_size": "mlp_width",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "head_dim": "head_dim",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "norm_epsilon",
    "tie_word_embeddings": "tied_head",
    "query_pre_attn_scalar": "query_scalar",
    "sliding_window": "window",
    "attn_logit_softcapping": "attention_cap",
    "final_logit_softcapping": "logit_cap",
}
_KINDS = {"sliding_attention": "local", "full_attention": "global"}
_ACTIVATIONS = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

# What a value must be: in words, and as a test.
_Shape = tuple[str, Callable[[Any], bool]]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_list(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_phrase(value: Any) -> bool:
    return _is_list(value, _is_count) and bool(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _is_bias(value: Any) -> bool:
    if not _is_pair(value):
        return False
    return _is_phrase(value[0]) and (_is_number(value[1]) or value[1] == -math.inf)


_FLAG: _Shape = ("true or false", lambda v: type(v) is bool)
_COUNT: _Shape = ("a whole number of at least 0", _is_count)
_NUMBER: _Shape = ("a number", _is_number)
_IDS: _Shape = ("a list of token ids", lambda v: _is_list(v, _is_count))
_ID_OR_IDS: _Shape = (
    "a token id or a list of them",
    lambda v: _is_count(v) or _is_list(v, _is_count),
)
# Every key of generation_config.json that can change which tokens transformers writes.
_SAMPLING: dict[str, _Shape] = {
    "do_sample": _FLAG,
    "temperature": _NUMBER,
    "top_k": ("a whole number", lambda v: type(v) is int),
    "top_p": _NUMBER,
    "min_p": _NUMBER,
    "top_h": _NUMBER,
    "typical_p": _NUMBER,
    "epsilon_cutoff": _NUMBER,
    "eta_cutoff": _NUMBER,
    "repetition_penalty": _NUMBER,
    "encoder_repetition_penalty": _NUMBER,
    "no_repeat_ngram_size": _COUNT,
    "encoder_no_repeat_ngram_size": _COUNT,
    "suppress_tokens": _IDS,
    "begin_suppress_tokens": _IDS,
    "bad_words_ids": ("a list of lists of token ids", lambda v: _is_list(v, _is_phrase)),
    "sequence_bias": ("a list of [token ids, bias] pairs", lambda v: _is_list(v, _is_bias)),
    "forced_bos_token_id": _COUNT,
    "forced_eos_token_id": _ID_OR_IDS,
    "exponential_decay_length_penalty": (
        "a [start, factor] pair",
        lambda v: _is_pair(v) and _is_count(v[0]) and _is_number(v[1]),
    ),
    "guidance_scale": _NUMBER,
    "token_healing": _FLAG,
    "watermarking_config": ("an object", lambda v: isinstance(v, dict)),
    "max_length": _COUNT,
    "max_new_tokens": _COUNT,
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
    "max_time": _NUMBER,
    "stop_strings": (
        "text or a list of texts",
        lambda v: isinstance(v, str) or _is_list(v, lambda item: isinstance(item, str)),
    ),
    "num_beams": _COUNT,
    "length_penalty": _NUMBER,
    "early_stopping": ('true, false or "never"', lambda v: type(v) is bool or v == "never"),
    "renormalize_logits": _FLAG,
    "num_beam_groups": _COUNT,
    "diversity_penalty": _NUMBER,
    "penalty_alpha": _NUMBER,
    "dola_layers": (
        '"low", "high" or a list of layers',
        lambda v: v in ("low", "high") or _is_list(v, _is_count),
    ),
    "force_words_ids": ("a list", lambda v: isinstance(v, list)),
}


def config_from_json(fields: dict[str, Any]) -> ModelConfig:
    """Ours or Hugging Face's."""
    return ModelConfig.from_dict(fields) if "family" in fields else config_from_hf(fields)


def config_from_hf(outer: dict[str, Any]) -> ModelConfig:
    model_type = outer.get("model_type")
    if model_type not in _MODEL_TYPES:
        refuse_known(f"This model ({model_type})", "model_type", [str(model_type)])
        refuse_known("This model", "field", outer)
        raise GemmaJaxError(
            f"The architecture {model_type!r} (model_type in config.json) isn't supported. "
            f"These are: {', '.join(_MODEL_TYPES)}."
        )
    family = _MODEL_TYPES[model_type]
    theirs = family.hf_text_config(outer)
    for key in family.hf_refused:
        if theirs.get(key):
            raise unsupported(key, theirs[key])
    if theirs.get("is_causal") is False:
        raise unsupported("is_causal", False)
    for part in (outer, theirs):
        if (tied := part.get("tie_word_embeddings")) is not None:
            check_type("config.json", "tie_word_embeddings", tied, bool | int)
    if outer.get("auto_map"):
        warnings.warn(
            f"config.json names code of its own (auto_map), which isn't run. The model is read as "
            f"a plain {family.name}, as transformers does without trust_remote_code.",
            stacklevel=2,
        )
    fields = {key: theirs.get(key, default) for key, default in family.hf_defaults.items()}
    fields = family.mend_hf(fields, model_type)
    ours = {_FIELDS[key]: value for key, value in fields.items()}
    ours["tied_head"] = bool(outer.get("tie_word_embeddings", ours["tied_head"]))
    heads = whole_number("num_attention_heads", ours["num_heads"], 1)
    ours["num_kv_heads"] = ours["num_kv_heads"] or heads
    ours["head_dim"] = ours["head_dim"] or ours["width"] // heads
    ours.setdefault("query_scalar", ours["head_dim"])
    ours["family"] = family.name
    ours["activation"] = _activation(family, theirs)
    ours["layer_kinds"] = _layer_kinds(family, theirs, ours["num_layers"])
    ours |= _ropes(family, theirs)
    return ModelConfig.from_dict(ours | family.hf_own_fields(theirs, ours))


def hf_stop_ids(config: dict[str, Any], generation: dict[str, Any]) -> list[int]:
    parts = [
        ("generation_config.json", generation),
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
    ]
    ids = []
    for file, fields in parts:
        if (value := fields.get("eos_token_id")) is not None:
            _check_shape(file, "eos_token_id", value, _ID_OR_IDS)
            ids += value if isinstance(value, list) else [value]
    return ids


def hf_sampling(
    generation: dict[str, Any], file: object = "generation_config.json"
) -> dict[str, Any]:
    """The defaults for decoding, under transformers' keys and in its shapes."""
    kept = {key: generation[key] for key in _SAMPLING if generation.get(key) is not None}
    for key, value in kept.items():
        _check_shape(file, key, value, _SAMPLING[key])
    return kept


def _check_shape(file: object, key: str, value: Any, shape: _Shape) -> None:
    words, fits = shape
    if not fits(value):
        raise GemmaJaxError(f"{key} in {file} must be {words}, not {value!r:.100}. Mend it.")


def config_to_hf(config: ModelConfig) -> dict[str, Any]:
    """Fields that both transformers 4 and 5 read."""
    family = FAMILIES[config.family]
    fields = {key: getattr(config, _FIELDS[key]) for key in family.hf_defaults}
    fields["model_type"] = family.hf_model_types[-1]
    fields["architectures"] = [family.hf_architecture]
    activation = next(key for key, name in _ACTIVATIONS.items() if name == config.activation)
    fields[family.hf_activation_key] = activation
    if family.window_period:
        names = {kind: key for key, kind in _KINDS.items()}
        fields["layer_types"] = [names[kind] for kind in config.layer_kinds]
    return fields | family.hf_extra_fields(config) | family.hf_rope_fields(config)


def _activation(family: Family, theirs: dict[str, Any]) -> str:
    key = family.hf_activation_key
    name = theirs.get(key) or family.hf_activation
    name = family.hf_misnamed_activations.get(name, name)
    if name not in _ACTIVATIONS:
        raise unsupported(key, name)
    return _ACTIVATIONS[name]


def _layer_kinds(family: Family, theirs: dict[str, Any], count: int) -> list[str]:
    if family.window_period is None:
        return ["global"]
    if types := theirs.get("layer_types"):
        if len(types) != count:
            raise GemmaJaxError(
                f"config.json has {len(types)} layer_types, but num_hidden_layers is {count}."
            )
        if unknown := set(types) - _KINDS.keys():
            raise unsupported("layer_types", unknown.pop())
        return [_KINDS[name] for name in types]
    period = whole_number("sliding_window_pattern", family.hf_window_period(theirs), 1)
    local_layers = min(period - 1, MAX_LAYERS)
    return ["local"] * local_layers + ["global"]


def _ropes(family: Family, theirs: dict[str, Any]) -> dict[str, Any]:
    if theirs.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor", theirs["partial_rotary_factor"])
    return {name: _rope(family, fields) for name, fields in family.hf_ropes(theirs).items()}


def _rope(family: Family, fields: dict[str, Any]) -> dict[str, Any]:
    kind = fields.get("rope_type", fields.get("type", "default"))
    if kind not in family.hf_rope_types:
        raise unsupported("the RoPE type", kind)
    rope = {"base": fields["rope_theta"]}
    share = fields.get("partial_rotary_factor")
    if kind == "proportional":
        return rope | {
            "factor": fields.get("factor", 1.0),
            "share": 1.0 if share is None else share,
        }
    if share not in (None, 1):
        raise unsupported("partial_rotary_factor", share)
    if kind != "default":
        rope["factor"] = fields["factor"]
    if kind == "llama3":
        rope["ramp"] = tuple(fields[key] for key in HF_RAMP)
    return rope
