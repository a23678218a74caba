"""From logits to a token: biases, penalties and bans, then the filters and the draw."""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from gemma_jax import ops
from gemma_jax.engine.buckets import power_of_two
from gemma_jax.engine.sequence import NO_TOKEN, SamplingParams, Sequence

MIN_BIASES = 512  # Room for biased tokens. More compile the model again.

# Not -inf, below which lie only NaNs: the search for top-k's cutoff would step on those.
_BANNED = np.finfo(np.float32).min

_BLOCK = 512  # The vocabulary is drawn from in blocks of this size.
_MIN_STOPS = 8  # Room for stop ids.


class Penalties(NamedTuple):
    repetition: Float[Array, "rows"]
    presence: Float[Array, "rows"]
    frequency: Float[Array, "rows"]
    biased_ids: Int[Array, "rows biases"]  # Padded with NO_TOKEN.
    biases: Float[Array, "rows biases"]
    min_new_tokens: Int[Array, "rows"]
    banned: UInt32[Array, "rows vocab/32"]  # For the next token. Bit 0 of word 0 is id 0.
    prompt: Int[Array, "rows length"]  # Padded with NO_TOKEN, like the next.
    new_tokens: Int[Array, "rows length"]


class Seen(NamedTuple):
    in_prompt: Bool[Array, "rows vocab"]
    counts: Int[Array, "rows vocab"]  # Among the new tokens.

    def add(self, tokens: Int[Array, "rows count"]) -> "Seen":
        counts = self.counts.at[_places(self.counts, tokens)].add(1, mode="drop")
        return self._replace(counts=counts)


