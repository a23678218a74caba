"""Gemma 4, and EmbeddingGemma 2, which is made of its blocks."""

from typing import ClassVar

from gemma_jax.checkpoints.families.family import Family, unsupported
from gemma_jax.config import Fields, LayerKind, ModelConfig, Rope
from gemma_jax.errors import GemmaJaxError, warn, whole_number

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_HEAD_KEYS = ("head_dim", "num_key_value_heads")

# The 12B's model class has other defaults, and neither per-layer inputs nor experts.
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024}
_UNIFIED_FIXED = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}

# EmbeddingGemma 2's model card gives this. Its config.json keeps Gemma 4's 262,144 positions.
_EMBEDDING_CONTEXT = 8192


class Gemma4(Family):
    name = "gemma4"
    window_period = 6

    hf_model_types: ClassVar[tuple[str, ...]] = (
        "gemma4",
        "gemma4_unified",
        "gemma4_unified_text",
        "gemma4_text",
    )
    hf_architecture = "Gemma4ForCausalLM"
    hf_activation_key = "hidden_activation"
    hf_rope_types = (*Family.hf_rope_types, "proportional")
    # transformers derives kv_sharing_modes, and takes rope_scaling for all of rope_parameters.
    hf_refused = ("attention_bias", "kv_sharing_modes", "rope_scaling")
    hf_defaults: ClassVar[Fields] = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "final_logit_softcapping": None,
    }
    hf_default_ropes: ClassVar[Fields] = {
        _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
        _GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    }

    def hf_text_config(self, config: Fields) -> Fields:
        model_type = config["model_type"]
        text = config if model_type.endswith("_text") else config.get("text_config") or {}
        if model_type.startswith("gemma4_unified"):
            return _UNIFIED_DEFAULTS | text | _UNIFIED_FIXED
        return text

    def hf_ropes(self, text_config: Fields) -> dict[str, Fields]:
        parameters = text_config.get("rope_parameters") or self.hf_default_ropes
        if not parameters.keys() <= {_LOCAL, _GLOBAL}:
            raise unsupported("rope_parameters", parameters)
        fallback = {"rope_theta": text_config["rope_theta"]} if "rope_theta" in text_config else {}
        ropes = {"global_rope": fallback | parameters[_GLOBAL]}
        if parameters.get(_LOCAL) or _LOCAL in (text_config.get("layer_types") or [_LOCAL]):
            ropes["local_rope"] = fallback | parameters[_LOCAL]
        return ropes

    def hf_own_fields(self, text_config: Fields, ours: Fields) -> Fields:
        # With "vision", only the tokens of an image see one another.
        bidirectional = text_config.get("use_bidirectional_attention")
        if bidirectional not in (None, "vision"):
            raise unsupported("use_bidirectional_attention", bidirectional)
        fields = self.hf_attention_fields(text_config, ours)
        fields["keys_as_values"] = bool(text_config.get("attention_k_eq_v"))
        fields["shared_layers"] = text_config.get("num_kv_shared_layers", 0)
        if fields["shared_layers"] and text_config.get("use_double_wide_mlp"):
            fields["shared_mlp_width"] = 2 * ours["mlp_width"]
        fields["layer_input_width"] = text_config.get("hidden_size_per_layer_input", 256)
        rows = text_config.get("vocab_size_per_layer_input", 262144)
        if fields["layer_input_width"] and rows != ours["vocab_size"]:
            raise unsupported("vocab_size_per_layer_input", f"{rows}, not vocab_size")
        if text_config.get("enable_moe_block"):
            fields["num_experts"] = whole_number("num_experts", text_config.get("num_experts"), 1)
            fields["experts_per_token"] = text_config.get("top_k_experts")
            fields["expert_width"] = text_config.get("moe_intermediate_size")
        return fields

    def hf_attention_fields(self, text_config: Fields, ours: Fields) -> Fields:
        """Each layer's kind, and the heads of global layers."""
        kinds = list(ModelConfig.from_dict(ours).layer_kinds)
        if kinds[-1] != "global":
            warn(
                "config.json makes the last layer local, but transformers makes Gemma 4's global, "
                "so we do too."
            )
            kinds[-1] = "global"
        usual = {"head_dim": ours["head_dim"], "num_key_value_heads": ours["num_kv_heads"]}
        if "per_layer_config" in text_config:
            heads = _global_heads(text_config["per_layer_config"] or {}, kinds, usual)
        else:
            heads = self.hf_released_heads(text_config)
        changed = {key: value for key, value in heads.items() if value != usual[key]}
        return {
            "layer_kinds": kinds,
            "query_scalar": 1.0,
            "global_head_dim": changed.get("head_dim"),
            "global_kv_heads": changed.get("num_key_value_heads"),
        }

    def hf_released_heads(self, text_config: Fields) -> Fields:
        """The heads of global layers, where the config has no per_layer_config."""
        heads = {"head_dim": text_config.get("global_head_dim", 512)}
        if text_config.get("attention_k_eq_v"):
            heads["num_key_value_heads"] = text_config.get("num_global_key_value_heads")
        return heads

    def hf_extra_fields(self, config: ModelConfig) -> Fields:
        """In the releases' spelling, which every transformers that has Gemma 4 reads."""
        fields = {
            "global_head_dim": config.global_head_dim or config.head_dim,
            "num_global_key_value_heads": config.global_kv_heads or config.num_kv_heads,
            "attention_k_eq_v": config.keys_as_values,
            "num_kv_shared_layers": config.shared_layers,
            "use_double_wide_mlp": config.shared_mlp_width == 2 * config.mlp_width,
            "hidden_size_per_layer_input": config.layer_input_width,
            "vocab_size_per_layer_input": config.vocab_size,
            "enable_moe_block": config.num_experts > 0,
        }
        if config.num_experts:
            fields["num_experts"] = config.num_experts
            fields["top_k_experts"] = config.experts_per_token
            fields["moe_intermediate_size"] = config.expert_width
        return fields

    def hf_rope_fields(self, config: ModelConfig) -> Fields:
        ropes = {_LOCAL: config.local_rope, _GLOBAL: config.global_rope}
        return {"rope_parameters": {kind: _hf_rope(rope) for kind, rope in ropes.items()}}


