"""`sample`: generation as a pure function: one prefill, and one `lax.scan` of decode steps."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import sharding
from gemma_jax.config import ModelConfig
from gemma_jax.errors import whole_number
from gemma_jax.model.cache import Cache, init_cache, lengthened
from gemma_jax.model.checks import check_cache, check_prompts, check_setting, checked_inputs
from gemma_jax.model.decoder import Inputs, last_real
from gemma_jax.model.forward import hooked_pass, valid_rows
from gemma_jax.model.params import Params
from gemma_jax.model.sampler import BANNED, SamplingFlags, SamplingTensors, choose, log_softmax
from gemma_jax.ops import mmap_limit, target

State = TypeVar("State")
ProcessLogits = Callable[[Array, Array, State], tuple[Array, State]]


class Samples(NamedTuple, Generic[State]):
    """What `sample` returns, as a pytree.

    Attributes:
        tokens: The new ids, of shape [batch, max_new_tokens]. They are 0 after a stop token.
        logprobs: The model's own log-probability of each, before any processing, or 0.
        mask: True up to and including a row's stop token.
        cache: The KV cache, which holds every token but each row's last. To go on, pass it to
            `sample` with that token, and any that follow it, as the prompt.
        state: What `process_logits` returned last.

    Example:
        >>> config, params, key = model.config, model.params, jax.random.key(0)
        >>> first = gj.sample(config, params, [model.encode("one two")], key, 2, temperature=0)
        >>> more = gj.sample(
        ...     config, params, first.tokens[:, -1:], key, 2, temperature=0, cache=first.cache
        ... )
        >>> model.tokenizer.decode_batch(more.tokens, more.mask)
        [' five six']
    """

    tokens: Int[Array, "batch new"]
    logprobs: Float[Array, "batch new"]
    mask: Bool[Array, "batch new"]
    cache: Cache
    state: State


def sample(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    key: Array,
    max_new_tokens: int = 64,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    stop_ids: Sequence[int] | ArrayLike = (),
    process_logits: ProcessLogits[State] | None = None,
    state: State | None = None,
    cache: Cache | None = None,
) -> Samples[State]:
    """Continue a batch of prompts. It is pure, and works under `jit`, `vmap` and a mesh.

    It always takes `max_new_tokens` steps. The temperature and the filters may be traced, and may
    have a value for each row.

    Args:
        config: The model's config.
        params: The model's weights.
        tokens: The prompts' ids, of shape [batch, time], as from `model.pad`.
        key: A random key. Each row gets its own samples.
        max_new_tokens: The number of steps. It is static.
        mask: True for real tokens. Padding may be anywhere.
        temperature: 0 is greedy.
        top_k: Sample from the k likeliest tokens.
        top_p: Sample from the likeliest tokens whose probabilities sum to this.
        min_p: Drop the tokens that are less than this many times as likely as the likeliest.
        stop_ids: Tokens that end a row, such as `model.stop_ids`.
        process_logits: A function `(logits [batch, vocab], last_token [batch], state)` that returns
            `(logits, state)`. It runs at each step, before the temperature and the filters.
        state: The first state of `process_logits`: any pytree of arrays.
        cache: A KV cache that the prompts continue. One from `init_cache` keeps its shape, and one
            that `sample` made grows as needed.

    Example:
        >>> tokens, mask = model.pad(["one two", "ten eleven twelve"])
        >>> out = gj.sample(
        ...     model.config, model.params, tokens, jax.random.key(0), 2, mask, temperature=0
        ... )
        >>> model.tokenizer.decode_batch(out.tokens, out.mask)
        [' three four', ' thirteen fourteen']
    """
    config.check_generates("sample")
    inputs = checked_inputs(config, params, tokens, mask)
    steps = whole_number("max_new_tokens", max_new_tokens, 1)
    check_prompts(config, inputs.mask, steps)
    if cache is not None:
        check_cache(config, cache, inputs, later=None if cache.grows else steps - 1)
    settings = _Settings(
        check_setting("temperature", temperature, len(inputs.tokens), np.float32, 0, 1e30),
        check_setting("top_k", top_k, len(inputs.tokens), np.int32, 1, 2**31 - 1),
        check_setting("top_p", top_p, len(inputs.tokens), np.float32, 0, 1),
        check_setting("min_p", min_p, len(inputs.tokens), np.float32, 0, 1),
        jnp.asarray(stop_ids, jnp.int32).ravel(),
    )
    # A greedy program leaves the sampler out, which halves its compiling.
    is_greedy = isinstance(temperature, int | float) and temperature == 0
    flags = SamplingFlags(not is_greedy, top_k is not None, top_p is not None)
    process = process_logits and Partial(process_logits)
    mmap_limit.make_room()
    out = _rollout(config, params, inputs, key, settings, process, state, cache, steps, flags)
    if cache is not None and not cache.grows:
        return out._replace(cache=sharding.placed_like(out.cache, cache))
    return out


class _Settings(NamedTuple):
    temperature: Float[Array, "batch"] | None
    top_k: Int[Array, "batch"] | None
    top_p: Float[Array, "batch"] | None
    min_p: Float[Array, "batch"] | None
    stop_ids: Int[Array, "stops"]


class _Carry(NamedTuple):
    cache: Cache
    token: Int[Array, "batch"]  # The last one, which the cache doesn't hold yet.
    live: Bool[Array, "batch"]
    state: object


@functools.partial(jax.jit, static_argnames=("config", "steps", "flags"))
@sharding.with_auto_axes
def _rollout(
    config: ModelConfig,
    params: Params,
    prompts: Inputs,
    key: Array,
    settings: _Settings,
    process_logits: ProcessLogits | None,
    state: object,
    cache: Cache | None,
    steps: int,
    flags: SamplingFlags,
) -> Samples:
    batch, time = prompts.tokens.shape
    sampling = _sampling_tensors(config, settings, key, batch)
    cache = _with_room(config, params, cache, batch, time + steps - 1)

    # Prefill all but each row's last token. The first step feeds that one in.
    is_last = prompts.mask & (jnp.cumsum(prompts.mask, 1) == prompts.mask.sum(1, keepdims=True))
    if time > 1:
        all_but_last = prompts._replace(mask=prompts.mask & ~is_last)
        _, cache, _ = hooked_pass(config, params, all_but_last, cache, True, {})

    def step(carry: _Carry, index: Array) -> tuple[_Carry, tuple[Array, Array, Array]]:
        inputs = Inputs(carry.token[:, None], carry.live[:, None])
        logits, cache, _ = hooked_pass(config, params, inputs, carry.cache, False, {})
        scores, state = logits[:, 0], carry.state
        if process_logits:
            scores, state = process_logits(scores, carry.token, state)
        token = choose(jnp.maximum(scores, BANNED), sampling, jnp.full(batch, index), flags)
        token = jnp.where(carry.live, token, 0)
        logprob = jnp.take_along_axis(log_softmax(logits[:, 0]), token[:, None], 1)[:, 0]
        live = carry.live & ~(token[:, None] == settings.stop_ids).any(1)
        return _Carry(cache, token, live, state), (token, logprob, carry.live)

    last_token = last_real(prompts.tokens, prompts.mask)[:, 0].astype(jnp.int32)
    start = _Carry(cache, last_token, prompts.mask.any(1), state)
    end, by_step = jax.lax.scan(step, start, jnp.arange(steps))
    tokens, logprobs, mask = (array.T for array in by_step)
    logprobs = jnp.where(valid_rows(config, prompts, None)[:, None], logprobs, jnp.nan)
    return Samples(tokens, jnp.where(mask, logprobs, 0), mask, end.cache, end.state)


def _sampling_tensors(
    config: ModelConfig, settings: _Settings, key: Array, batch: int
) -> SamplingTensors:
    def or_else(setting: Array | None, default: float) -> Array:
        return jnp.full(batch, default) if setting is None else setting

    top_k = or_else(settings.top_k, 0)
    return SamplingTensors(
        temperature=or_else(settings.temperature, 1.0),
        top_k=jnp.where(top_k < config.vocab_size, top_k, 0),
        top_p=or_else(settings.top_p, 1.0),
        min_p=or_else(settings.min_p, 0.0),
        key=jax.random.bits(key, (batch, 2), jnp.uint32),
    )


def _with_room(
    config: ModelConfig, params: Params, cache: Cache | None, batch: int, tokens: int
) -> Cache:
    if cache is None:
        # On a CPU, attention would convert a narrower cache at every step.
        dtype = "float32" if target.current().platform == "cpu" else params.layers[0].mlp.up.dtype
        cache = dataclasses.replace(init_cache(config, batch, tokens, dtype), grows=True)
    elif cache.grows:
        cache = lengthened(config, cache, cache.max_length + tokens)
    return sharding.keep_cache(cache, target.current().mesh)
