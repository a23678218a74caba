"""What the formats leave unsaid, or say oddly, about each family of models."""

from typing import ClassVar

from gemma_jax.config import MAX_LAYERS, Fields, LayerKind, ModelConfig, Rope
from gemma_jax.errors import GemmaJaxError, warn, whole_number

HF_RAMP = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"

_WIDTH_OF_GEMMA2_9B = 3584
_MULTIMODAL_GEMMA3 = "gemma3"
_GEMMA3_ROPE_BASE = 1e6
_ATTENTION_CAP = "attn_logit_softcapping"
_LOGIT_CAP = "final_logit_softcapping"

_HEAD_KEYS = ("head_dim", "num_key_value_heads")

# Gemma 4 12B's model class has other defaults, and neither per-layer inputs nor experts.
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024}
_UNIFIED_FIXED = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}

# EmbeddingGemma 2's model card gives this. Its config.json keeps Gemma 4's 262,144 positions.
_EMBEDDING_CONTEXT = 8192


class Family:
    """What a reader or a writer may ask about a family. Each family overrides what differs."""

    name: ClassVar[str]  # `ModelConfig.family`, and GGUF's architecture.
    eos_id: ClassVar[int] = 1  # For a checkpoint that names none and has no tokenizer.
    window_period: ClassVar[int | None] = None  # One layer in so many is global. None: all are.
    one_rope: ClassVar[bool] = False  # Whether local layers have the global layers' RoPE.

    # Hugging Face's config.json.
    hf_model_types: ClassVar[tuple[str, ...]]  # We write the last.
    hf_architecture: ClassVar[str]
    hf_defaults: ClassVar[Fields]  # The fields that it has, as transformers fills them in.
    hf_activation_key: ClassVar[str] = "hidden_act"
    hf_activation: ClassVar[str] = "gelu_pytorch_tanh"  # Where the config names none.
    hf_misnamed_activations: ClassVar[dict[str, str]] = {}  # What it says, and what it means.
    hf_has_window_pattern: ClassVar[bool] = False  # Whether sliding_window_pattern is read.
    hf_rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3")
    hf_refused: ClassVar[tuple[str, ...]] = (  # Keys that must be off.
        "attention_bias",
        "mlp_bias",
        "use_bidirectional_attention",
        "per_layer_config",
    )
    # Modules that it names otherwise than `tensor_names.py` does, by our name in that table.
    hf_modules: ClassVar[dict[str, str]] = {}

    # PEFT before 0.18 left the factor sqrt(width) out of an adapter on the embedding.
    old_peft_misses_embedding_scale: ClassVar[bool] = False

    # GGUF.
    gguf_defaults: ClassVar[Fields] = {}
    gguf_interleaved: ClassVar[tuple[str, ...]] = ()  # Tensors whose heads have their halves mixed.
    depth_of_27b: ClassVar[int | None] = None  # That size scales queries by width / heads.

    def hf_text_config(self, config: Fields) -> Fields:
        """The part of config.json that describes the text model."""
        return config

    def correct_hf(self, fields: Fields, model_type: str) -> Fields:
        """The fields in `hf_defaults`, as read, changed to what transformers acts on."""
        return fields

    def hf_ropes(self, text_config: Fields) -> dict[str, Fields]:
        """Each RoPE's parameters in transformers' spelling, by the name of our field."""
        parameters = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
        rope = {"rope_theta": text_config.get("rope_theta", Rope.base)} | parameters
        if self.one_rope:
            return {"global_rope": rope, "local_rope": rope}
        return {"global_rope": rope}

    def hf_own_fields(self, text_config: Fields, ours: Fields) -> Fields:
        """The fields of our config that it adds to, or changes in, those read for every family."""
        return {}

    def hf_rope_fields(self, config: ModelConfig) -> Fields:
        """RoPE in config.json, as both transformers 4 and 5 read it."""
        rope = config.global_rope
        fields: Fields = {"rope_theta": rope.base}
        if rope.ramp is not None:
            ramp = dict(zip(HF_RAMP, rope.ramp, strict=True))
            fields["rope_scaling"] = {"rope_type": "llama3", "factor": rope.factor, **ramp}
        elif rope.factor != 1:
            fields["rope_scaling"] = {"rope_type": "linear", "factor": rope.factor}
        return fields

    def hf_extra_fields(self, config: ModelConfig) -> Fields:
        """What its config.json must have beyond the fields of every family."""
        return {}

    def correct_gguf(self, metadata: Fields, release: ModelConfig | None) -> Fields:
        """Values to replace those that converters get wrong. `release` has the file's shapes."""
        return {}


def periodic_kinds(period: int) -> list[str]:
    """One cycle of layer kinds, in which only the last layer is global."""
    return ["local"] * min(period - 1, MAX_LAYERS) + ["global"]


def unsupported(key: str, value: object) -> GemmaJaxError:
    return GemmaJaxError(
        f"{key} is {value!r:.200}, which gemma-jax doesn't implement. "
        "Run this model with transformers."
    )


