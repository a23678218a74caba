"""Variants of the tiny models, for tests that compile many shapes or run many tokens."""

import functools

from tests import tiny

# Tests run unoptimised machine code, in which attention to a long cache is most of the time.
NARROW = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
LONG = NARROW | {"max_position_embeddings": 8192}

_LAYER_TYPES = {"local": "sliding_attention", "global": "full_attention"}


@functools.cache
def pair_of(kind, **overrides):
    """`tiny.pair` with both layers "local" or both "global", which compiles half the programs."""
    return tiny.pair.__wrapped__(layer_types=[_LAYER_TYPES[kind]] * 2, **overrides)
