"""The compiled half of the engine. Each program maps (params, pool, ...) to (pool, result).

Every value that a sequence can set is traced, so a new prompt or option compiles nothing.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import ops
from gemma_jax.config import ModelConfig
from gemma_jax.engine.buckets import BLOCK
from gemma_jax.engine.lora import for_rows
from gemma_jax.engine.sampler import (
    Penalties,
    SamplingFlags,
    SamplingTensors,
    Seen,
    argmax,
    choose,
    log_softmax,
    penalized,
    seen_so_far,
    when,
)
from gemma_jax.engine.sequence import MAX_STEPS, NO_TOKEN
from gemma_jax.model.cache import Cache, init_cache
from gemma_jax.model.decoder import Inputs, decoder, positions_of, unembed
from gemma_jax.model.hooks import Hooks
from gemma_jax.model.params import Params
from gemma_jax.model.staging import StagedEdits
from gemma_jax.ops.attention import HIDDEN, CacheRows, KeyValues, slot_axis

KVCache: TypeAlias = tuple[KeyValues, ...]  # The pool, or a block of one row's slots.
State = TypeVar("State")


@jax.tree_util.register_static
class CacheLength(int):
    """The most tokens that a row can have. Its shape doesn't say, where every layer is a ring."""


class ModelInput(NamedTuple):
    """Tokens that continue some rows."""

    tokens: Int[Array, "rows time"]  # NO_TOKEN is padding.
    start: Int[Array, "rows"]
    rows: CacheRows | None  # None: every row of the pool, in order.
    adapters: Int[Array, "rows"] | None  # Where the weights have several.
    edits: StagedEdits  # For this shape of `tokens`.
    length: CacheLength


class Progress(NamedTuple):
    """How far each row's sequence has come."""

    drawn: Int[Array, "rows"]  # Its new tokens so far.
    limit: Int[Array, "rows"]
    penalties: Penalties


class Fixed(NamedTuple):
    """What a decode call is compiled for, on a device where it can't branch."""

    steps: int
    needs: SamplingFlags


class SamplerOutput(NamedTuple):
    token: Int[Array, "*steps rows"]
    logprob: Float[Array, "*steps rows"]  # NaN if any logit wasn't finite.
    top_logprobs: Float[Array, "*steps rows top"] | None
    top_tokens: Int[Array, "*steps rows top"] | None


def allocate(
    config: ModelConfig, _: Params, __: None, *, rows: int, length: int, dtype: str
) -> tuple[KVCache, None]:
    return init_cache(config, rows, length, dtype).layers, None


def read_block(
    config: ModelConfig, _: Params, pool: KVCache, row: Int[Array, ""], start: Int[Array, ""]
) -> tuple[KVCache, KVCache]:
    """A block that would pass a layer's end is moved back, here and in `write_block` alike."""

    def cut(leaf: Array) -> Array:
        shape = [1, *leaf.shape[1:]]
        shape[slot_axis(leaf)] = min(BLOCK, leaf.shape[slot_axis(leaf)])
        return lax.dynamic_slice(leaf, _corner(leaf, row, start), shape)

    return pool, jax.tree.map(cut, pool)


def write_block(
    config: ModelConfig,
    _: Params,
    pool: KVCache,
    row: Int[Array, ""],
    start: Int[Array, ""],
    block: KVCache,
) -> tuple[KVCache, None]:
    def put(leaf: Array, part: Array) -> Array:
        return lax.dynamic_update_slice(leaf, part, _corner(leaf, row, start))

    return jax.tree.map(put, pool, block), None


def prefill(
    config: ModelConfig, params: Params, pool: KVCache, feed: ModelInput
) -> tuple[KVCache, None]:
    return run(config, params, pool, feed)[0], None


def score(
    config: ModelConfig,
    params: Params,
    pool: KVCache,
    feed: ModelInput,
    targets: Int[Array, "rows time"],
    *,
    top: int,
) -> tuple[KVCache, tuple[SamplerOutput, Bool[Array, "rows time"]]]:
    """The log-probability of each target, and whether it is the likeliest token."""
    pool, logits = run(config, params, pool, feed)
    return pool, (gather_logprobs(logits, targets, top), argmax(logits) == targets)


