"""The engine's logits processors: biases, penalties and bans, for each row."""

from collections import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from gemma_jax.engine.buckets import power_of_two
from gemma_jax.engine.sequence import NO_TOKEN, SamplingParams, Sequence
from gemma_jax.model.sampler import BANNED

MIN_BIASES = 512  # The room for biased tokens. A request with more compiles a new program.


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
    """Each sequence's penalties as a row of NumPy arrays. A row with no sequence has none."""
    rows = [sequence.sampling if sequence else SamplingParams() for sequence in sequences]
    biases = max(MIN_BIASES, power_of_two(max(len(row.logit_bias) for row in rows)))
    columns: dict[str, Any] = {
        "repetition": np.array([row.repetition_penalty for row in rows], np.float32),
        "presence": np.array([row.presence_penalty for row in rows], np.float32),
        "frequency": np.array([row.frequency_penalty for row in rows], np.float32),
        "biased_ids": np.full((len(rows), biases), NO_TOKEN, np.int32),
        "biases": np.zeros((len(rows), biases), np.float32),
        "min_new_tokens": np.array([row.min_new_tokens for row in rows], np.int32),
        "banned": np.zeros((len(rows), -(-vocab_size // 32)), np.uint32),
        "prompt": np.full((len(rows), length), NO_TOKEN, np.int32),
        "new_tokens": np.full((len(rows), length), NO_TOKEN, np.int32),
    }
    for row, sequence in enumerate(sequences):
        if sequence and sequence.is_penalized:
            _fill(columns, row, sequence)
    return Penalties(**columns)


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
    scores = scores.at[_places(scores, held_back)].set(BANNED, mode="drop")
    bits = penalties.banned[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    banned = bits.reshape(len(scores), -1)[:, : scores.shape[1]]
    return jnp.where(banned == 1, BANNED, scores)


def penalize(
    scores: Float[Array, "rows vocab"],
    appeared: Bool[Array, "rows vocab"],
    penalty: Float[Array, "rows"],
) -> Float[Array, "rows vocab"]:
    lowered = jnp.where(scores < 0, scores * penalty[:, None], scores / penalty[:, None])
    return jnp.where(appeared, lowered, scores)


def _fill(columns: dict[str, np.ndarray], row: int, sequence: Sequence) -> None:
    def put(name: str, values: abc.Sequence[float]) -> None:
        columns[name][row, : len(values)] = values

    put("biased_ids", [token for token, _ in sequence.sampling.logit_bias])
    put("biases", [bias for _, bias in sequence.sampling.logit_bias])
    put("prompt", sequence.prompt)
    put("new_tokens", sequence.tokens)
    banned = columns["banned"][row]
    if sequence.constraint:
        allowed = sequence.constraint.allowed[: len(banned)]
        banned[: len(allowed)] = ~allowed
    for word, bit in (divmod(token, 32) for token in sequence.sampling.suppressed_ids):
        if word < len(banned):  # A draft model may have a smaller vocabulary.
            banned[word] |= 1 << bit


def _places(table: Array, ids: Int[Array, "rows count"]) -> tuple[Array, Array]:
    """The index of each row's ids. NO_TOKEN is moved past the end, where an update is dropped."""
    return jnp.arange(len(table))[:, None], jnp.where(ids == NO_TOKEN, table.shape[1], ids)
