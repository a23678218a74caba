"""Gemma 1, 2 and 3."""

from typing import ClassVar

from gemma_jax.checkpoints.families.family import Family
from gemma_jax.config import Fields, ModelConfig, Rope
from gemma_jax.errors import warn

_WIDTH_OF_9B = 3584

_MULTIMODAL = "gemma3"
_GLOBAL_ROPE_BASE = 1e6
_ATTENTION_CAP = "attn_logit_softcapping"
_LOGIT_CAP = "final_logit_softcapping"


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
        if fields["hidden_size"] == _WIDTH_OF_9B and fields["query_pre_attn_scalar"] == 224:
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

    hf_model_types = (_MULTIMODAL, "gemma3_text")
    hf_architecture = "Gemma3ForCausalLM"
    hf_activation_key = "hidden_activation"
    hf_has_window_pattern = True
    hf_defaults: ClassVar[Fields] = Gemma2.hf_defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    gguf_defaults: ClassVar[Fields] = {"rope.global.freq_base": _GLOBAL_ROPE_BASE}
    depth_of_27b = 62

    def hf_text_config(self, config: Fields) -> Fields:
        if config["model_type"] == _MULTIMODAL:
            return config.get("text_config") or {}
        return config

    def correct_hf(self, fields: Fields, model_type: str) -> Fields:
        ignored = [_ATTENTION_CAP, _LOGIT_CAP] if model_type == _MULTIMODAL else [_ATTENTION_CAP]
        for cap in ignored:
            if fields[cap] is not None:
                warn(
                    f"{cap} is set, but transformers doesn't apply it to this Gemma 3, so neither "
                    "do we."
                )
        return fields | dict.fromkeys(ignored)

    def hf_ropes(self, text_config: Fields) -> dict[str, Fields]:
        parameters = text_config.get("rope_parameters") or {}
        split_by_kind = parameters.keys() <= {"full_attention", "sliding_attention"}
        if not split_by_kind:
            parameters = {"full_attention": parameters}
        full = {"rope_theta": text_config.get("rope_theta", _GLOBAL_ROPE_BASE)}
        full |= parameters.get("full_attention") or {}
        full |= text_config.get("rope_scaling") or {}
        sliding = {"rope_theta": text_config.get("rope_local_base_freq", Rope.base)}
        sliding |= parameters.get("sliding_attention") or {}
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
