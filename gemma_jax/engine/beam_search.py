"""Beam search in a compiled loop, by the rules of transformers with `early_stopping=False`.

It reorders the rows of its KV cache at each step, so it has one of its own.
"""

from collections import abc
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import ops
from gemma_jax.config import ModelConfig
from gemma_jax.engine.buckets import (
    Chunk,
    SchedulerConfig,
    Segment,
    Shape,
    next_chunk,
    power_of_two,
)
from gemma_jax.engine.penalties import penalize
from gemma_jax.engine.programs import (
    KVCache,
    ModelInput,
    for_host,
    inlined_logits,
    kept_in_place,
    scan_steps,
    updates_in_place,
)
from gemma_jax.engine.runner import Runner
from gemma_jax.engine.scheduler import Counters
from gemma_jax.engine.sequence import MAX_STEPS, NO_TOKEN, Sequence
from gemma_jax.model.params import Params
from gemma_jax.model.sampler import log_softmax


class BeamGroup(NamedTuple):
    """One prompt's search. Its sequences get the beams, best first."""

    sequences: list[Sequence]
    length_penalty: float

    @property
    def settings(self) -> tuple[object, ...]:
        """Groups that agree on these can share a KV cache."""
        first = self.sequences[0]
        return len(self.sequences), self.length_penalty, first.sampling, first.max_new_tokens

    @property
    def unfinished(self) -> bool:
        return self.sequences[0].finish_reason is None


class Beams(NamedTuple):
    """For each prompt its beams, best first. One that doesn't exist scores -inf."""

    score: Float[Array, "prompts beams"]
    length: Int[Array, "prompts beams"]
    tokens: Int[Array, "prompts beams room"]
    logprobs: Float[Array, "prompts beams room"]


class Search(NamedTuple):
    running: Beams  # Scored by the sum of their log-probabilities.
    finished: Beams  # Scored by that sum / length ** length_penalty.
    token: Int[Array, "rows"]  # The last of each running beam.
    appeared: Bool[Array, "rows vocab"]  # For the repetition penalty.
    open: Bool[Array, "prompts"]  # Whether a running beam could still beat a finished one.
    failed_at: Int[Array, "prompts"]  # The first token whose logits weren't finite, or 0.
    drawn: Int[Array, ""]  # New tokens in each running beam.


@updates_in_place
def beam_steps(
    config: ModelConfig,
    kv_cache: KVCache,
    params: Params,
    search: Search,
    first: ModelInput,
    stop_ids: Int[Array, "stops"],
    repetition_penalty: Float[Array, "1"],
    suppressed_ids: Int[Array, "count"],
    length_penalty: Float[Array, ""],
    limit: Int[Array, ""],
) -> tuple[KVCache, Search]:
    prompts, width = search.running.score.shape
    vocab = config.vocab_size
    is_stop = (jnp.arange(vocab)[:, None] == stop_ids).any(1)

    def step(state: tuple[KVCache, Search], _: Array) -> tuple[tuple[KVCache, Search], None]:
        kv_cache, search = state
        fed = jnp.where(jnp.repeat(search.open, width), search.token, NO_TOKEN)
        inputs = first._replace(tokens=fed[:, None], start=first.start + search.drawn)
        kv_cache, logits = inlined_logits(config, params, kv_cache, inputs)
        logprobs = log_softmax(logits)
        totals = penalize(logprobs, search.appeared, repetition_penalty)
        totals = totals.at[:, suppressed_ids].set(-jnp.inf)
        totals += search.running.score.reshape(-1, 1)
        count = search.drawn + search.open.any()  # A step past the end changes no result.

        def best(totals: Array) -> tuple[Beams, Array, Array]:
            """The best continuations, each with its parent and its token."""
            score, index = lax.top_k(totals.reshape(prompts, -1), width)
            parent, token = index // vocab, index % vocab
            logprob = jnp.take_along_axis(logprobs.reshape(prompts, -1), index, 1)
            old = _take(search.running, parent)
            tokens = old.tokens.at[..., search.drawn].set(token)
            chosen = old.logprobs.at[..., search.drawn].set(logprob)
            return Beams(score, old.length + 1, tokens, chosen), parent, token

        divisor = count.astype(jnp.float32) ** length_penalty
        ending, _, token = best(totals)
        ends = (is_stop[token] | (count == limit)) & search.open[:, None]
        ending = ending._replace(score=jnp.where(ends, ending.score / divisor, -jnp.inf))
        ended = jax.tree.map(lambda *both: jnp.concatenate(both, 1), search.finished, ending)
        finished = _take(ended, lax.top_k(ended.score, width)[1])

        running, parent, token = best(jnp.where(is_stop, -jnp.inf, totals))
        rows = (parent + width * jnp.arange(prompts)[:, None]).ravel()
        kv_cache, appeared = jax.tree.map(lambda leaf: leaf[rows], (kv_cache, search.appeared))
        appeared |= token.reshape(-1, 1) == jnp.arange(vocab)
        hopeful = (running.score[:, 0] / divisor > finished.score[:, -1]) & (count < limit)
        fails = search.open & ~jnp.isfinite(logits).reshape(prompts, -1).all(1)
        failed_at = jnp.where(fails, count, search.failed_at)
        still_open = search.open & hopeful & ~fails
        search = Search(running, finished, token.ravel(), appeared, still_open, failed_at, count)
        return (kv_cache, search), None

    if steps := ops.current().fixed_steps:
        (kv_cache, search), _ = lax.scan(step, (kv_cache, search), jnp.arange(steps))
    else:
        (kv_cache, search), _ = scan_steps(
            step, lambda state, _: state[1].open.any(), (kv_cache, search), None
        )
    return kept_in_place(kv_cache), for_host(search)


