"""Continuous batching on one KV cache: token ids in, token ids out. Start at `scheduler.py`."""
