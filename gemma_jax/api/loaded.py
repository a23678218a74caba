"""A model's fields, and the encoding of its prompts.

`Model` adds the methods that run it. Those need `Request` and `Chat`, which need these fields, so
the fields are a base class and the imports form no circle.
"""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import numpy as np

from gemma_jax.checkpoints.checkpoint import Origin
from gemma_jax.checkpoints.hf.sentence_transformers import EmbeddingSettings
from gemma_jax.checkpoints.peft.read import AdapterState
from gemma_jax.config import ModelConfig
from gemma_jax.devices.placement import spare_memory
from gemma_jax.engine.runner import Weights
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.checks import check_ids
from gemma_jax.model.edits import FrozenEdits, check_edits
from gemma_jax.model.params import Params
from gemma_jax.ops.target import Target
from gemma_jax.sharding import NO_MESH
from gemma_jax.text.chat_template import ChatIds, render_prompt
from gemma_jax.text.messages import Json, Message
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.text.tools import tools_text

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, object] | Message]
Prompts: TypeAlias = Prompt | Sequence[Prompt] | np.ndarray | jax.Array  # One or several.

_NOT_TRACEABLE = (
    "A model's methods run Python between their compiled steps, so they can't run under jit, grad "
    "or vmap. Call model.pad(prompts) outside the transformation. Inside it, use gj.sample to "
    "generate, gj.token_logprobs to score, or gj.forward and gj.trace for logits and activations."
)


@dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    config: ModelConfig
    params: Params
    tokenizer: Tokenizer | None
    stop_ids: tuple[int, ...]
    name: str
    target: Target
    cache_dtype: str
    history: tuple[Json, ...] = ()  # The adapters that were merged in.
    edits: FrozenEdits = field(default_factory=dict, kw_only=True)
    suppressed_ids: tuple[int, ...] = field(default=(), kw_only=True)  # Never generated.
    sampling: Json = field(default_factory=dict, kw_only=True)  # From generation_config.json.
    origin: Origin = field(default_factory=Origin)
    adapter: AdapterState | None = None  # The factors themselves are in `params`.
    own_tokenizer: bool = False  # It may differ from the base's, so an adapter must include it.
    embedding_settings: EmbeddingSettings = field(default_factory=EmbeddingSettings)

    def encode(self, prompt: Prompt, tools: object = None, thinking: bool = False) -> list[int]:
        """Return the token ids that `generate` would give the model for a prompt.

        A string gets exactly one BOS, if the model uses one. Messages go through the chat template.

        Args:
            prompt: A string, a list of token ids or a list of messages. With `tools` or
                `thinking`, a string is taken as a user's message.
            tools: The JSON schemas of the functions that the model may call.
            thinking: Ask Gemma 4 to think before it answers.

        Example:
            >>> model.tokenizer.decode(model.encode("one two"))
            '<bos>one two'
        """
        return prompt_ids(self, prompt, tools_text(tools), thinking)


def prompt_ids(
    model: LoadedModel, prompt: object, tools: str | None = None, thinking: bool = False
) -> list[int]:
    if (tools or thinking) and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, str):
        prompt = tokenizer_of(model, "A text prompt").encode_prompt(prompt)
        _check_in_vocabulary(model, prompt)
    elif is_conversation(prompt):
        prompt = render_prompt(tokenizer_of(model, "A conversation"), prompt, tools, thinking)
        _check_in_vocabulary(model, prompt)
    ids = as_ids(model.config, prompt)
    if not ids:
        raise GemmaJaxError("The prompt has no token, not even a BOS. Give at least one.")
    if isinstance(prompt, ChatIds):
        return ChatIds(ids, **vars(prompt))
    return ids


def _check_in_vocabulary(model: LoadedModel, ids: list[int]) -> None:
    """A tokenizer may have pieces that the model lacks, such as Gemma 3's image token."""
    largest, rows = max(ids, default=0), model.config.vocab_size
    if largest < rows:
        return
    piece = tokenizer_of(model, "Text").piece(largest)
    is_image = piece == "<image_soft_token>"
    advice = ": this model reads only text" if is_image else ", or use the model's own tokenizer"
    raise GemmaJaxError(
        f"The prompt has the token {piece} (id {largest:,}), but this model's embedding has only "
        f"{rows:,} rows. Leave it out{advice}."
    )


def tokenizer_of(model: LoadedModel, needed_by: str) -> Tokenizer:
    if model.tokenizer is None:
        raise GemmaJaxError(
            f"{needed_by} needs a tokenizer, and {model.name} has none. Load it with the option ",
            Option("tokenizer"),
            ", or work with token ids.",
        )
    return model.tokenizer


def refuse_edits(model: LoadedModel, action: str) -> None:
    if model.edits:
        raise GemmaJaxError(
            f"A model with edits can't be {action}: they are functions, not weights. Use the model "
            "that with_edits was called on."
        )


def refuse_tracers(*values: object) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise GemmaJaxError(_NOT_TRACEABLE)


def check_not_traced(model: LoadedModel) -> None:
    # Under `jit` every new array is a tracer, even if the model and the prompt are constants.
    refuse_tracers(jax.device_put(0), *jax.tree.leaves(model.params))


def check_engine_can_run(model: LoadedModel) -> None:
    """The engine sets a mesh, which JAX forbids inside `grad` and `vmap` even with no tracer."""
    check_not_traced(model)
    try:
        with jax.set_mesh(NO_MESH):
            pass
    except ValueError:
        raise GemmaJaxError(_NOT_TRACEABLE) from None


def weights_of(model: LoadedModel) -> Weights:
    """What the engine needs of a model, with the device memory that is free at this moment."""
    model.config.check_generates("Generating or scoring")
    check_engine_can_run(model)
    check_edits(model.config, model.edits)
    memory = spare_memory(model.params)
    return Weights(
        model.config, model.params, model.target, model.cache_dtype, memory, edits=model.edits
    )


def split_prompts(given: object) -> tuple[list[object], bool]:
    """The prompts in `given`, and whether it was a list of them."""
    items = _as_python(given)
    if is_conversation(items):
        return [items], False
    if not isinstance(items, list | tuple) or (items and _is_id(items[0])):
        return [items], False
    return list(items), True


def is_conversation(given: object) -> bool:
    if isinstance(given, np.ndarray) and given.dtype == object:  # A cell of a pandas frame.
        given = given.tolist()
    if not isinstance(given, list | tuple) or not given:
        return False
    return isinstance(given[0], Mapping | Message)


def as_ids(config: ModelConfig, given: object) -> list[int]:
    items = _as_python(given)
    if not isinstance(items, list | tuple) or not all(map(_is_id, items)):
        raise GemmaJaxError(
            "A prompt must be a list of messages, a string or a list of token ids, not "
            f"{given!r:.80}.{_advice(items)}"
        )
    ids = [int(item) for item in items]
    check_ids(config, np.array(ids))
    return ids


def _advice(given: object) -> str:
    if isinstance(given, Mapping | Message):
        return " Put a single message in a list; of a row, pass row['messages']."
    if isinstance(given, Iterable) and not isinstance(given, list | tuple | bytes):
        return f" For the prompts in a {type(given).__name__}, pass list(prompts)."
    return ""


def _as_python(given: object) -> object:
    if isinstance(given, np.ndarray | jax.Array):
        refuse_tracers(given)
        return given.tolist()
    return list(given) if isinstance(given, range) else given


def _is_id(item: object) -> bool:
    if type(item) is int:  # The usual case, and ten times as quick to test.
        return True
    item = _as_python(item)
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)
