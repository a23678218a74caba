"""What an objective's loss is written with: a `Batch` of tokens, and a `Network` that scores it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_jax.config import ModelConfig
from gemma_jax.model.decoder import Inputs, decoder, unembed
from gemma_jax.model.logprobs import logprob_of, map_tokens
from gemma_jax.model.params import Params
from gemma_jax.ops import target

PADDING = -1  # In `tokens`, and in `labels` wherever there is nothing to learn.


class Batch(NamedTuple):
    """One forward pass. Every array is [rows, time]."""

    tokens: Array | np.ndarray
    labels: Array | np.ndarray  # The token that follows each.
    # Each label's factor in the step's loss. It is set from the whole step, so the passes' losses
    # add up to the same value however the step is split.
    weights: Array | np.ndarray | float = 1.0
    advantages: Array | np.ndarray | float = 0.0  # GRPO's.
    segment_ids: Array | np.ndarray | None = None  # In packed rows, the index of each example.

    @property
    def loss_mask(self) -> Array:
        return jnp.asarray(self.labels) != PADDING


@dataclass(frozen=True)
class Network:
    """A model inside a compiled step."""

    config: ModelConfig
    params: Params
    remat: int = 0  # So many first layers are recomputed for the gradient.
    frozen_head: bool = False  # It is being trained, but not its head. See `map_tokens`.

    def hidden_states(self, batch: Batch) -> Array:
        tokens = jnp.asarray(batch.tokens)
        segment_ids = None if batch.segment_ids is None else jnp.asarray(batch.segment_ids)
        inputs = Inputs(jnp.maximum(tokens, 0), tokens != PADDING, segment_ids=segment_ids)
        # A CPU faults in fresh pages for all that it keeps, which costs more than norms and gates.
        on_cpu = target.current().platform == "cpu"
        return decoder(self.config, self.params, inputs, remat=self.remat, keep_products=on_cpu)[0]

    def logits(self, hidden_states: Array) -> Array:
        return unembed(self.config, self.params, hidden_states)

    def token_logprobs(self, batch: Batch, temperature: float = 1.0, share: float = 1.0) -> Array:
        """Of each label, and 0 where there is none: the head never runs on prompts or padding.

        `share` is about how many of the tokens have a label. It affects only the speed.
        """

        def of_chunk(x: Array, labels: Array) -> Array:
            return logprob_of(self.logits(x) / temperature, labels)

        x, labels = self.hidden_states(batch), jnp.asarray(batch.labels)
        return map_tokens(
            of_chunk, batch.loss_mask, x, labels, frozen_head=self.frozen_head, share=share
        )


class Mean(NamedTuple):
    """A metric's part in one pass. The step's value is all the totals over all the sizes."""

    total: Array
    size: Array


Metrics: TypeAlias = dict[str, float]
LossAndMetrics: TypeAlias = tuple[Array, dict[str, Mean]]
# Of the policy, the frozen reference (or teacher) and a batch. Equal losses share their compiled
# programs, so one with settings is a frozen dataclass.
Loss: TypeAlias = Callable[[Network, Network, Batch], LossAndMetrics]
