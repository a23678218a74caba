"""Gemma 1."""

from typing import ClassVar

from gemma_jax.checkpoints.families.family import Family, Fields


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
