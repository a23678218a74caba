"""The compiled half of decoding. Each program maps (params, cache, ...) to (cache, result).

The cache holds all of a row's tokens but the last, which the next step feeds in. So prefill needs
no logits, and the first token is drawn by the same code as the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gemma_jax.config import ModelConfig
from gemma_jax.decode.sampling import Sampling, argmax, choose, log_softmax, penalize
from gemma_jax.model.cache import SPARE_SLOTS, Cache
from gemma_jax.model.decoder import decoder, unembed
from gemma_jax.model.params import Params

# Steps in one call. No more than the spare slots, so that a chat can undo those past a stop string.
CHUNK = SPARE_SLOTS

State = TypeVar("State")


class Rows(NamedTuple):
    """What sampling needs to know of each row."""

    token: Any  # int32 [batch]: the last token, which isn't in the cache yet.
    live: Any  # bool [batch]
    count: Any  # int32 [batch]: new tokens so far.
    key: Any  # uint32 [batch, 2]
    seen: Any  # bool [batch, vocab]


class Picks(NamedTuple):
    """The token chosen for each row."""

    token: Any
    logprob: Any  # NaN if any logit wasn't finite.
    top_logprobs: Any
    top_tokens: Any


def prefill(
    config: ModelConfig, params: Params, cache: Cache, tokens: Array, mask: Array
) -> tuple[Any, None]:
    return decoder(config, params, tokens, mask, cache)[1], None


def next_logits(
    config: ModelConfig, params: Params, cache: Cache, token: Array, live: Array
) -> tuple[Array, Any]:
    x, updated = decoder(config, params, token[:, None], live[:, None], cache)
    return unembed(config, params, x[:, 0]), updated


@jax.named_scope("sample")
def pick(logits: Array, rows: Rows, sampling: Sampling, top: int) -> Picks:
    scores = penalize(logits, rows.seen, sampling.repetition_penalty)
    token = choose(scores, sampling, rows.key, rows.count)
    logprobs = log_softmax(logits)
    logprob = jnp.take_along_axis(logprobs, token[:, None], 1)[:, 0]
    best = lax.top_k(logprobs, top) if top else (None, None)
    return Picks(token, jnp.where(jnp.isfinite(logits).all(-1), logprob, jnp.nan), *best)


def decode(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    rows: Rows,
    sampling: Sampling,
    steps: Array,
    *,
    top: int,
) -> tuple[Cache, Picks]:
    """Up to `steps` tokens for each live row, as picks of shape [CHUNK, batch]."""

    def step(state: tuple[Cache, Rows, Picks]) -> tuple[Cache, Rows, Picks]:
        cache, rows, _ = state
        logits, cache = next_logits(config, params, cache, rows.token, rows.live)
        picks = pick(logits, rows, sampling, top)
        live = rows.live & ~sampling.ends[picks.token] & jnp.isfinite(picks.logprob)
        seen = rows.seen | (picks.token[:, None] == jnp.arange(config.vocab_size))
        return cache, Rows(picks.token, live, rows.count + 1, rows.key, seen), picks

    shapes = jax.eval_shape(lambda: pick(rows.seen.astype(jnp.float32), rows, sampling, top))
    state = (cache, rows, jax.tree.map(jnp.zeros_like, shapes))
    state, picks = scan_steps(step, state, steps, lambda s: s[1].live.any(), lambda s: s[2])
    return state[0], picks


def scan_steps(
    step: Callable[[State], State],
    state: State,
    steps: Array,
    unfinished: Callable[[State], Array],
    result: Callable[[State], Any],
) -> tuple[State, Any]:
    """Scan `CHUNK` steps, of which those past `steps` or after the end do nothing."""

    def body(state: State, index: Array) -> tuple[State, Any]:
        state = lax.cond((index < steps) & unfinished(state), step, lambda same: same, state)
        return state, result(state)

    return lax.scan(body, state, jnp.arange(CHUNK))


def check_guesses(
    config: ModelConfig, params: Params, cache: Cache, rows: Rows, sampling: Sampling, *, top: int
) -> tuple[Any, Picks]:
    """One pass over one sequence. Entry i of `rows` is that sequence after i guesses."""
    x, updated = decoder(config, params, rows.token[None], rows.live[None], cache)
    return updated, pick(unembed(config, params, x[0]), rows, sampling, top)


def score(
    config: ModelConfig, params: Params, cache: Cache, tokens: Array, mask: Array, targets: Array
) -> tuple[Any, tuple[Array, Array]]:
    """The log-probability of each target, and whether it is the likeliest token."""
    x, updated = decoder(config, params, tokens, mask, cache)
    logits = unembed(config, params, x)
    logprobs = jnp.take_along_axis(log_softmax(logits), targets[..., None], -1)[..., 0]
    return updated, (logprobs, argmax(logits) == targets)