class BannedSequences:
    """A `Constraint` for transformers' bad words, repeated n-grams and suppressed first tokens."""

    def __init__(
        self,
        prompt: list[int],
        vocab_size: int,
        phrases: abc.Sequence[list[int]],
        ngram_size: int,
        first_tokens: abc.Sequence[int],
    ) -> None:
        self._ids: list[int] = []
        self._words = -(-vocab_size // 32)
        self._ngram_size = ngram_size
        self._banned_after: dict[tuple[int, ...], set[int]] = {}
        for phrase in phrases:
            self._ban(phrase)
        self._lengths = {len(phrase) - 1 for phrase in phrases}
        if ngram_size:
            self._lengths.add(ngram_size - 1)
        for token in prompt:
            self._append(token)
        self.allowed = self._all_but({*first_tokens, *self._banned_now()})

    def advance(self, token: int) -> None:
        self._append(token)
        self.allowed = self._all_but(self._banned_now())

    def _append(self, token: int) -> None:
        self._ids.append(token)
        if 0 < self._ngram_size <= len(self._ids):
            self._ban(self._ids[-self._ngram_size :])

    def _ban(self, phrase: list[int]) -> None:
        self._banned_after.setdefault(tuple(phrase[:-1]), set()).add(phrase[-1])

    def _banned_now(self) -> set[int]:
        endings = (tuple(self._ids[-length:]) if length else () for length in self._lengths)
        return {token for ending in endings for token in self._banned_after.get(ending, ())}

    def _all_but(self, banned: set[int]) -> np.ndarray:
        allowed = np.ones(32 * self._words, bool)
        allowed[[token for token in banned if token < len(allowed)]] = False
        return np.packbits(allowed, bitorder="little").view(np.uint32)


def stack_penalties(
    sequences: abc.Sequence[Sequence | None], length: int, vocab_size: int
) -> Penalties:
    """On the host."""
    rows = [sequence.sampling if sequence else SamplingParams() for sequence in sequences]
    biases = max(MIN_BIASES, power_of_two(max(len(row.logit_bias) for row in rows)))
    stacked = Penalties._make(
        (
            np.array([row.repetition_penalty for row in rows], np.float32),
            np.array([row.presence_penalty for row in rows], np.float32),
            np.array([row.frequency_penalty for row in rows], np.float32),
            np.full((len(rows), biases), NO_TOKEN, np.int32),
            np.zeros((len(rows), biases), np.float32),
            np.array([row.min_new_tokens for row in rows], np.int32),
            np.zeros((len(rows), -(-vocab_size // 32)), np.uint32),
            np.full((len(rows), length), NO_TOKEN, np.int32),
            np.full((len(rows), length), NO_TOKEN, np.int32),
        )
    )
    for row, sequence in enumerate(sequences):
        if sequence and sequence.is_penalized:
            _fill(stacked, row, sequence)
    return stacked


def seen_so_far(penalties: Penalties, vocab_size: int) -> Seen:
    none = jnp.zeros((len(penalties.prompt), vocab_size), bool)
    in_prompt = none.at[_places(none, penalties.prompt)].set(True, mode="drop")
    return Seen(in_prompt, none.astype(jnp.int32)).add(penalties.new_tokens)


def penalized(
    logits: Float[Array, "rows vocab"],
    penalties: Penalties,
    seen: Seen,
    drawn: Int[Array, "rows"],
    stop_ids: Int[Array, "rows stops"],
) -> Float[Array, "rows vocab"]:
    """The repetition penalty counts the prompt, as in transformers. OpenAI's two don't."""
    written = seen.counts > 0
    scores = logits.at[_places(logits, penalties.biased_ids)].add(penalties.biases, mode="drop")
    scores = penalize(scores, seen.in_prompt | written, penalties.repetition)
    scores -= penalties.presence[:, None] * written + penalties.frequency[:, None] * seen.counts

    too_early = drawn < penalties.min_new_tokens
    held_back = jnp.where(too_early[:, None], stop_ids, NO_TOKEN)
    scores = scores.at[_places(scores, held_back)].set(_BANNED, mode="drop")
    bits = penalties.banned[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    banned = bits.reshape(len(scores), -1)[:, : scores.shape[1]]
    return jnp.where(banned == 1, _BANNED, scores)


def penalize(
    scores: Float[Array, "rows vocab"],
    appeared: Bool[Array, "rows vocab"],
    penalty: Float[Array, "rows"],
) -> Float[Array, "rows vocab"]:
    lowered = jnp.where(scores < 0, scores * penalty[:, None], scores / penalty[:, None])
    return jnp.where(appeared, lowered, scores)


def _fill(stacked: Penalties, row: int, sequence: Sequence) -> None:
    def put(column: Array, values: abc.Sequence[float] | np.ndarray) -> None:
        cast(np.ndarray, column)[row, : len(values)] = values

    put(stacked.biased_ids, [token for token, _ in sequence.sampling.logit_bias])
    put(stacked.biases, [bias for _, bias in sequence.sampling.logit_bias])
    put(stacked.prompt, sequence.prompt)
    put(stacked.new_tokens, sequence.tokens)
    if sequence.constraint:
        put(stacked.banned, ~sequence.constraint.allowed[: stacked.banned.shape[1]])
    banned = cast(np.ndarray, stacked.banned)[row]
    for word, bit in (divmod(token, 32) for token in sequence.sampling.suppressed_ids):
        if word < len(banned):  # A draft model may have fewer rows.
            banned[word] |= 1 << bit


def _places(table: Array, ids: Int[Array, "rows count"]) -> tuple[Array, Array]:
    """The index of each row's ids. NO_TOKEN is moved past the end, where an update is dropped."""
    return jnp.arange(len(table))[:, None], jnp.where(ids == NO_TOKEN, table.shape[1], ids)


class SamplingTensors(NamedTuple):
    """`SamplingParams` for each row, and its random key."""

    temperature: Float[Array, "rows"]
    top_k: Int[Array, "rows"]
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    penalized: Bool[Array, "rows"]
    stop_ids: Int[Array, "rows stops"]  # Padded with -1.
    key: UInt32[Array, "rows 2"]


class SamplingFlags(NamedTuple):
    """The parts of sampling that any row uses. A plain bool leaves no branch in the program."""

    samples: Bool[Array, ""] | bool
    top_k: Bool[Array, ""] | bool
    top_p: Bool[Array, ""] | bool
    penalties: Bool[Array, ""] | bool

    @classmethod
    def of(cls, sampling: SamplingTensors) -> Self:
        used = sampling.temperature > 0, sampling.top_k > 0, sampling.top_p < 1, sampling.penalized
        return cls(*(rows.any() for rows in used))


def stack_sampling(sequences: abc.Sequence[Sequence | None]) -> SamplingTensors:
    """On the host. A row with no sequence is greedy."""
    idle = SamplingParams()
    rows = [sequence.sampling if sequence else idle for sequence in sequences]
    stops = max(_MIN_STOPS, power_of_two(max(len(row.stop_ids) for row in rows)))

    def column(values: abc.Sequence[object], dtype: DTypeLike) -> Array:
        return cast(Array, np.array(values, dtype))

    return SamplingTensors(
        column([row.temperature for row in rows], np.float32),
        column([row.top_k for row in rows], np.int32),
        column([row.top_p for row in rows], np.float32),
        column([row.min_p for row in rows], np.float32),
        column([bool(sequence and sequence.is_penalized) for sequence in sequences], bool),
        column([row.stop_ids + (-1,) * (stops - len(row.stop_ids)) for row in rows], np.int32),
        column([sequence.key if sequence else (0, 0) for sequence in sequences], np.uint32),
    )


def filtered_weights(
    scores: Float[Array, "rows vocab"], sampling: SamplingTensors, needs: SamplingFlags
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

    weights = when(needs.top_k, top_k, weights)
    weights = when(needs.top_p, top_p, weights)
    return jnp.where(weights >= sampling.min_p[:, None], weights, 0)  # The largest weight is 1.


def choose(
    scores: Float[Array, "rows vocab"],
    sampling: SamplingTensors,
    count: Int[Array, "rows"],
    needs: SamplingFlags,
) -> Int[Array, "rows"]:
    """A token for each row, which depends only on the row's scores, key and count of tokens."""

    def draw(weights: Array, key: Array, count: Array) -> Array:
        # A block, then a token in it: noise for 1,024 choices in place of 262,144.
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        outer, inner = jax.random.split(jax.random.fold_in(key, count))
        block = jax.random.categorical(outer, jnp.log(_blocks(weights, _BLOCK).sum(-1)))
        within = jax.random.categorical(inner, jnp.log(_blocks(weights, _BLOCK)[block]))
        return (block * _BLOCK + within).astype(jnp.int32)

    def drawn(likeliest: Array) -> Array:
        tokens = jax.vmap(draw)(filtered_weights(scores, sampling, needs), sampling.key, count)
        return jnp.where(sampling.temperature > 0, tokens, likeliest)

    return when(needs.samples, drawn, argmax(scores))


def argmax(scores: Float[Array, "*rows vocab"]) -> Int[Array, "*rows"]:
    """Two plain reductions, which every backend vectorises. Not all do `jnp.argmax`."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    return jnp.where(scores == scores.max(-1, keepdims=True), ids, ids[-1]).min(-1)


def log_softmax(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows vocab"]:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - jnp.log(_total(jnp.exp(shifted)))[..., None]


def when(needed: Array | bool, change: Callable[[Array], Array], value: Array) -> Array:
    if isinstance(needed, bool):
        return change(value) if needed else value
    return lax.cond(needed, change, lambda same: same, value)


def _cutoff(scores: Array, weights: Array | float, surplus: Array) -> Array:
    """The highest score for which those below it weigh at most `surplus`: [batch, 1].

    Found a few bits at a time, which is exact and needs no sort. Ties at the cutoff all stay.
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
    """In one pass. Of separate sums a GPU fuses only 8, and ends each in a kernel of its own."""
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
