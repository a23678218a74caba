"""Checkpoints: a reader for each format, adapters, and writers.

A reader gives a config and lazy tensors. Merging, casting, checking and quantising happen after
that, the same for every format, a block of rows at a time.
"""

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.detect import open_checkpoint, read_config
from gemma_jax.checkpoints.in_memory import save_model
from gemma_jax.checkpoints.load import load_params
from gemma_jax.checkpoints.save import convert

__all__ = ["Checkpoint", "convert", "load_params", "open_checkpoint", "read_config", "save_model"]
