"""From logits to a token. Every setting is traced, so a new value compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_BLOCK = 512  # The vocabulary is drawn from in blocks of this size.


class Sampling(NamedTuple):
    """Scalars, but for `ends`."""

    temperature: Any  # 0 is greedy.
    top_k: Any  # 0 is off.
    top_p: Any  # 1 is off.
    min_p: Any  # 0 is off.
    repetition_penalty: Any
    ends: Any  # bool [vocab]: the tokens that end a row.


def penalize(scores: Array, seen: Array, penalty: Array) -> Array:
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def weigh(scores: Array, sampling: Sampling) -> Array:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p, in that order."""
    weights = jnp.exp((scores - scores.max(-1, keepdims=True)) / sampling.temperature)

    def top_k(weights: Array) -> Array:
        surplus = (scores.shape[-1] - sampling.top_k).astype(jnp.float32)
        return jnp.where(scores >= _cutoff(scores, 1.0, surplus), weights, 0)

    def top_p(weights: Array) -> Array:
        surplus = (1 - sampling.top_p) * _total(weights)
        return jnp.where(scores >= _cutoff(scores, weights, surplus), weights, 0)

    weights = lax.cond(sampling.top_k > 0, top_k, lambda same: same, weights)
    weights = lax.cond(sampling.top_p < 1, top_p, lambda same: same, weights)
    return jnp.where(weights >= sampling.min_p, weights, 0)  # The largest weight is 1.


def choose(scores: Array, sampling: Sampling, keys: Array, counts: Array) -> Array:
    """A token for each row, which depends only on the row's scores, key and count of tokens."""

    def draw(weights: Array, key: Array, count: Array) -> Array:
        # A block, then a token in it: noise for 1,024 choices in place of 262,144.
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        outer, inner = jax.random.split(jax.random.fold_in(key, count))
        block = jax.random.categorical(outer, jnp.log(_blocks(weights, _BLOCK).sum(-1)))
        within = jax.random.categorical(inner, jnp.log(_blocks(weights, _BLOCK)[block]))
        return (block * _BLOCK + within).astype(jnp.int32)

    return lax.cond(
        sampling.temperature > 0,
        lambda: jax.vmap(draw)(weigh(scores, sampling), keys, counts),
        lambda: argmax(scores),
    )


def argmax(scores: Array) -> Array:
    """Two plain reductions, which a CPU vectorises; it doesn't `jnp.argmax`."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    return jnp.where(scores == scores.max(-1, keepdims=True), ids, ids[-1]).min(-1)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - jnp.log(_total(jnp.exp(shifted)))[..., None]


def _cutoff(scores: Array, weights: Array | float, surplus: Array) -> Array:
    """The highest score for which those below it weigh at most `surplus`: [batch, 1].

    Found one bit at a time, which is exact and needs no sort. Ties at the cutoff all stay.
    """

    def as_float(rank: Array) -> Array:  # The float32 with this rank among all of them.
        bits = jnp.where(rank >> 31 == 1, rank ^ jnp.uint32(1 << 31), ~rank)
        return lax.bitcast_convert_type(bits, jnp.float32)[:, None]

    def set_bit(index: Array, rank: Array) -> Array:
        higher = rank | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        below = jnp.where(scores >= as_float(higher), 0, weights).sum(-1)
        return jnp.where(below <= surplus, higher, rank)

    rank = lax.fori_loop(0, 32, set_bit, jnp.zeros(len(scores), jnp.uint32))
    return jnp.fmin(as_float(rank), scores.max(-1, keepdims=True))


def _blocks(weights: Array, size: int) -> Array:
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % size)]
    return jnp.pad(weights, padding).reshape(*weights.shape[:-1], -1, size)


def _total(weights: Array) -> Array:
    """A tree of sums. One running sum would round the vocabulary's many small terms away."""
    while weights.shape[-1] > 1:
        weights = lax.optimization_barrier(_blocks(weights, min(64, weights.shape[-1])).sum(-1))
    return weights[..., 0]
