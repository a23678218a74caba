"""Beam search in the compiled loop, by the rules of transformers with `early_stopping=False`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemma_jax.config import ModelConfig
from gemma_jax.decode.context import Context
from gemma_jax.decode.sampling import Sampling, log_softmax, penalize
from gemma_jax.decode.sequences import Output, Settings, as_rows, require_finite, start
from gemma_jax.decode.steps import CHUNK, next_logits, scan_steps
from gemma_jax.model.cache import Cache
from gemma_jax.model.params import Params


class Beams(NamedTuple):
    """For each prompt its beams, best first. One that doesn't exist scores -inf."""

    score: Any  # [prompts, beams]
    length: Any
    tokens: Any  # [prompts, beams, room]
    logprobs: Any


class Search(NamedTuple):
    running: Beams  # Scored by the sum of their log-probabilities.
    finished: Beams  # Scored by that sum / length ** length_penalty.
    token: Any  # [prompts * beams], like the cache's rows.
    seen: Any
    open: Any  # bool [prompts]: whether a running beam could still beat a finished one.
    count: Any
    sound: Any  # Whether all logits have been finite.


def beam_steps(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    search: Search,
    sampling: Sampling,
    length_penalty: Array,
    limit: Array,
) -> tuple[Cache, Search]:
    prompts, width = search.running.score.shape
    vocab = config.vocab_size

    def step(state: tuple[Cache, Search]) -> tuple[Cache, Search]:
        cache, search = state
        live = jnp.repeat(search.open, width)
        logits, cache = next_logits(config, params, cache, search.token, live)
        logprobs = log_softmax(logits)
        totals = penalize(logprobs, search.seen, sampling.repetition_penalty)
        totals += search.running.score.reshape(-1, 1)
        count = search.count + 1

        def best(totals: Array) -> tuple[Beams, Array, Array]:
            """The best continuations, each with its parent and its token."""
            score, index = lax.top_k(totals.reshape(prompts, -1), width)
            parent, token = index // vocab, index % vocab
            logprob = jnp.take_along_axis(logprobs.reshape(prompts, -1), index, 1)
            old = _take(search.running, parent)
            tokens = old.tokens.at[..., search.count].set(token)
            chosen = old.logprobs.at[..., search.count].set(logprob)
            return Beams(score, old.length + 1, tokens, chosen), parent, token

        divisor = count.astype(jnp.float32) ** length_penalty
        ending, _, token = best(totals)
        ends = (sampling.ends[token] | (count == limit)) & search.open[:, None]
        ending = ending._replace(score=jnp.where(ends, ending.score / divisor, -jnp.inf))
        pool = jax.tree.map(lambda *both: jnp.concatenate(both, 1), search.finished, ending)
        finished = _take(pool, lax.top_k(pool.score, width)[1])

        running, parent, token = best(jnp.where(sampling.ends, -jnp.inf, totals))
        rows = (parent + width * jnp.arange(prompts)[:, None]).ravel()
        cache, seen = jax.tree.map(lambda leaf: leaf[rows], (cache, search.seen))
        seen |= token.reshape(-1, 1) == jnp.arange(vocab)
        hopeful = (running.score[:, 0] / divisor > finished.score[:, -1]) & (count < limit)
        sound = search.sound & (jnp.isfinite(logits).all(-1) | ~live).all()
        still_open = search.open & hopeful & sound
        return cache, Search(running, finished, token.ravel(), seen, still_open, count, sound)

    return scan_steps(step, (cache, search), limit, lambda s: s[1].open.any(), lambda _: None)[0]


def search_beams(
    context: Context,
    outputs: Sequence[Output],
    width: int,
    length_penalty: float,
    settings: Settings,
) -> None:
    """Fill `outputs`, which has each prompt `width` times, with its beams, best first."""
    batch, limit = start(context, outputs, width), settings.max_new_tokens
    rows = as_rows(outputs, batch, context.config.vocab_size)
    shape = (batch // width, width)
    room = (*shape, max(256, 1 << (limit - 1).bit_length()))
    none = Beams(
        np.full(shape, -np.inf, np.float32),
        np.zeros(shape, np.int32),
        np.zeros(room, np.int32),
        np.zeros(room, np.float32),
    )
    first = none._replace(score=np.where(np.arange(width) == 0, np.float32(0), none.score))
    search = Search(first, none, rows.token, rows.seen, rows.live[::width], np.int32(0), np.True_)
    longest = max(len(output.prompt) for output in outputs)
    while search.open.any():
        context.reserve(longest - 1 + min(int(search.count) + CHUNK, limit), batch)
        knobs = (settings.sampling, np.float32(length_penalty), np.int32(limit))
        search = context.run(beam_steps, search, *knobs)
    require_finite(0 if search.sound else np.nan, f"new token {search.count}")

    for row, output in enumerate(outputs):
        score, length, tokens, logprobs = (leaf[divmod(row, width)] for leaf in search.finished)
        output.tokens, output.logprobs = tokens[:length].tolist(), logprobs[:length].tolist()
        output.finish_reason = "stop" if settings.sampling.ends[tokens[length - 1]] else "length"
        output.score = float(score)


def _take(beams: Beams, index: Array) -> Beams:
    return jax.tree.map(lambda leaf: jax.vmap(lambda rows, at: rows[at])(leaf, index), beams)
