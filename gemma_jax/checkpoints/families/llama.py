"""Llama, and the models that share its architecture."""

from typing import ClassVar

from gemma_jax.checkpoints.families.family import Family
from gemma_jax.config import Fields


class Llama(Family):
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
