"""From scores to a token: temperature, top-k, top-p, min-p and the draw.

Every setting is an array with an entry for each row, so a new value compiles nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from gemma_jax import ops

# Not -inf, below which lie only NaNs: the search for top-k's cutoff would step on those.
BANNED = np.finfo(np.float32).min

_BLOCK = 512  # The vocabulary is drawn from in blocks of this size.


class SamplingTensors(NamedTuple):
    temperature: Float[Array, "rows"]  # 0 is greedy.
    top_k: Int[Array, "rows"]  # 0 is off. It must be below the size of the vocabulary.
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    key: UInt32[Array, "rows 2"]


class SamplingFlags(NamedTuple):
    """The parts of sampling that any row uses. A plain bool leaves no branch in the program."""

    samples: Bool[Array, ""] | bool
    top_k: Bool[Array, ""] | bool
    top_p: Bool[Array, ""] | bool

    @classmethod
    def of(cls, sampling: SamplingTensors) -> Self:
        used = sampling.temperature > 0, sampling.top_k > 0, sampling.top_p < 1
        return cls(*(rows.any() for rows in used))


class Noise(NamedTuple):
    """Gumbel noise for two draws of 512 choices each, in place of one draw of 262,144."""

    blocks: Float[Array, "rows blocks"]
    tokens: Float[Array, "rows block"]


def filtered_weights(
    scores: Float[Array, "rows vocab"], sampling: SamplingTensors, flags: SamplingFlags
) -> Float[Array, "rows vocab"]:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p, in that order."""
    temperature = jnp.where(sampling.temperature > 0, sampling.temperature, 1)
    weights = jnp.exp((scores - scores.max(-1, keepdims=True)) / temperature[:, None])
    has_top_k, has_top_p = sampling.top_k > 0, sampling.top_p < 1

    def top_k(weights: Array) -> Array:
        surplus = (scores.shape[-1] - sampling.top_k).astype(jnp.float32)
        dropped = has_top_k[:, None] & (scores < _cutoff(scores, 1.0, surplus))
        return jnp.where(dropped, 0, weights)

    def top_p(weights: Array) -> Array:
        surplus = (1 - sampling.top_p) * _total(weights)
        dropped = has_top_p[:, None] & (scores < _cutoff(scores, weights, surplus))
        return jnp.where(dropped, 0, weights)

    weights = when(flags.top_k, top_k, weights)
    weights = when(flags.top_p, top_p, weights)
    return jnp.where(weights >= sampling.min_p[:, None], weights, 0)  # The largest weight is 1.


def choose(
    scores: Float[Array, "rows vocab"],
    sampling: SamplingTensors,
    count: Int[Array, "rows"],
    flags: SamplingFlags,
) -> Int[Array, "rows"]:
    """A token for each row, which depends only on the row's scores, key and count of tokens."""

    def drawn(likeliest: Array) -> Array:
        noise = gumbel_noise(sampling.key, count, scores.shape[-1])
        tokens = draw(filtered_weights(scores, sampling, flags), noise)
        return jnp.where(sampling.temperature > 0, tokens, likeliest)

    return when(flags.samples, drawn, argmax(scores))


def gumbel_noise(key: UInt32[Array, "rows 2"], count: Int[Array, "rows"], vocab_size: int) -> Noise:
    """The noise for each row's next token, which depends only on its key and count of tokens."""

    def of_row(key: Array, count: Array) -> Noise:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        outer, inner = jax.random.split(jax.random.fold_in(key, count))
        blocks = math.ceil(vocab_size / _BLOCK)
        return Noise(jax.random.gumbel(outer, (blocks,)), jax.random.gumbel(inner, (_BLOCK,)))

    return jax.vmap(of_row)(key, count)


def draw(weights: Float[Array, "rows vocab"], noise: Noise) -> Int[Array, "rows"]:
    """The Gumbel-max trick, for a block of the vocabulary and then for a token in it."""

    def of_row(weights: Array, noise: Noise) -> Array:
        blocks = _blocks(weights, _BLOCK)
        block = jnp.argmax(noise.blocks + jnp.log(blocks.sum(-1)))
        within = jnp.argmax(noise.tokens + jnp.log(blocks[block]))
        return (block * _BLOCK + within).astype(jnp.int32)

    return jax.vmap(of_row)(weights, noise)


def argmax(scores: Float[Array, "*rows vocab"]) -> Int[Array, "*rows"]:
    """As two plain reductions, since not every backend vectorises `jnp.argmax`."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    return jnp.where(scores == scores.max(-1, keepdims=True), ids, ids[-1]).min(-1)


def log_softmax(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows vocab"]:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - jnp.log(_total(jnp.exp(shifted)))[..., None]


def when(needed: Array | bool, change: Callable[[Array], Array], value: Array) -> Array:
    """Apply `change` if `needed`: by a Python `if` for a bool, and by `lax.cond` for an array."""
    if isinstance(needed, bool):
        return change(value) if needed else value
    return lax.cond(needed, change, lambda same: same, value)


def _cutoff(scores: Array, weights: Array | float, surplus: Array) -> Array:
    """The highest score for which those below it weigh at most `surplus`: [batch, 1].

    It is found a few bits at a time, which is exact and needs no sort. Ties at the cutoff all stay.
    """

    def as_float(rank: Array) -> Array:  # The float32 with this rank among all of them.
        pattern = jnp.where(rank >> 31 == 1, rank ^ jnp.uint32(1 << 31), ~rank)
        return lax.bitcast_convert_type(pattern, jnp.float32)[:, None]

    def set_digit(index: Array, rank: Array) -> Array:
        unit = jnp.uint32(1 << 32 - bits) >> (index * bits).astype(jnp.uint32)
        tried = [rank | unit * digit for digit in range(1, 1 << bits)]
        terms = [jnp.where(scores >= as_float(higher), 0, weights) for higher in tried]
        for higher, below in zip(tried, _sums(terms), strict=True):
            rank = jnp.where(below <= surplus, higher, rank)
        return rank

    bits = ops.current().cutoff_bits
    rank = lax.fori_loop(0, 32 // bits, set_digit, jnp.zeros(len(scores), jnp.uint32))
    return jnp.fmin(as_float(rank), scores.max(-1, keepdims=True))


def _sums(terms: list[Float[Array, "rows vocab"]]) -> list[Float[Array, "rows"]]:
    """Sum each term in one pass. A GPU fuses only 8 separate sums, with a kernel to end each."""
    if len(terms) <= 8:
        return [term.sum(-1) for term in terms]

    def add(left: list[Array], right: list[Array]) -> list[Array]:
        return jax.tree.map(jnp.add, left, right)

    blocks = [_blocks(term, _BLOCK) for term in terms]  # One long sum would lose small terms.
    return list(jnp.stack(lax.reduce(blocks, [np.float32(0)] * len(terms), add, (2,))).sum(-1))


def _blocks(weights: Array, size: int) -> Array:
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % size)]
    return jnp.pad(weights, padding).reshape(*weights.shape[:-1], -1, size)


def _total(weights: Array) -> Array:
    """A tree of sums. One running sum would round the vocabulary's many small terms away."""
    while weights.shape[-1] > 1:
        weights = lax.optimization_barrier(_blocks(weights, min(64, weights.shape[-1])).sum(-1))
    return weights[..., 0]
