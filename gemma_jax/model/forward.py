"""`forward` and `trace`: one pass of the decoder, as pure functions."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import sharding
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.errors import GemmaJaxError, whole_number
from gemma_jax.model.attention import LayerKV
from gemma_jax.model.cache import Cache
from gemma_jax.model.checks import check_cache, checked_inputs
from gemma_jax.model.decoder import (
    BlockInputs,
    Hidden,
    Inputs,
    decoder,
    jitted_block,
    last_real,
    positions_of,
    unembed,
)
from gemma_jax.model.edits import StagedEdits, edits_by_site, staged
from gemma_jax.model.hooks import HEAD_SITES, Edit, Hooks, site_shapes, sites_named
from gemma_jax.model.params import Params
from gemma_jax.ops import mmap_limit, target


def forward(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    cache: Cache | None = None,
    last_only: bool = False,
    segment_ids: ArrayLike | None = None,
    remat: bool = False,
) -> tuple[Float[Array, "batch time vocab"], Cache | None]:
    """Compute float32 logits and the updated cache. It works under `jit`, `grad` and `vmap`.

    An id outside the vocabulary or a full cache raises an error. Under `jit`, where values are
    unknown, that row's logits are NaN.

    Args:
        config: The model's config.
        params: The model's weights.
        tokens: Token ids, of shape [batch, time].
        positions: RoPE's positions. By default they count the real tokens, on from the cache.
        mask: True for real tokens. Padding may be anywhere.
        cache: A KV cache from `init_cache`, which these tokens continue.
        last_only: Return logits of shape [batch, 1, vocab], for each row's last real token.
        segment_ids: For packed rows. Each run of equal ids is a text that sees no other.
        remat: Recompute each layer for the gradient, in place of keeping its activations.

    Example:
        >>> logits, _ = gj.forward(model.config, model.params, [model.encode("one two")])
        >>> model.tokenizer.decode([logits[0, -1].argmax()])
        ' three'
    """
    inputs = checked_inputs(config, params, tokens, mask, positions, segment_ids)
    if cache is not None:
        check_cache(config, cache, inputs)
    mmap_limit.make_room()
    logits, updated, _ = hooked_pass(config, params, inputs, cache, last_only, {}, (), None, remat)
    return logits, sharding.placed_like(updated, cache)


def trace(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    read: str | Iterable[str] = (),
    edit: Mapping[str, Edit] | None = None,
    *,
    mask: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    cache: Cache | None = None,
    last_only: bool = False,
    start: tuple[int, ArrayLike] | None = None,
) -> tuple[Float[Array, "batch time vocab"], Cache | None, dict[str, Array]]:
    """Run `forward` with hooks. It returns the logits, the cache, and the activations that it read.

    Args:
        config: The model's config.
        params: The model's weights.
        tokens: Token ids, of shape [batch, time].
        read: The sites whose activations to return, such as "layers.*.output".
        edit: Maps sites to functions of `(x, positions)`, whose result replaces the activation
            `x`. Padding has a negative position.
        mask: As for `forward`.
        positions: As for `forward`.
        cache: As for `forward`.
        last_only: As for `forward`.
        start: `(n, stream)` skips the layers before n, and gives layer n `stream` as its input.

    Example:
        >>> tokens = [model.encode("one two")]
        >>> _, _, found = gj.trace(model.config, model.params, tokens, read="layers.0.output")
        >>> found["layers.0.output"].shape
        (1, 3, 64)
    """
    inputs = checked_inputs(config, params, tokens, mask, positions)
    patterns = read if isinstance(read, Iterable) and not isinstance(read, str) else [read]
    sites = tuple(site for pattern in patterns for site in sites_named(config, pattern))
    edits = edits_by_site(config, {} if edit is None else edit)
    batch, time = inputs.tokens.shape
    skip = None
    if start is not None:
        skip = _checked_start(config, start, (batch, time), cache, [*sites, *edits])
    shapes = site_shapes(config, batch, time, cache.max_length if cache else time)
    if last_only:
        of_one_token = site_shapes(config, batch, 1, 1)
        shapes |= {site: of_one_token[site] for site in HEAD_SITES}
    with sharding.auto_axes(params):
        staged_edits = staged(edits, shapes)
    if cache is not None:
        check_cache(config, cache, inputs)
    mmap_limit.make_room()
    logits, updated, found = hooked_pass(
        config, params, inputs, cache, last_only, staged_edits, sites, skip, False
    )
    found = {site: found[site] for site in sites}  # `jit` sorts "layers.10" before "layers.2".
    return logits, sharding.placed_like(updated, cache), found


class _Start(NamedTuple):
    """Where a pass starts. The layer is traced, so a sweep over it compiles once."""

    layer: Int[Array, ""]
    stream: Hidden


@functools.partial(jax.jit, static_argnames=("config", "last_only", "read", "remat"))
@sharding.with_auto_axes
def hooked_pass(
    config: ModelConfig,
    params: Params,
    inputs: Inputs,
    cache: Cache | None,
    last_only: bool,
    edits: StagedEdits,
    read: tuple[str, ...] = (),
    start: _Start | None = None,
    remat: bool = False,
) -> tuple[Float[Array, "batch time vocab"], Cache | None, dict[str, Array]]:
    """The logits, the cache and the activations that were read, with no check of the input."""
    mask = inputs.mask
    inputs = inputs._replace(tokens=jnp.where(mask, inputs.tokens, 0).astype(jnp.int32))
    positions = positions_of(inputs, cache)
    hooks, run_block = Hooks(positions, edits, read), None
    if start:  # The skipped blocks pass this edit of the embedding on as it is.
        stream = start.stream.astype(jnp.float32)
        hooks = Hooks(positions, {**edits, "embedding": [lambda x, positions: stream]}, read)
        run_block = functools.partial(_run_unless_skipped, config, start.layer)
    recomputed = config.num_layers if remat else 0
    x, cache = decoder(
        config, params, inputs, cache, remat=recomputed, hooks=hooks, run_block=run_block
    )
    if last_only:
        x, positions = last_real(x, mask), last_real(positions, mask)
    x = jnp.where(valid_rows(config, inputs, cache)[:, None, None], x, jnp.nan)
    head_hooks = Hooks(positions, edits, read)
    logits = unembed(config, params, x, head_hooks)
    return logits, sharding.keep_cache(cache, target.current().mesh), hooks.found | head_hooks.found


def valid_rows(config: ModelConfig, inputs: Inputs, cache: Cache | None) -> Bool[Array, "batch"]:
    """False for a row with an id outside the vocabulary, or whose cache has overflowed."""
    in_vocabulary = (inputs.tokens >= 0) & (inputs.tokens < config.vocab_size)
    valid = (in_vocabulary | ~inputs.mask).all(1)
    return valid if cache is None else valid & (cache.length <= cache.max_length)


def _run_unless_skipped(
    config: ModelConfig, first: Array, index: int, spec: LayerSpec, arrays: BlockInputs
) -> tuple[Hidden, LayerKV]:
    def run(x: Hidden) -> Hidden:
        return jitted_block(config, spec, *arrays._replace(x=x))[0]

    return jax.lax.cond(index >= first, run, lambda x: x, arrays.x), arrays.kv


def _checked_start(
    config: ModelConfig,
    start: object,
    tokens_shape: tuple[int, ...],
    cache: Cache | None,
    sites: Iterable[str],
) -> _Start:
    if not isinstance(start, tuple | list) or len(start) != 2:
        raise GemmaJaxError("start must be a layer's number and its input: (n, stream).")
    if cache is not None or config.shared_layers or config.layer_input_width:
        needs = "a cache" if cache is not None else "this model"
        raise GemmaJaxError(
            f"start skips layers, but {needs} needs more from them than their output. Use an edit."
        )
    layer = whole_number("The layer in start", start[0], 0, config.num_layers)
    stream, wanted = jnp.asarray(start[1]), (*tokens_shape, config.width)
    if stream.shape != wanted:
        raise GemmaJaxError(
            f"The stream in start must have shape {list(wanted)}, not {list(stream.shape)}."
        )
    for site in sites:
        if site not in HEAD_SITES and (site == "embedding" or int(site.split(".")[1]) < layer):
            raise GemmaJaxError(f"A pass that starts at layer {layer} never reaches {site}.")
    return _Start._make((np.int32(layer), stream))
