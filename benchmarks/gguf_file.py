"""A float32 GGUF of a checkpoint, with no tokenizer, for llama.cpp to quantise and run."""

import dataclasses
import warnings
from pathlib import Path

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.save import write_checkpoint


def write_gguf(checkpoint: Checkpoint, path: Path) -> Path:
    if not path.exists():
        bare = dataclasses.replace(checkpoint, tokenizer=None, stop_ids=(), sampling={})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "With no tokenizer")
            write_checkpoint(bare, path, "gguf", "float32")
    return path
