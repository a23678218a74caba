"""`token_logprobs`: differentiable log-probabilities, with logits made a chunk at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from gemma_jax import sharding
from gemma_jax.config import ModelConfig
from gemma_jax.model.checks import check_setting, checked_inputs
from gemma_jax.model.decoder import Inputs, decoder, previous_real, segment_starts, unembed
from gemma_jax.model.forward import valid_rows
from gemma_jax.model.params import Params
from gemma_jax.ops import mmap_limit, target

# Tokens whose logits exist at once: 268 MB with Gemma's vocabulary. A CPU repacks the head for each
# chunk, so 128 takes 1.5 times as long.
LOGIT_TOKENS = 256
_MIN_LOGIT_TOKENS = 64


def token_logprobs(
    config: ModelConfig,
    params: Params,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
) -> Float[Array, "batch time"]:
    """Compute each token's log-probability, given the tokens before it. Build a loss on it.

    It is pure, and works under `jit`, `grad`, `vmap` and a mesh. Logits exist for 256 tokens at a
    time, and the gradient recomputes each layer, so it needs about as much memory as `finetune`.

    Args:
        config: The model's config.
        params: The model's weights.
        tokens: Token ids, of shape [batch, time].
        mask: True for real tokens. Padding may be anywhere.
        segment_ids: For packed rows. Each run of equal ids is a text that sees no other.
        temperature: It divides the logits, after their soft cap.

    Returns:
        float32 of shape [batch, time]. Entry t is for `tokens[:, t]`. It is 0 for padding and for
        a text's first token.

    Example:
        >>> tokens, mask = model.pad(["one two three", "one two"])
        >>> def loss(params):
        ...     return -gj.token_logprobs(model.config, params, tokens, mask).sum()
        >>> gradient = jax.grad(loss)(model.params)
    """
    config.check_generates("token_logprobs")
    inputs = checked_inputs(config, params, tokens, mask, segment_ids=segment_ids)
    by_row = check_setting("temperature", temperature, len(inputs.tokens), np.float32, 1e-30, 1e30)
    mmap_limit.make_room()
    return _of_all_tokens(config, params, inputs, by_row)


@functools.partial(jax.jit, static_argnames="config")
@sharding.with_auto_axes
def _of_all_tokens(
    config: ModelConfig, params: Params, inputs: Inputs, temperature: Float[Array, "batch"]
) -> Float[Array, "batch time"]:
    inputs = inputs._replace(tokens=jnp.where(inputs.mask, inputs.tokens, 0).astype(jnp.int32))
    x, _ = decoder(config, params, inputs, remat=config.num_layers)
    previous = jnp.maximum(previous_real(inputs.mask), 0)
    predicting = jnp.take_along_axis(x, previous[..., None], 1)

    def of_chunk(x: Array, tokens: Array, temperature: Array) -> Array:
        # Under a user's `jit` the GPU may be a T4, which would widen the whole head to float32.
        # So we trace for such a card, which multiplies by one block of the head at a time.
        current = target.current()
        native = current.native_bfloat16 and current.platform != "gpu"
        with target.tracing_for(dataclasses.replace(current, native_bfloat16=native)):
            logits = unembed(config, params, x)
        return logprob_of(logits / temperature[..., None], tokens)

    predicted = inputs.mask & ~segment_starts(inputs)
    temperatures = jnp.broadcast_to(temperature[:, None], predicted.shape)
    found = map_tokens(of_chunk, predicted, predicting, inputs.tokens, temperatures)
    return jnp.where(valid_rows(config, inputs, None)[:, None], found, jnp.nan)


def logprob_of(
    logits: Float[Array, "*tokens vocab"], tokens: Int[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    # A comparison fuses with the softmax's gradient; a gather would fill an array of zeros.
    own = jnp.where(jnp.arange(logits.shape[-1]) == tokens[..., None], logits, 0).sum(-1)
    return own - jax.nn.logsumexp(logits, -1)


def map_tokens(
    function: Callable[..., Array],
    selected: Bool[Array, "batch time"],
    *arrays: Array,
    frozen_head: bool = False,
    share: float = 1.0,
) -> Float[Array, "batch time"]:
    """Apply `function` to chunks [shard, token, ...] of `arrays`, for one number a token.

    Selected tokens go first, and a chunk that has none is skipped. The gradient recomputes each
    chunk. No token leaves the device that holds its row. `share` is about how much is selected,
    since a chunk need be no larger than that.

    `frozen_head` promises that only the gradient of the first array, the hidden states, is wanted.
    That is taken while a chunk's logits exist, which saves recomputing them.
    """
    if frozen_head:
        function = functools.partial(_linearized, function)
    mesh = target.current().mesh
    shards = mesh.shape["data"] if mesh and len(selected) % mesh.shape["data"] == 0 else 1
    by_shard = selected.reshape(shards, -1)
    count = by_shard.shape[1]
    size = min(LOGIT_TOKENS, count, max(_MIN_LOGIT_TOKENS, math.ceil(share * count)))
    order = jnp.argsort(~by_shard, axis=1, stable=True)
    padded_order = jnp.pad(order, ((0, 0), (0, -count % size)), mode="edge")

    def chunked(array: Array) -> Array:
        flat = array.reshape(shards, count, *array.shape[2:])
        in_order = jax.vmap(lambda rows, indices: rows[indices])(flat, padded_order)
        chunks = in_order.reshape(shards, -1, size, *array.shape[2:]).swapaxes(0, 1)
        return sharding.constrain(chunks, mesh, None, "data")

    def of_chunk(chunk: list[Array]) -> Array:
        wanted, *parts = chunk
        zeros = jnp.zeros(wanted.shape, jnp.float32)
        return lax.cond(wanted.any(), lambda: function(*parts), lambda: zeros)

    mapped = of_chunk if frozen_head else jax.checkpoint(of_chunk, prevent_cse=False)
    found = lax.map(mapped, [chunked(array) for array in (selected, *arrays)])
    in_order = found.swapaxes(0, 1).reshape(shards, -1)[:, :count]
    restored = jnp.take_along_axis(in_order, jnp.argsort(order, axis=1), 1)
    return jnp.where(selected, restored.reshape(selected.shape), 0)


def _linearized(function: Callable[..., Array], x: Array, *others: Array) -> Array:
    """`function`, with its gradient taken at once. A token's value depends on its own `x` alone."""
    point = lax.stop_gradient(x)
    values, backward = jax.vjp(lambda x: function(x, *others), point)
    (slopes,) = backward(jnp.ones_like(values))
    return values + (slopes * (x - point)).sum(-1)
