"""Checks of the arrays that a user gives the pure functions. Under `jit`, only of their shapes."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from gemma_jax.config import ModelConfig
from gemma_jax.errors import ContextLengthError, GemmaJaxError
from gemma_jax.model.cache import Cache, entry_shape
from gemma_jax.model.decoder import Inputs
from gemma_jax.model.params import Params, check_params

_AnyArray: TypeAlias = Array | np.ndarray

MAX_PACKED_LENGTH = 1 << 15  # Its square must stay below the position of padding.


def checked_inputs(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    mask: ArrayLike | None,
    positions: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Inputs:
    ids = _array(tokens)
    if ids.ndim != 2 or 0 in ids.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise GemmaJaxError(
            f"tokens must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}."
        )
    real = np.ones(ids.shape, bool) if mask is None else _broadcast("mask", mask, ids).astype(bool)
    if positions is not None:
        positions = _broadcast("positions", positions, ids).astype(np.int32)
    if segment_ids is not None:
        segment_ids = _broadcast("segment_ids", segment_ids, ids).astype(np.int32)
        if ids.shape[1] > MAX_PACKED_LENGTH:
            raise GemmaJaxError(
                f"With segment_ids a row can have {MAX_PACKED_LENGTH:,} tokens, not "
                f"{ids.shape[1]:,}. Pack the texts into more rows."
            )
    check_params(config, params)
    if is_readable(ids, real):
        check_ids(config, np.asarray(ids)[np.asarray(real)])
    return Inputs._make((ids, real, positions, None, segment_ids))


def check_ids(config: ModelConfig, ids: np.ndarray) -> None:
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise GemmaJaxError(
            f"Token id {outside[0]} is outside this model's vocabulary of {config.vocab_size:,}. "
            "Check that the ids come from the model's own tokenizer."
        )


def check_cache(config: ModelConfig, cache: Cache, inputs: Inputs, later: int | None = 0) -> None:
    """Each row needs room for its real tokens and `later` more. None skips that check."""
    mask = inputs.mask
    if inputs.segment_ids is not None:
        raise GemmaJaxError("A cache holds one text a row. Leave out segment_ids or the cache.")
    wanted = [entry_shape(spec, len(mask), cache.max_length) for spec in config.cached_layers]
    if [layer.keys.shape for layer in cache.layers] != wanted:
        raise GemmaJaxError(
            f"The cache was made for another model or batch size. Make one with "
            f"init_cache(config, {len(mask)}, max_length)."
        )
    if later is None or not is_readable(mask):
        return
    new = np.asarray(mask).sum(1) + later
    held = np.asarray(cache.length) if is_readable(cache.length) else np.zeros_like(new)
    row = (held + new).argmax()
    if held[row] + new[row] > cache.max_length:
        raise ContextLengthError(
            f"The cache has room for {cache.max_length:,} tokens, but {held[row]:,} held plus "
            f"{new[row]:,} new make {held[row] + new[row]:,}. Give init_cache a larger max_length."
        )


def check_prompts(config: ModelConfig, mask: _AnyArray, new_tokens: int) -> None:
    if not is_readable(mask):
        return
    lengths = np.asarray(mask).sum(1)
    if not lengths.all():
        raise GemmaJaxError(f"Row {lengths.argmin()} has no real token. Give at least a BOS.")
    if lengths.max() + new_tokens > config.context_length:
        raise ContextLengthError(
            f"A prompt ({lengths.max():,} tokens) plus max_new_tokens ({new_tokens:,}) exceeds "
            f"this model's context of {config.context_length:,}. Shorten it, or ask for fewer."
        )


def check_setting(
    name: str, value: ArrayLike | None, rows: int, dtype: DTypeLike, low: float, high: float
) -> Array | None:
    """A number or one for each row, perhaps traced, as an array of `rows`."""
    if value is None:
        return None
    array = _array(value)
    kind = jnp.integer if jnp.issubdtype(dtype, jnp.integer) else jnp.number
    if array.shape not in ((), (rows,)) or not jnp.issubdtype(array.dtype, kind):
        number = "whole number" if kind is jnp.integer else "number"
        raise GemmaJaxError(f"{name} must be a {number}, or one for each row, not {value!r:.80}.")
    if is_readable(array) and not ((np.asarray(array) >= low) & (np.asarray(array) <= high)).all():
        raise GemmaJaxError(f"{name} must be between {low:g} and {high:g}, not {value!r:.80}.")
    return jnp.broadcast_to(jnp.asarray(array, dtype), rows)


def _array(value: ArrayLike) -> _AnyArray:
    try:
        return value if isinstance(value, Array) else np.asarray(value)
    except ValueError as error:
        raise GemmaJaxError("The rows differ in length. Pad them and pass a mask.") from error


def _broadcast(name: str, value: ArrayLike, tokens: _AnyArray) -> _AnyArray:
    value = _array(value)
    if value.shape not in (tokens.shape, (1, tokens.shape[1]), tokens.shape[1:]):
        raise GemmaJaxError(
            f"{name} has shape {list(value.shape)}, but tokens has {list(tokens.shape)}."
        )
    if isinstance(value, Array):
        return jnp.broadcast_to(value, tokens.shape)
    return np.broadcast_to(value, tokens.shape)


def is_readable(*arrays: _AnyArray) -> bool:
    """Whether the host can read them: not under tracing, nor spread over other processes."""
    return not any(
        isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True)
        for array in arrays
    )
