"""Google's `gemma` library on random weights. Arguments: a preset and a dtype."""

import sys
import types

import jax
import jax.numpy as jnp
from gemma import gm

from benchmarks.engines import serve

preset, dtype = sys.argv[1:]
model = getattr(gm.nn, preset.upper().replace("GEMMA", "Gemma").replace("-", "_"))(dtype=dtype)
shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]
params = jax.tree.map(lambda x: 0.02 * jax.random.normal(jax.random.key(0), x.shape, dtype), shapes)
# The library's own tokenizer would be fetched from a bucket. Here a prompt is its ids in digits.
tokenizer = types.SimpleNamespace(
    VERSION=None,
    FORMAT=gm.text.Gemma3Tokenizer.FORMAT,
    FORBIDDEN_TOKENS=(),
    special_tokens=gm.text.Gemma3Tokenizer.special_tokens,
    encode=lambda text, **_: [int(word) for word in text.split()],
    decode=lambda ids: "",
)
sampler = gm.text.Sampler(
    model=model,
    params=params,
    tokenizer=tokenizer,
    cache_length=640,
    max_out_length=128,
    pad_length=(32, 512),
)


def generate(prompts: list[list[int]], count: int) -> None:
    texts = [" ".join(map(str, ids)) for ids in prompts]
    out = sampler.sample(texts, max_new_tokens=count, return_state=True)
    assert int(out.state.step) == count


serve(generate)