def decode(
    config: ModelConfig,
    params: Params,
    pool: KVCache,
    feed: ModelInput,
    progress: Progress,
    sampling: SamplingTensors,
    steps: Int[Array, ""],
    min_live: Int[Array, ""],
    *,
    top: int,
    fixed: Fixed | None,
) -> tuple[KVCache, SamplerOutput]:
    """Up to `steps` tokens for each row while more than `min_live` are live, or else as `fixed`."""
    needs = fixed.needs if fixed else SamplingFlags.of(sampling)

    class Loop(NamedTuple):
        pool: KVCache
        token: Int[Array, "rows"]  # NO_TOKEN once a row has ended.
        seen: Seen

    def step(loop: Loop, index: Array) -> tuple[Loop, SamplerOutput]:
        fed = feed._replace(tokens=loop.token[:, None], start=feed.start + index)
        pool, logits = run(config, params, loop.pool, fed)
        now = progress._replace(drawn=progress.drawn + index)
        picks = pick(logits[:, 0], loop.seen, now, sampling, needs, top)
        token = jnp.where(loop.token == NO_TOKEN, NO_TOKEN, picks.token)
        stops = (token[:, None] == sampling.stop_ids).any(1)
        ends = stops | (now.drawn + 1 >= now.limit) | ~jnp.isfinite(picks.logprob)
        seen = loop.seen.add(token[:, None])
        return Loop(pool, jnp.where(ends, NO_TOKEN, token), seen), picks._replace(token=token)

    def goes_on(loop: Loop, index: Array) -> Array:
        return (index < steps) & ((loop.token != NO_TOKEN).sum() > min_live)

    start = Loop(pool, feed.tokens[:, 0], seen_so_far(progress.penalties, config.vocab_size))
    if fixed:
        end, picks = lax.scan(step, start, jnp.arange(fixed.steps, dtype=jnp.int32))
    else:
        end, picks = scan_steps(step, goes_on, start, _no_picks(len(feed.start), top))
    return end.pool, picks


def verify_draft(
    config: ModelConfig,
    params: Params,
    pool: KVCache,
    feed: ModelInput,
    progress: Progress,
    sampling: SamplingTensors,
    *,
    top: int,
    needs: SamplingFlags | None,
) -> tuple[KVCache, SamplerOutput]:
    """One pass over one row. Entry i of `progress` and `sampling` is that row after i guesses."""
    pool, logits = run(config, params, pool, feed)
    seen = seen_so_far(progress.penalties, config.vocab_size)
    return pool, pick(logits[0], seen, progress, sampling, needs or SamplingFlags.of(sampling), top)


def run(
    config: ModelConfig, params: Params, pool: KVCache, feed: ModelInput
) -> tuple[KVCache, Float[Array, "rows time vocab"]]:
    """Where the logits go unused, the compiler drops the head and any layers that share keys."""
    cache = Cache(pool, feed.start, jnp.zeros_like(feed.start), int(feed.length))
    inputs = Inputs(jnp.maximum(feed.tokens, 0), feed.tokens != NO_TOKEN, rows=feed.rows)
    hooks = Hooks(positions_of(inputs, cache), feed.edits)
    x, written = decoder(config, for_rows(params, feed.adapters), inputs, cache, hooks=hooks)
    assert written is not None
    logits = unembed(config, params, x, hooks)
    if "logits" in feed.edits:  # An edit bans a token with -inf, which would count as damage.
        logits = jnp.maximum(logits, HIDDEN)
    return written.layers, logits


@jax.named_scope("sample")
def pick(
    logits: Float[Array, "rows vocab"],
    seen: Seen,
    progress: Progress,
    sampling: SamplingTensors,
    needs: SamplingFlags,
    top: int,
) -> SamplerOutput:
    def penalize(scores: Array) -> Array:
        return penalized(scores, progress.penalties, seen, progress.drawn, sampling.stop_ids)

    scores = when(needs.penalties, penalize, logits)
    return gather_logprobs(logits, choose(scores, sampling, progress.drawn, needs), top)


def gather_logprobs(
    logits: Float[Array, "*rows vocab"], token: Int[Array, "*rows"], top: int
) -> SamplerOutput:
    """Each token with the model's own log-probability for it, and the `top` likeliest."""
    logprobs = log_softmax(logits)
    logprob = jnp.take_along_axis(logprobs, token[..., None], -1)[..., 0]
    logprob = jnp.where(jnp.isfinite(logits).all(-1), logprob, jnp.nan)
    if not top:
        return SamplerOutput(token, logprob, None, None)
    best = ops.current().top_ids(logits, top)  # For `logprobs`, all would be written to memory.
    return SamplerOutput(token, logprob, jnp.take_along_axis(logprobs, best, -1), best)


Found = TypeVar("Found")


def scan_steps(
    step: Callable[[State, Array], tuple[State, Found]],
    goes_on: Callable[[State, Array], Array],
    state: State,
    nothing: Found,
) -> tuple[State, Found]:
    """Scan `MAX_STEPS` steps. One that `goes_on` refuses is skipped, and finds `nothing`."""

    def body(state: State, index: Array) -> tuple[State, Found]:
        return lax.cond(goes_on(state, index), step, lambda same, _: (same, nothing), state, index)

    return lax.scan(body, state, jnp.arange(MAX_STEPS, dtype=jnp.int32))


def _no_picks(rows: int, top: int) -> SamplerOutput:
    none = SamplerOutput(
        jnp.full(rows, NO_TOKEN, jnp.int32), jnp.zeros(rows, jnp.float32), None, None
    )
    if not top:
        return none
    top_logprobs, top_tokens = (
        jnp.zeros((rows, top), jnp.float32),
        jnp.zeros((rows, top), jnp.int32),
    )
    return none._replace(top_logprobs=top_logprobs, top_tokens=top_tokens)


def _corner(leaf: Array, row: Array, slot: Array) -> list[Array]:
    corner = [row] + [jnp.int32(0)] * (leaf.ndim - 1)
    corner[slot_axis(leaf)] = slot
    return corner
