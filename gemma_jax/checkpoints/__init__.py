"""Checkpoints: a reader for each format, adapters, and writers.

A reader gives a config and lazy tensors. Merging, casting, checking and quantising happen after
that, the same for every format, a block of rows at a time. Start at `resolve.open_checkpoint`.
"""