def search_beams(
    runner: Runner, limits: SchedulerConfig, groups: abc.Sequence[BeamGroup], counters: Counters
) -> Iterator[None]:
    """Fill in the sequences of groups with equal settings. It yields after each call."""
    first, width = groups[0].sequences[0], len(groups[0].sequences)
    rows: list[Sequence | None] = [sequence for group in groups for sequence in group.sequences]
    rows += [None] * (width * power_of_two(len(groups)) - len(rows))
    longest = max(len(group.sequences[0].prompt) for group in groups)
    runner.allocate(Shape(len(rows), limits.cache_length(longest)))
    yield from _prefill(runner, limits, groups, counters)

    search = _first_search(rows, width, first.max_new_tokens, runner.weights.config.vocab_size)
    segments = [
        Segment(row, len(sequence.prompt) - 1, [], sequence.adapter)
        for row, sequence in enumerate(rows)
        if sequence
    ]
    settings = (
        np.array(first.sampling.stop_ids, np.int32),
        np.array([first.sampling.repetition_penalty], np.float32),
        np.array(first.sampling.suppressed_ids, np.int32),
        np.float32(groups[0].length_penalty),
        np.int32(first.max_new_tokens),
    )
    while search.open.any() and any(group.unfinished for group in groups):
        needed = longest - 1 + min(int(search.drawn) + MAX_STEPS, first.max_new_tokens)
        if needed > runner.shape.length:
            _grow(runner, limits.cache_length(needed))
        inputs = runner.model_input(Chunk(Shape(len(rows), 1), segments))._replace(rows=None)
        arrays = runner.weights.params, search, inputs, *settings
        runner.kv_cache, search = runner.launch(beam_steps, runner.kv_cache, *arrays)
        search = jax.device_get(search)
        yield
    counters.row_steps += int(search.drawn) * len(rows)
    for number, group in enumerate(groups):
        if group.unfinished:
            _record(search, number, group.sequences)
            counters.new_tokens += sum(len(sequence.tokens) for sequence in group.sequences)


def _prefill(
    runner: Runner, limits: SchedulerConfig, groups: abc.Sequence[BeamGroup], counters: Counters
) -> Iterator[None]:
    """Each prompt goes into its group's first row, and is copied to the others."""
    width = len(groups[0].sequences)
    for number, group in enumerate(groups):
        ids = group.sequences[0].prompt[:-1]
        rest = Segment(number * width, 0, ids, group.sequences[0].adapter)
        while rest.tokens and group.unfinished:
            chunk = next_chunk([rest], limits.single_chunks, limits)
            runner.prefill(chunk)()
            rest = rest.part(chunk.tokens, len(ids))
            counters.prefill_tokens += chunk.tokens
            yield
        for row in range(rest.row + 1, rest.row + width):
            runner.write(row, runner.read(rest.row, len(ids)))


def _grow(runner: Runner, length: int) -> None:
    old = runner.shape
    contents = [list(runner.read(row, old.length)) for row in range(old.rows)]
    runner.allocate(Shape(old.rows, length))
    for row, blocks in enumerate(contents):
        runner.write(row, blocks)


def _first_search(rows: list[Sequence | None], width: int, limit: int, vocab_size: int) -> Search:
    shape = (len(rows) // width, width)
    room = (*shape, max(256, power_of_two(limit)))
    token, appeared = np.zeros(len(rows), np.int32), np.zeros((len(rows), vocab_size), bool)
    for row, sequence in enumerate(rows):
        if sequence:
            token[row] = sequence.last_token
            appeared[row, sequence.prompt] = True
    absent = np.full(shape, -np.inf, np.float32)
    only_the_first = np.where(np.arange(width) == 0, np.float32(0), absent)
    empty = np.zeros(shape, np.int32), np.zeros(room, np.int32), np.zeros(room, np.float32)
    running, finished = Beams._make((only_the_first, *empty)), Beams._make((absent, *empty))
    is_open = np.array([sequence is not None for sequence in rows[::width]])
    failed_at, drawn = np.zeros(shape[0], np.int32), np.int32(0)
    return Search._make((running, finished, token, appeared, is_open, failed_at, drawn))


def _record(search: Search, number: int, sequences: list[Sequence]) -> None:
    for beam, sequence in enumerate(sequences):
        if search.failed_at[number]:
            sequence.fail_at(int(search.failed_at[number]))
            continue
        score, length, tokens, logprobs = (leaf[number, beam] for leaf in search.finished)
        sequence.tokens, sequence.logprobs = tokens[:length].tolist(), logprobs[:length].tolist()
        sequence.score = float(score)
        stopped = sequence.last_token in sequence.sampling.stop_ids
        sequence.finish_reason = "stop" if stopped else "length"


def _take(beams: Beams, index: Int[Array, "prompts beams"]) -> Beams:
    return jax.tree.map(lambda leaf: jax.vmap(lambda rows, at: rows[at])(leaf, index), beams)
