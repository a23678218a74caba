"""Gemma 2: local and global layers in turn, and soft caps."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gemma_jax.checkpoints.families.family import Family, Fields, warn_of_gguf
from gemma_jax.config import ModelConfig
from gemma_jax.errors import warn

_WIDTH_OF_9B = 3584


class Gemma2(Family):
    name = "gemma2"
    window_period = 2
    one_rope = True

    hf_model_types = ("gemma2",)
    hf_architecture = "Gemma2ForCausalLM"
    hf_activation_key = "hidden_activation"
    hf_defaults: ClassVar[Fields] = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    gguf_defaults: ClassVar[Fields] = {"attention.sliding_window": 4096}
    depth_of_27b = 46

    def mend_hf(self, fields: Fields, model_type: str) -> Fields:
        if fields["hidden_size"] == _WIDTH_OF_9B and fields["query_pre_attn_scalar"] == 224:
            warn(
                "query_pre_attn_scalar is 224, as in early configs of Gemma 2 9B. It is honoured, "
                "but 256 is the corrected value: change it in config.json."
            )
        return fields

    def mend_gguf(self, metadata: Mapping[str, Any], release: ModelConfig | None) -> Fields:
        mended = {}
        for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
            if cap not in metadata:
                mended[cap] = self.hf_defaults[cap]
                warn_of_gguf(f"has no {cap} (soft cap). Using Gemma 2's, {mended[cap]:g}")
        return mended
