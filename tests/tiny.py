"""Tiny transformers models, the reference for most tests.

Their shapes are awkward (heads x head size != width, query scalar != head size), and their weights
are large enough that the caps, the window and every norm change the result.
"""

import functools
import tempfile

import numpy as np
import torch
import transformers

import gemma_jax as gj

FAMILIES = ("gemma", "gemma2", "gemma3", "llama")
VOCAB = 256
WINDOW = 8

_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
_LOCAL = {"sliding_window": WINDOW, "query_pre_attn_scalar": 12}
_CONFIGS = {
    "gemma": (transformers.GemmaConfig, {"hidden_act": "gelu_pytorch_tanh"}),
    "gemma2": (transformers.Gemma2Config, _LOCAL),
    "gemma3": (
        transformers.Gemma3TextConfig,
        {
            **_LOCAL,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "llama": (
        transformers.LlamaConfig,
        {
            "hidden_size": 48,
            "num_attention_heads": 6,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e4,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
}


def reference(family="gemma2", seed=0, **overrides):
    """A seeded float32 model with eager attention. `overrides` are fields of its config."""
    config_class, fields = _CONFIGS[family]
    config = config_class(**{**_SHAPE, **fields, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        deviation = 0.3 if "norm" in name else 0.15
        if "q_proj" in name or "k_proj" in name:
            deviation = 0.4
        if name == "model.norm.weight":
            deviation = 5.0  # Mixed signs, or a tied head would repeat the input token forever.
        weight.data = deviation * torch.randn(weight.shape, generator=generator)
        if family == "llama" and "norm" in name:
            weight.data += 1
    return model.eval()


def random_ids(length, seed=0, vocab=VOCAB):
    return np.random.default_rng(seed).integers(3, vocab, length).tolist()


@torch.no_grad()
def reference_logits(model, ids, **inputs):
    """[time, vocab] for one row of ids."""
    return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].float().numpy()


def reference_greedy(model, ids, count):
    """`count` greedy tokens, whether or not one of them is an ending token."""
    ids = torch.tensor([ids])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return out[0, ids.shape[1] :].tolist()


def logit_error(ours, expected):
    """The largest difference, as a share of the largest logit."""
    assert ours.shape == expected.shape
    return np.abs(np.asarray(ours) - expected).max() / np.abs(expected).max()


def assert_same_logits(ours, expected):
    assert logit_error(ours, expected) < 1e-4


@functools.cache
def pair(family="gemma2", seed=0, **overrides):
    """A reference, and our float32 model loaded from the folder that it saves."""
    theirs = reference(family, seed, **overrides)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return theirs, gj.load(folder, dtype="float32")
