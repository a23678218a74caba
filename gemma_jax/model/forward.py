"""`forward` and `trace`: the decoder behind checks of its input."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from gemma_jax import sharding
from gemma_jax.config import LayerSpec, ModelConfig
from gemma_jax.errors import GemmaJaxError, whole_number
from gemma_jax.model.attention import AttentionMetadata, LayerKV
from gemma_jax.model.cache import Cache, entry_shape
from gemma_jax.model.decoder import (
    Hidden,
    Inputs,
    RunBlock,
    decoder,
    jitted_block,
    last_real,
    positions_of,
    unembed,
)
from gemma_jax.model.hooks import (
    HEAD_SITES,
    Edit,
    Edits,
    Hooks,
    edits_by_site,
    site_shapes,
    sites_named,
)
from gemma_jax.model.params import LayerParams, Params, named_tensors, tensor_specs
from gemma_jax.model.staging import StagedEdits, staged
from gemma_jax.ops import mmap_limit, target

_AnyArray: TypeAlias = Array | np.ndarray


def forward(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    cache: Cache | None = None,
    last_only: bool = False,
) -> tuple[Float[Array, "batch time vocab"], Cache | None]:
    """Float32 logits [batch, time, vocab] for `tokens` [batch, time], and the updated cache.

    `mask` is true for real tokens. `positions`, for RoPE, default to counting real tokens on from
    the cache. `last_only` gives [batch, 1, vocab], for each row's last real token.

    An id outside the vocabulary or a full cache raises an error; under `jit`, where values are
    unknown, that row's logits are NaN.
    """
    return _checked_pass(config, params, tokens, positions, mask, cache, last_only, {}, ())[:2]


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
    """`forward`, and the activations at the sites in `read`, such as "layers.*.output".

    `edit` maps sites to functions of (x, positions), whose result replaces x. Padding has a
    negative position. `start=(n, stream)` skips the layers before n, and gives that one `stream`
    as its input. docs/inside.md lists the sites.
    """
    patterns = read if isinstance(read, Iterable) and not isinstance(read, str) else [read]
    sites = tuple(site for pattern in patterns for site in sites_named(config, pattern))
    edits = edits_by_site(config, {} if edit is None else edit)
    begun = None
    if start is not None:
        begun = checked_start(config, start, _array(tokens).shape, cache, [*sites, *edits])
    logits, cache, found = _checked_pass(
        config, params, tokens, positions, mask, cache, last_only, edits, sites, begun
    )
    return logits, cache, {site: found[site] for site in sites}  # `jit` sorts 10 before 2.


def _checked_pass(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    positions: ArrayLike | None,
    mask: ArrayLike | None,
    cache: Cache | None,
    last_only: bool,
    edits: Edits,
    read: tuple[str, ...],
    start: Start | None = None,
) -> tuple[Array, Cache | None, dict[str, Array]]:
    ids = _array(tokens)
    if ids.ndim != 2 or 0 in ids.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise GemmaJaxError(
            f"tokens must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}."
        )
    real = np.ones(ids.shape, bool) if mask is None else _broadcast("mask", mask, ids).astype(bool)
    if positions is not None:
        positions = _broadcast("positions", positions, ids).astype(np.int32)
    check_params(config, params)
    if cache is not None:
        _check_cache(config, cache, real)
    if _readable(ids, real):
        check_ids(config, np.asarray(ids)[np.asarray(real)])
    mmap_limit.make_room()
    mesh = sharding.mesh_of(params.final_norm)
    with target.on_mesh(mesh), jax.sharding.use_abstract_mesh(_abstract(mesh)):
        inputs = Inputs._make((ids, real, positions, None))
        ready = _staged_for(config, edits, ids.shape, cache, last_only) if edits else {}
        logits, updated, found = hooked_pass(
            config, params, inputs, cache, last_only, ready, read, start
        )
    return logits, jax.tree.map(_placed_like, updated, cache), found


def _staged_for(
    config: ModelConfig, edits: Edits, shape: tuple[int, ...], cache: Cache | None, last_only: bool
) -> StagedEdits:
    batch, time = shape
    shapes = site_shapes(config, batch, time, cache.max_length if cache else time)
    if last_only:
        of_one_token = site_shapes(config, batch, 1, 1)
        shapes |= {site: of_one_token[site] for site in HEAD_SITES}
    return staged(edits, shapes)


@functools.partial(jax.jit, static_argnums=(0, 4, 6))
def hooked_pass(
    config: ModelConfig,
    params: Params,
    inputs: Inputs,
    cache: Cache | None,
    last_only: bool,
    edits: StagedEdits,
    read: tuple[str, ...],
    start: Start | None = None,
) -> tuple[Float[Array, "batch time vocab"], Cache | None, dict[str, Array]]:
    mask = inputs.mask
    tokens = jnp.where(mask, inputs.tokens, 0).astype(jnp.int32)
    inputs = inputs._replace(tokens=tokens)
    positions = positions_of(inputs, cache)
    hooks = Hooks(positions, {**edits, "embedding": [start.feed]} if start else edits, read)
    run_block = start.skipping(params) if start else jitted_block
    x, cache = decoder(config, params, inputs, cache, run_block=run_block, hooks=hooks)
    sound = ((tokens >= 0) & (tokens < config.vocab_size)).all(1)
    if cache is not None:
        sound &= cache.length <= cache.max_length
    x = jnp.where(sound[:, None, None], last_real(x, mask) if last_only else x, jnp.nan)
    head_hooks = Hooks(last_real(positions, mask) if last_only else positions, edits, read)
    logits = unembed(config, params, x, head_hooks)
    return logits, sharding.keep_cache(cache, target.current().mesh), hooks.found | head_hooks.found


def _abstract(mesh: sharding.AnyMesh | None) -> AbstractMesh:
    """Our mesh's axes are automatic, even where the caller has set an explicit one."""
    return mesh.abstract_mesh if mesh else jax.sharding.get_abstract_mesh()