def _global_heads(by_layer: Fields, kinds: list[LayerKind], usual: Fields) -> Fields:
    """From per_layer_config, in which global layers alone may differ, and all in the same way."""
    layers = [usual] * len(kinds)
    for number, changes in by_layer.items():
        layer = int(number) if str(number).isdecimal() else number
        index = whole_number("A layer in per_layer_config", layer, 0, len(kinds) - 1)
        if not isinstance(changes, dict):
            raise unsupported(f"Layer {index} in per_layer_config", changes)
        for key, value in changes.items():
            if key not in _HEAD_KEYS:
                raise unsupported(f"{key} in per_layer_config", value)
        layers[index] = usual | changes
    for index, kind in enumerate(kinds):
        if layers[index] != (layers[-1] if kind == "global" else usual):
            raise GemmaJaxError(
                f"per_layer_config gives layer {index} other heads than the rest of "
                "its kind, which gemma-jax doesn't implement. Run this model with transformers."
            )
    return layers[-1]


def _hf_rope(rope: Rope) -> Fields:
    fields = {"rope_type": "default", "rope_theta": rope.base}
    if rope.factor != 1:
        fields |= {"rope_type": "linear", "factor": rope.factor}
    if rope.share != 1:
        fields |= {"rope_type": "proportional", "partial_rotary_factor": rope.share}
    return fields


class EmbeddingGemma2(Gemma4):
    name = "embeddinggemma2"

    hf_model_types = ("embedding_gemma2", "embedding_gemma2_text")
    hf_architecture = "EmbeddingGemma2TextModel"
    hf_has_window_pattern = True
    hf_defaults: ClassVar[Fields] = {
        "vocab_size": 262144,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "sliding_window": 512,
    }
    hf_default_ropes: ClassVar[Fields] = {
        _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
        _GLOBAL: {"rope_type": "default", "rope_theta": 1e6},
    }
    hf_modules: ClassVar[dict[str, str]] = {
        "head": "model.embedding_projection",
        "layer_inputs.projection": "model.ple.per_layer_model_projection",
        "layer_inputs.norm": "model.ple.per_layer_projection_norm",
        "layer_input.gate": "ple_block.per_layer_input_gate",
        "layer_input.output": "ple_block.per_layer_projection",
        "layer_input.norm": "ple_block.post_per_layer_input_norm",
    }

    def hf_own_fields(self, text_config: Fields, ours: Fields) -> Fields:
        positions = whole_number("max_position_embeddings", ours["context_length"], 1)
        return self.hf_attention_fields(text_config, ours) | {
            "window": whole_number("sliding_window", ours["window"], 0) + 1,  # Theirs is inclusive.
            "context_length": min(positions, _EMBEDDING_CONTEXT),
            "tied_head": False,
            "layer_input_width": text_config.get("hidden_size_per_layer_input", 512),
            "embedding_size": whole_number(
                "embedding_dim", text_config.get("embedding_dim", 768), 1
            ),
        }

    def hf_released_heads(self, text_config: Fields) -> Fields:
        return {
            "head_dim": text_config.get("global_head_dim", 512),
            "num_key_value_heads": text_config.get("num_global_key_value_heads", 1),
        }

    def hf_extra_fields(self, config: ModelConfig) -> Fields:
        return {
            "sliding_window": (config.window or 1) - 1,
            "global_head_dim": config.global_head_dim or config.head_dim,
            "num_global_key_value_heads": config.global_kv_heads or config.num_kv_heads,
            "hidden_size_per_layer_input": config.layer_input_width,
            "embedding_dim": config.embedding_size,
        }
