"""Checkpoints: a reader for each format, adapters, and writers.

A reader gives a config and lazy tensors. Merging, casting, checking and quantising happen after
that, the same for every format, a block of rows at a time.
"""

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.detect import open_checkpoint, read_config
from gemma_jax.checkpoints.load import load_params

__all__ = ["Checkpoint", "load_params", "open_checkpoint", "read_config"]