def _placed_like(new: Array, old: Array) -> Array:
    """A cache that the caller laid over the mesh in their own way comes back in that way."""
    if isinstance(new, jax.core.Tracer) or not isinstance(old, Array):
        return new
    same_devices = new.sharding.device_set == old.sharding.device_set
    return (
        jax.device_put(new, old.sharding) if same_devices and new.sharding != old.sharding else new
    )


def check_ids(config: ModelConfig, ids: np.ndarray) -> None:
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise GemmaJaxError(
            f"Token id {outside[0]} is outside this model's vocabulary of {config.vocab_size:,}. "
            "Check that the ids come from the model's own tokenizer."
        )


def check_params(config: ModelConfig, params: Params) -> None:
    if not isinstance(params, Params):
        raise GemmaJaxError(
            f"params must come from load or init_params, not be a {type(params).__name__}."
        )
    found = {name: tuple(tensor.shape) for name, tensor in named_tensors(params).items()}
    wanted = {name: spec.shape for name, spec in tensor_specs(config).items()}
    for name in wanted | found:
        if found.get(name) != wanted.get(name):
            raise GemmaJaxError(
                f"The params don't fit the config: {name} is {found.get(name, 'absent')} but "
                f"should be {wanted.get(name, 'absent')}. Use the config that they came with."
            )


def _check_cache(config: ModelConfig, cache: Cache, mask: _AnyArray) -> None:
    wanted = [entry_shape(spec, len(mask), cache.max_length) for spec in config.cached_layers]
    if [layer.keys.shape for layer in cache.layers] != wanted:
        raise GemmaJaxError(
            f"The cache was made for another model or batch size. Make one with "
            f"init_cache(config, {len(mask)}, max_length)."
        )
    if not _readable(mask):
        return
    new = np.asarray(mask).sum(1)
    held = np.asarray(cache.length) if _readable(cache.length) else np.zeros_like(new)
    row = (held + new).argmax()
    if held[row] + new[row] > cache.max_length:
        raise GemmaJaxError(
            f"The cache has room for {cache.max_length:,} tokens, but {held[row]:,} held plus "
            f"{new[row]:,} new make {held[row] + new[row]:,}. Give init_cache a larger max_length."
        )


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


def _readable(*arrays: _AnyArray) -> bool:
    """Whether the host can read them: not under tracing, nor spread over other processes."""
    return not any(
        isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True)
        for array in arrays
    )


class Start(NamedTuple):
    layer: Int[Array, ""]
    stream: Hidden

    def feed(self, embedded: Hidden, positions: Array) -> Hidden:
        """An edit of the embedding, which the skipped blocks pass on as it is."""
        return self.stream.astype(jnp.float32)

    def skipping(self, params: Params) -> RunBlock:
        def run_block(
            config: ModelConfig,
            spec: LayerSpec,
            layer: LayerParams,
            x: Hidden,
            metadata: AttentionMetadata,
            kv: LayerKV,
            layer_input: Array | None,
        ) -> tuple[Hidden, LayerKV]:
            def run(x: Hidden) -> Hidden:
                return jitted_block(config, spec, layer, x, metadata, kv, layer_input)[0]

            index = [each is layer for each in params.layers].index(True)
            return jax.lax.cond(index >= self.layer, run, lambda x: x, x), kv

        return run_block


def checked_start(
    config: ModelConfig,
    start: object,
    tokens_shape: tuple[int, ...],
    cache: Cache | None,
    sites: Iterable[str],
) -> Start:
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
    return Start._make((np.int32(layer), stream))
