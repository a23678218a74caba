"""A look inside the decoder: each layer's hidden states and attention weights."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from gemma_jax import sharding
from gemma_jax.api.loaded import Prompt, check_not_traced
from gemma_jax.api.model import Model
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.decoder import Inputs
from gemma_jax.model.edits import StagedEdits, check_edits, edits_for_call
from gemma_jax.model.forward import hooked_pass
from gemma_jax.model.hooks import sites_named
from gemma_jax.model.params import Params
from gemma_jax.ops.target import Program, Target

MAX_BYTES = 4 << 30  # Attention weights grow with the square of the prompt.


@dataclass(frozen=True, eq=False, repr=False)
class Inspection:
    """One prompt's hidden states and attention weights, as `inspect` returns them.

    Attributes:
        tokens: The prompt's token ids.
        pieces: The tokens' names, or None if the model has no tokenizer.
        hidden_states: Float32 [layers + 1, time, width]: the embedding, then each layer's output.
            As in transformers, the last has been through the final norm.
        attentions: Float32 [layers, heads, query, key].

    Example:
        >>> gj.inspect(model, "one two").pieces
        ['<bos>', 'one', '▁two']
    """

    tokens: list[int]
    pieces: list[str] | None
    hidden_states: np.ndarray
    attentions: np.ndarray

    def __repr__(self) -> str:
        layers, heads, time, _ = self.attentions.shape
        return f"<Inspection of {time:,} tokens in {layers} layers of {heads} heads>"


def inspect(model: Model, prompt: Prompt) -> Inspection:
    """Read one prompt's hidden states and attention weights into NumPy arrays.

    Args:
        model: A model from `load`. Its edits apply.
        prompt: A string, a list of token ids or a list of messages. It is refused if its attention
            weights would take more than 4 GiB.

    Example:
        >>> gj.inspect(model, "one two").attentions.shape
        (3, 4, 3, 3)
    """
    if not isinstance(model, Model):
        raise GemmaJaxError(f"inspect takes a model from load, not a {type(model).__name__}.")
    check_not_traced(model)
    ids, config = model.encode(prompt), model.config
    time, pair_bytes = len(ids), 4 * config.num_layers * config.num_heads
    limit = min(config.context_length, int((MAX_BYTES / pair_bytes) ** 0.5))
    if time > limit:
        raise GemmaJaxError(
            f"The prompt has {time:,} tokens, but inspect takes {limit:,} for this model, whose "
            f"attention weights must fit its context and {MAX_BYTES >> 30} GiB. Shorten it."
        )
    padded = np.pad(np.array([ids], np.int32), ((0, 0), (0, -time % 64)))  # Fewer shapes.
    mask = np.arange(padded.shape[1])[None] < time
    streams = ["embedding", *sites_named(config, "layers.*.output")[:-1], "final_norm"]
    weights = sites_named(config, "layers.*.attention.weights")
    check_edits(config, model.edits)
    length = padded.shape[1]
    replicated = model.params.final_norm.sharding
    edits = edits_for_call(config, model.edits, 1, length, length, replicated)
    program = _program(config, model.target, (*streams, *weights))
    found = jax.device_get(program(model.params, padded, mask, edits))
    pieces = list(map(model.tokenizer.piece, ids)) if model.tokenizer else None
    hidden_states = np.stack([found[site][0, :time] for site in streams])
    attentions = np.stack([found[site][0, :, :time, :time] for site in weights])
    return Inspection(ids, pieces, hidden_states, attentions)


@functools.lru_cache(maxsize=8)
def _program(config: ModelConfig, target: Target, read: tuple[str, ...]) -> Program:
    """`trace` without the logits, which are larger than all the rest for a short prompt."""

    def look_inside(params: Params, tokens: Array, mask: Array, edits: StagedEdits) -> object:
        found = hooked_pass(config, params, Inputs(tokens, mask), None, False, edits, read)[2]
        return sharding.constrain(found, target.mesh)

    return Program(look_inside, target)
