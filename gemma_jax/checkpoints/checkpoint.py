"""What every reader gives, and the checks that every format passes through."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from gemma_jax.checkpoints.tensor import BFLOAT16, Tensor, same_values
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.params import tensor_specs
from gemma_jax.ops.weights import Int8
from gemma_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A model whose tensors, under the names in `tensor_specs`, have not been read yet."""

    config: ModelConfig
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer | None = None
    stop_ids: tuple[int, ...] = ()
    name: str = ""
    quantize: str | None = None  # The mode that it is stored in and stays in.
    history: tuple[dict[str, Any], ...] = ()  # The adapters merged into it, and onto what.

    @property
    def stored_dtype(self) -> str:
        """ "bfloat16" where that loses nothing, otherwise "float32"."""
        exact = all(tensor.dtype == BFLOAT16 for tensor in self.tensors.values())
        return "bfloat16" if exact else "float32"


def stored_mode(tensor: Tensor) -> str | None:
    if tensor.quantized is None:
        return None
    return "int8" if isinstance(tensor.quantized(slice(0, 0)), Int8) else "int4"


def assemble(
    config: ModelConfig, found: dict[str, Tensor], key_of: Callable[[str], str]
) -> Checkpoint:
    """Give each of the model's tensors its own from `found`, with none missing or left over.

    The tensors outrank the config in two things that fine-tuning changes: the size of the
    vocabulary, and whether the head is still the embedding.
    """
    found = dict(found)
    embedding, head = found.get(key_of("embedding")), found.get(key_of("head"))
    if config.tied_head and head is not None:
        if embedding is None or same_values(embedding, head):
            embedding = found[key_of("embedding")] = found.pop(key_of("head"))
        else:
            config = dataclasses.replace(config, tied_head=False)
            warnings.warn(
                f"The config ties the head to the embedding, but {head.label} differs from it. "
                "Both are kept, untied.",
                stacklevel=2,
            )
    if embedding is not None and embedding.shape[0] > config.vocab_size:
        config = dataclasses.replace(config, vocab_size=embedding.shape[0])

    specs = tensor_specs(config)
    tensors = {name: found.pop(key_of(name)) for name in specs if key_of(name) in found}
    for name, tensor in tensors.items():
        if tensor.shape != specs[name].shape:
            raise GemmaJaxError(
                f"{tensor.label} has shape {list(tensor.shape)}, but the config needs "
                f"{list(specs[name].shape)}. Use the config that these weights came with."
            )
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise GemmaJaxError(
                f"{tensor.label} holds {tensor.dtype}, with no scales that we know how to apply. "
                "Use the model's bfloat16 release."
            )
    if missing := [key_of(name) for name in specs if name not in tensors]:
        raise GemmaJaxError(
            f"The checkpoint lacks {some(missing)}. It is incomplete, or the config is another "
            "model's."
        )
    if found:
        raise GemmaJaxError(
            f"The model has no place for {some(tensor.label for tensor in found.values())}. The "
            "config is another model's, or the architecture is one that we don't implement."
        )
    return Checkpoint(config, tensors)


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
