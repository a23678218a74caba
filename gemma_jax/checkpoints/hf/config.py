"""`config.json` and `generation_config.json`, as transformers 4 and 5 write them."""

import math
from collections.abc import Mapping
from typing import Any

from gemma_jax.checkpoints.families import FAMILIES, HF_RAMP, Family, periodic_kinds, unsupported
from gemma_jax.checkpoints.files import (
    COUNT,
    FLAG,
    INTEGER,
    LIST,
    NUMBER,
    OBJECT,
    POSITIVE,
    SIZE,
    TEXT,
    TOKEN_ID,
    TOKEN_IDS,
    Expected,
    check_values,
    named_by,
    parsing,
)
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.config import Fields, ModelConfig
from gemma_jax.errors import GemmaJaxError, Option, whole_number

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
# Their key for each name that an error of `ModelConfig` may mention.
_KEYS = {ours: theirs for theirs, ours in _FIELDS.items()} | {
    "global_kv_heads": "num_global_key_value_heads",
    "shared_layers": "num_kv_shared_layers",
    "layer_input_width": "hidden_size_per_layer_input",
    "experts_per_token": "top_k_experts",
    "expert_width": "moe_intermediate_size",
    "RoPE's base": "rope_theta",
    "RoPE's share": "partial_rotary_factor",
    "RoPE's original context": "original_max_position_embeddings",
}
# The values that are acted on before `ModelConfig` can check them.
_EXPECTED = {
    "model_type": TEXT,
    "text_config": OBJECT,
    "auto_map": OBJECT,
    "tie_word_embeddings": FLAG,
    "num_key_value_heads": SIZE,
    "head_dim": SIZE,
    "hidden_act": TEXT,
    "hidden_activation": TEXT,
    "layer_types": TEXT.listed("a list of texts"),
    "rope_scaling": OBJECT,
    "rope_parameters": OBJECT,
    "rope_local_base_freq": POSITIVE,
    "per_layer_config": OBJECT,
    "attention_k_eq_v": FLAG,
    "use_double_wide_mlp": FLAG,
    "enable_moe_block": FLAG,
}
_MODEL_CLASSES = {"AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText"}
# Keys that describe a source's files, not its model.
_NOT_EXPORTED = ("quantization_config", "dtype", "torch_dtype", "_name_or_path", "auto_map")
# Keys whose meaning `config_to_hf` may put under another key, or leave to the default.
_RESPELLED = ("rope_parameters", "rope_scaling", "per_layer_config")
_KINDS = {"sliding_attention": "local", "full_attention": "global"}
_ACTIVATIONS = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _is_phrase(value: Any) -> bool:
    return TOKEN_IDS.fits(value) and bool(value)


def _is_bias(value: Any) -> bool:
    if not _is_pair(value):
        return False
    return _is_phrase(value[0]) and (NUMBER.fits(value[1]) or value[1] == -math.inf)


def _is_decay(value: Any) -> bool:
    return _is_pair(value) and COUNT.fits(value[0]) and NUMBER.fits(value[1])


# Every key of generation_config.json that can change which tokens transformers writes.
SAMPLING = {
    "do_sample": FLAG,
    "temperature": NUMBER,
    "top_k": INTEGER,
    "top_p": NUMBER,
    "min_p": NUMBER,
    "top_h": NUMBER,
    "typical_p": NUMBER,
    "epsilon_cutoff": NUMBER,
    "eta_cutoff": NUMBER,
    "repetition_penalty": NUMBER,
    "encoder_repetition_penalty": NUMBER,
    "no_repeat_ngram_size": COUNT,
    "encoder_no_repeat_ngram_size": COUNT,
    "suppress_tokens": TOKEN_IDS,
    "begin_suppress_tokens": TOKEN_IDS,
    "bad_words_ids": Expected("token ids", _is_phrase).listed("a list of lists of token ids"),
    "sequence_bias": Expected("a pair", _is_bias).listed("a list of [token ids, bias] pairs"),
    "forced_bos_token_id": TOKEN_ID,
    "forced_eos_token_id": TOKEN_ID.or_else(TOKEN_IDS),
    "exponential_decay_length_penalty": Expected("a [start, factor] pair", _is_decay),
    "guidance_scale": NUMBER,
    "token_healing": FLAG,
    "watermarking_config": OBJECT,
    "max_length": COUNT,
    "max_new_tokens": COUNT,
    "min_length": COUNT,
    "min_new_tokens": COUNT,
    "max_time": NUMBER,
    "stop_strings": TEXT.or_else(TEXT.listed("a list of texts")),
    "num_beams": COUNT,
    "length_penalty": NUMBER,
    "early_stopping": FLAG.or_else(Expected('"never"', lambda v: v == "never")),
    "renormalize_logits": FLAG,
    "num_beam_groups": COUNT,
    "diversity_penalty": NUMBER,
    "penalty_alpha": NUMBER,
    "dola_layers": TEXT.or_else(COUNT.listed("a list of layers")),
    "force_words_ids": LIST,
}


def config_from_json(fields: Fields) -> ModelConfig:
    """Ours or Hugging Face's. Under `parsing`, an error names the file."""
    if "family" not in fields:
        return config_from_hf(fields)
    with named_by({}):
        return ModelConfig.from_dict(fields)


def config_from_hf(outer: Fields) -> ModelConfig:
    check_values(outer, _EXPECTED)
    model_type = outer.get("model_type")
    if model_type not in _MODEL_TYPES:
        refuse_known(f"This model ({model_type})", "model_type", [str(model_type)])
        refuse_known("This model", "field", outer)
        raise GemmaJaxError(
            f"The architecture {model_type!r} (model_type in config.json) isn't supported. "
            f"These are: {', '.join(_MODEL_TYPES)}."
        )
    with named_by(_KEYS):
        return _config(_MODEL_TYPES[model_type], outer)


