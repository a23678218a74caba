"""A tiny EmbeddingGemma 2 from transformers, with the demo's tokenizer."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from gemma_jax.checkpoints.sources import DEMO
from tests import tiny

SIZE, CONTEXT = 48, 1500
PREFIXES = {"query": "find one: ", "document": "two, "}


@functools.cache
def reference():
    text = transformers.EmbeddingGemma2TextConfig(
        vocab_size=len(tokenizer()),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        global_head_dim=24,
        sliding_window=tiny.WINDOW,
        max_position_embeddings=CONTEXT,
        hidden_size_per_layer_input=12,
        embedding_dim=SIZE,
    )
    config = transformers.EmbeddingGemma2Config(text_config=text)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    return tiny.fill_like_gemma4(model)


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(DEMO)


@functools.cache
def folder():
    """Laid out as the release is."""
    path = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, path)
    reference().save_pretrained(path)
    for file in DEMO.glob("tokenizer*"):
        shutil.copy(file, path)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": at, "type": f"sentence_transformers.{kind}"} for at, kind in kinds.items()]
    pooling = {"embedding_dimension": SIZE, "pooling_mode": "mean", "include_prompt": True}
    (path / "1_Pooling").mkdir()
    (path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (path / "modules.json").write_text(json.dumps(modules))
    (path / "config_sentence_transformers.json").write_text(json.dumps({"prompts": PREFIXES}))
    return path


def ids_of(text):
    words = tokenizer()(text, add_special_tokens=False, split_special_tokens=True).input_ids
    return [tokenizer().bos_token_id, *words, tokenizer().eos_token_id]


@torch.no_grad()
def expected(texts, prefix="", size=None, model=None):
    """Of texts or lists of ids, each run alone."""
    rows = []
    for text in texts:
        ids = ids_of(prefix + text) if isinstance(text, str) else text
        mean = (model or reference())(torch.tensor([ids])).last_hidden_state[0].mean(0)
        rows.append(torch.nn.functional.normalize(mean[:size], dim=0).numpy())
    return np.stack(rows)


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    assert np.shape(ours) == theirs.shape
