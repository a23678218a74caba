"""Next-token loss and its gradient, with the logits of only a few tokens in memory at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gemma_jax.config import ModelConfig
from gemma_jax.model.decoder import Inputs, decoder, unembed
from gemma_jax.model.params import Params
from gemma_jax.ops import target
from gemma_jax.sharding import constrain
from gemma_jax.train.lora import Trainable

PADDING = -1  # In `tokens`, and in `labels` wherever there is nothing to learn.
# Tokens whose logits exist at once: 268 MB with Gemma's vocabulary. A CPU repacks the head for each
# chunk, so 128 is half as slow again.
LOGIT_TOKENS = 256
_HEAD = ("embedding", "final_norm", "head")


class Batch(NamedTuple):
    tokens: Any  # int32 [..., batch, time]
    labels: Any  # The token that should follow each.


def summed_loss_and_gradient(
    config: ModelConfig,
    assemble: Callable[[Trainable], Params],
    trainable: Trainable,
    batch: Batch,
    remat: int,
) -> tuple[Array, Trainable]:
    """A chunk's gradient is taken while its logits exist, so they are never computed twice."""

    def body(trainable: Trainable) -> tuple[Array, tuple[Array, Array]]:
        x, labels, count = _chunks(_hidden(config, assemble(trainable), batch, remat), batch.labels)
        return x, (labels, count)

    x, backward, found = jax.vjp(body, trainable, has_aux=True)
    labels, count = found
    head = {name: trainable[name] for name in _HEAD if name in trainable}

    def chunk_loss(x: Array, head: Trainable, labels: Array) -> Array:
        return _cross_entropy(config, assemble(trainable | head), x, labels)

    def add(index: Array, sums: tuple[Array, Array, Trainable]) -> tuple[Array, Array, Trainable]:
        total, by_x, by_head = sums
        loss, by = jax.value_and_grad(chunk_loss, (0, 1))(x[index], head, labels[index])
        return total + loss, by_x.at[index].set(by[0]), jax.tree.map(jnp.add, by_head, by[1])

    zeros = jax.tree.map(jnp.zeros_like, (0.0, x, head))
    total, by_x, by_head = lax.fori_loop(0, count, add, zeros)
    (gradient,) = backward(by_x)
    return total, gradient | {name: gradient[name] + by_head[name] for name in head}


def data_shards(mesh: target.AnyMesh | None) -> int:
    return 1 if mesh is None else mesh.shape["data"]


def _hidden(config: ModelConfig, params: Params, batch: Batch, remat: int) -> Array:
    """The decoder, with its first `remat` blocks recomputed for the gradient."""
    inputs = Inputs(jnp.maximum(batch.tokens, 0), batch.tokens != PADDING)
    return decoder(config, params, inputs, remat=remat)[0]


def _chunks(x: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Both as [chunk, shard, token, ...], and how many chunks have labels.

    Labelled tokens go first, so the head never runs on prompts or padding. No token leaves the
    device that holds its row.
    """
    mesh = target.current().mesh
    shards = data_shards(mesh)
    x, labels = x.reshape(shards, -1, x.shape[-1]), labels.reshape(shards, -1)
    size = min(LOGIT_TOKENS, labels.shape[1])
    labels = jnp.pad(labels, ((0, 0), (0, -labels.shape[1] % size)), constant_values=PADDING)
    order = jnp.argsort(labels == PADDING, axis=1)
    x = jnp.take_along_axis(x, order[..., None], 1, mode="clip")
    labels = jnp.take_along_axis(labels, order, 1).reshape(shards, -1, size).swapaxes(0, 1)
    count = (labels != PADDING).any((1, 2)).sum()
    x = x.reshape(shards, -1, size, x.shape[-1]).swapaxes(0, 1)
    x, labels = constrain((x, labels), mesh, None, "data")
    return x, labels, count


def _cross_entropy(config: ModelConfig, params: Params, x: Array, labels: Array) -> Array:
    logits = unembed(config, params, x)
    # A comparison fuses with the softmax's gradient; a gather would fill an array of zeros.
    right = jnp.where(jnp.arange(config.vocab_size) == labels[..., None], logits, 0).sum(-1)
    return jnp.where(labels != PADDING, jax.nn.logsumexp(logits, -1) - right, 0).sum()