def _config(family: Family, outer: Fields) -> ModelConfig:
    theirs = family.hf_text_config(outer)
    check_values(theirs, _EXPECTED)
    check_values(theirs.get("rope_parameters") or {}, dict.fromkeys(_KINDS, OBJECT))
    for key in family.hf_refused:
        if theirs.get(key):
            raise unsupported(key, theirs[key])
    if theirs.get("is_causal") is False:
        raise unsupported("is_causal", False)
    if _MODEL_CLASSES.intersection(outer.get("auto_map") or ()):
        raise GemmaJaxError(
            "auto_map says that the model has code of its own, which gemma-jax never runs. Run it "
            f"with transformers. If it is a plain {family.name}, remove auto_map, or name a config "
            "without it with the option ",
            Option("config"),
            ".",
        )
    fields = {key: theirs.get(key, default) for key, default in family.hf_defaults.items()}
    fields = family.correct_hf(fields, outer["model_type"])
    ours = {_FIELDS[key]: value for key, value in fields.items()}
    ours["tied_head"] = bool(outer.get("tie_word_embeddings", ours["tied_head"]))
    heads = whole_number("num_attention_heads", ours["num_heads"], 1)
    ours["num_kv_heads"] = ours["num_kv_heads"] or heads
    width = whole_number("hidden_size", ours["width"], 1)
    ours["head_dim"] = ours["head_dim"] or width // heads
    ours.setdefault("query_scalar", ours["head_dim"])
    ours["family"] = family.name
    ours["activation"] = _activation(family, theirs)
    ours["layer_kinds"] = _layer_kinds(family, theirs, ours["num_layers"])
    if theirs.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor", theirs["partial_rotary_factor"])
    ours |= {name: _rope(family, rope) for name, rope in family.hf_ropes(theirs).items()}
    return ModelConfig.from_dict(ours | family.hf_own_fields(theirs, ours))


def hf_stop_ids(config: Fields, generation: Fields) -> list[int]:
    parts = [
        ("generation_config.json", generation),
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
    ]
    ids = []
    for file, fields in parts:
        with parsing(file):
            check_values(fields, {"eos_token_id": TOKEN_ID.or_else(TOKEN_IDS)})
        if (value := fields.get("eos_token_id")) is not None:
            ids += value if isinstance(value, list) else [value]
    return ids


def hf_sampling(generation: Fields, file: object = "generation_config.json") -> Fields:
    """The defaults for decoding, under transformers' keys and in its shapes."""
    with parsing(file):
        check_values(generation, SAMPLING)
    return {key: generation[key] for key in SAMPLING if generation.get(key) is not None}


def config_to_hf(config: ModelConfig) -> Fields:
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


def multimodal_config(source: Mapping[str, Any], text: Fields) -> Fields:
    """A multimodal source's config.json, with its text model described by `config_to_hf`'s fields.

    The rest of its text_config stays, such as how an image's tokens attend to one another.
    """
    outer = {key: value for key, value in source.items() if key not in _NOT_EXPORTED}
    theirs = source["text_config"] or {}
    if theirs.get("hidden_size", text["hidden_size"]) != text["hidden_size"]:
        raise GemmaJaxError(
            "This model's width is no longer the one that its towers project to. Export it with ",
            Option("text_only", True),
            ".",
        )
    kept = {key: value for key, value in theirs.items() if key not in _RESPELLED}
    ours = {key: value for key, value in text.items() if key not in ("model_type", "architectures")}
    outer["text_config"] = kept | ours
    outer["tie_word_embeddings"] = text["tie_word_embeddings"]
    if "vocab_size" in outer:
        outer["vocab_size"] = text["vocab_size"]
    for key, part in outer.items():
        if key.endswith("_config") and isinstance(part, dict):
            outer[key] = {name: value for name, value in part.items() if name not in _NOT_EXPORTED}
    return outer


def _activation(family: Family, theirs: Fields) -> str:
    key = family.hf_activation_key
    name = theirs.get(key) or family.hf_activation
    name = family.hf_misnamed_activations.get(name, name)
    if name not in _ACTIVATIONS:
        raise unsupported(key, name)
    return _ACTIVATIONS[name]


def _layer_kinds(family: Family, theirs: Fields, count: int) -> list[str]:
    if family.window_period is None:
        return ["global"]
    if types := theirs.get("layer_types"):
        if len(types) != count:
            raise GemmaJaxError(
                f"There are {len(types)} layer_types, but num_hidden_layers is {count!r}."
            )
        if unknown := set(types) - _KINDS.keys():
            raise unsupported("layer_types", unknown.pop())
        return [_KINDS[name] for name in types]
    period = family.window_period
    if family.hf_has_window_pattern:
        period = theirs.get("sliding_window_pattern", period)
    return periodic_kinds(whole_number("sliding_window_pattern", period, 1))


def _rope(family: Family, fields: Fields) -> Fields:
    kind = fields.get("rope_type", fields.get("type", "default"))
    if kind not in family.hf_rope_types:
        raise unsupported("rope_type", kind)
    rope = {"base": fields.get("rope_theta")}
    share = fields.get("partial_rotary_factor")
    if kind == "proportional":
        return rope | {
            "factor": fields.get("factor", 1.0),
            "share": 1.0 if share is None else share,
        }
    if share not in (None, 1):
        raise unsupported("partial_rotary_factor", share)
    if kind != "default":
        rope["factor"] = fields.get("factor")
    if kind == "llama3":
        rope["ramp"] = tuple(fields.get(key) for key in HF_RAMP)
    return rope