class Gemma(Family):
    name = "gemma"

    hf_model_types = ("gemma",)
    hf_architecture = "GemmaForCausalLM"
    # The release says "gelu", but was trained with tanh.
    hf_misnamed_activations: ClassVar[dict[str, str]] = {"gelu": "gelu_pytorch_tanh"}
    hf_defaults: ClassVar[Fields] = {
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    }


class Gemma2(Family):
    name = "gemma2"
    window_period = 2
    one_rope = True

    hf_model_types = ("gemma2",)
    hf_architecture = "Gemma2ForCausalLM"
    hf_activation_key = "hidden_activation"
    hf_defaults: ClassVar[Fields] = Gemma.hf_defaults | {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    gguf_defaults: ClassVar[Fields] = {"attention.sliding_window": 4096}
    depth_of_27b = 46

    def correct_hf(self, fields: Fields, model_type: str) -> Fields:
        if fields["hidden_size"] == _WIDTH_OF_GEMMA2_9B and fields["query_pre_attn_scalar"] == 224:
            warn(
                "query_pre_attn_scalar is 224, as in early configs of Gemma 2 9B. It is honoured, "
                "but 256 is the corrected value: change it in config.json."
            )
        return fields

    def correct_gguf(self, metadata: Fields, release: ModelConfig | None) -> Fields:
        corrected = {}
        for cap in (_ATTENTION_CAP, _LOGIT_CAP):
            if cap not in metadata:
                corrected[cap] = self.hf_defaults[cap]
                warn(f"The GGUF file has no {cap} (soft cap). Using Gemma 2's, {corrected[cap]:g}.")
        return corrected


class Gemma3(Family):
    name = "gemma3"
    window_period = 6
    old_peft_misses_embedding_scale = True

    hf_model_types = (_MULTIMODAL_GEMMA3, "gemma3_text")
    hf_architecture = "Gemma3ForCausalLM"
    hf_activation_key = "hidden_activation"
    hf_has_window_pattern = True
    hf_defaults: ClassVar[Fields] = Gemma2.hf_defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    gguf_defaults: ClassVar[Fields] = {"rope.global.freq_base": _GEMMA3_ROPE_BASE}
    depth_of_27b = 62

    def hf_text_config(self, config: Fields) -> Fields:
        if config["model_type"] == _MULTIMODAL_GEMMA3:
            return config.get("text_config") or {}
        return config

    def correct_hf(self, fields: Fields, model_type: str) -> Fields:
        ignored = (
            [_ATTENTION_CAP, _LOGIT_CAP] if model_type == _MULTIMODAL_GEMMA3 else [_ATTENTION_CAP]
        )
        for cap in ignored:
            if fields[cap] is not None:
                warn(
                    f"{cap} is set, but transformers doesn't apply it to this Gemma 3, so neither "
                    "do we."
                )
        return fields | dict.fromkeys(ignored)

    def hf_ropes(self, text_config: Fields) -> dict[str, Fields]:
        parameters = text_config.get("rope_parameters") or {}
        split_by_kind = parameters.keys() <= {_LOCAL, _GLOBAL}
        if not split_by_kind:
            parameters = {_GLOBAL: parameters}
        full = {"rope_theta": text_config.get("rope_theta", _GEMMA3_ROPE_BASE)}
        full |= parameters.get(_GLOBAL) or {}
        full |= text_config.get("rope_scaling") or {}
        sliding = {"rope_theta": text_config.get("rope_local_base_freq", Rope.base)}
        sliding |= parameters.get(_LOCAL) or {}
        return {"global_rope": full, "local_rope": sliding}

    def hf_extra_fields(self, config: ModelConfig) -> Fields:
        return {"rope_local_base_freq": config.local_rope.base}

    def correct_gguf(self, metadata: Fields, release: ModelConfig | None) -> Fields:
        if release is None:
            return {}
        corrected: Fields = {}
        for cap in (_ATTENTION_CAP, _LOGIT_CAP):
            if metadata.get(cap):
                corrected[cap] = None
                warn(
                    f"The GGUF file sets {cap}, which no Gemma 3 was trained with. Leaving it out."
                )
        factor = release.global_rope.factor
        has_factor = "rope.scaling.factor" in metadata or "rope.scale_linear" in metadata
        if factor != 1 and not has_factor:
            corrected["rope.scaling.type"] = "linear"
            corrected["rope.scaling.factor"] = factor
            warn(
                f"The GGUF file has no rope.scaling.factor. Using {factor:g}, as this size of "
                "Gemma 3 does."
            )
        return corrected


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
    """An embedding model that is made of Gemma 4's blocks."""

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


class Llama(Family):
    """Llama, and the models that share its architecture."""

    name = "llama"
    eos_id = 2

    hf_model_types = ("llama",)
    hf_architecture = "LlamaForCausalLM"
    hf_activation = "silu"
    hf_defaults: ClassVar[Fields] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }

    gguf_interleaved = ("attention.query", "attention.key")


FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (Gemma(), Gemma2(), Gemma3(), Gemma4(), EmbeddingGemma2(), Llama())
}
