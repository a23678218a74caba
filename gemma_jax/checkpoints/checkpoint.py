"""`Checkpoint`, which every reader returns: a config, lazy tensors and their metadata."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp

from gemma_jax.checkpoints.families import FAMILIES
from gemma_jax.checkpoints.hf.sentence_transformers import EmbeddingSettings
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.tensor import BFLOAT16, Tensor, same_values
from gemma_jax.checkpoints.tensor_names import stored_shape
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, warn
from gemma_jax.model.params import TensorSpec, tensor_specs
from gemma_jax.text.chat_template import turn_end
from gemma_jax.text.template import template_of, with_chat_template
from gemma_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gemma_jax.checkpoints.peft.read import Adapter

# Positions are int32. No sequence is this long, so a wider window is the same as this one.
_WIDEST_WINDOW = 1 << 30

# Many files list only the EOS. Gemma 4 writes the last of these when it waits for a tool.
_STOPS_BY_NAME = ("<end_of_turn>", "<turn|>", "<|tool_response>")


# The fields that a checkpoint and a loaded model share, beside the config.
_METADATA = ("tokenizer", "stop_ids", "name", "history", "origin", "sampling", "embedding_settings")


@dataclass(frozen=True)
class TowerSource:
    """Where a multimodal model's towers are. A load leaves them on the disk, or on the hub."""

    weights: Path  # The file of weights, or the index of its shards.
    adapters: tuple["Adapter", ...] = ()  # Those that change the towers, in order.
    versions: tuple[tuple[Path, tuple[int, int] | None], ...] = ()  # Size and mtime, at the load.

    def watching(self, files: Iterable[Path]) -> Self:
        """Remember these files as they are now, since they are read only by a later export."""
        versions = tuple((file.absolute(), _version(file)) for file in files)
        return dataclasses.replace(self, versions=self.versions + versions)

    def check_unchanged(self) -> None:
        for file, version in self.versions:
            if version and version != _version(file):
                raise GemmaJaxError(
                    f"{file} has been changed or removed since the model was loaded, and the "
                    "towers are read from there. Load the model again."
                )


def _version(file: Path) -> tuple[int, int] | None:
    if not file.exists():
        return None
    status = file.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Origin:
    """Where a model's base came from, which an adapter records and an export goes back to."""

    name: str = ""  # A hub name without hf://, an absolute path, or "demo".
    revision: str | None = None
    multimodal: bool = False  # Whether transformers has its layers under model.language_model.
    history: tuple[dict[str, Any], ...] = ()  # What its own files record.
    # How far merged adapters have moved each tensor from it, as `stream.update_sizes` measures.
    update_sizes: dict[str, float] = dataclasses.field(default_factory=dict)
    towers: TowerSource | None = None
    skipped_towers: bool = False  # Whether it has towers in a layout that no export can keep.
    legacy_int4: bool = False  # As in `Precision`.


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
    files: tuple[Path, ...] = ()  # The weights' file or folder, then each adapter's folder.
    origin: Origin = Origin()
    # Defaults such as top_k, as generation_config.json spells them, for exports to keep.
    sampling: dict[str, Any] = dataclasses.field(default_factory=dict)
    embedding_settings: EmbeddingSettings = dataclasses.field(default_factory=EmbeddingSettings)
    adapters: tuple["Adapter", ...] = ()  # Those applied to each tensor's `base`.
    base_precision: Precision = dataclasses.field(default_factory=Precision)  # Of those bases.

    @functools.cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return tensor_specs(self.config)

    @property
    def head(self) -> Tensor:
        return self.tensors["embedding" if self.config.tied_head else "head"]

    @property
    def suppressed_ids(self) -> tuple[int, ...]:
        """The tokens that it must never write."""
        ids = self.sampling.get("suppress_tokens", ())
        return tuple(i for i in dict.fromkeys(ids) if i < self.config.vocab_size)

    def untied(self) -> "Checkpoint":
        """The same model, with a head of its own even if that is the embedding's tensor."""
        config = dataclasses.replace(self.config, tied_head=False)
        return dataclasses.replace(self, config=config, tensors=self.tensors | {"head": self.head})

    @property
    def usual_bits(self) -> int | None:
        """The bits of most of the quantised matrices. Quantisers leave some layers in floats."""
        matrices = [t for name, t in self.tensors.items() if self.specs[name].role == "matrix"]
        bits = [tensor.bits for tensor in matrices if tensor.bits]
        return statistics.mode(bits) if bits else None

    @property
    def stored_dtype(self) -> str:
        """bfloat16 if that holds every float tensor exactly, and otherwise float32."""
        floats = [t for t in self.tensors.values() if not (self.quantize and t.codes)]
        return "bfloat16" if all(tensor.dtype == BFLOAT16 for tensor in floats) else "float32"


def metadata_of(owner: object) -> dict[str, Any]:
    """From a checkpoint or a loaded model, the keyword arguments that give either its metadata."""
    return {name: getattr(owner, name) for name in _METADATA}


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
            embedding = found.pop(key_of("head"))
            found[key_of("embedding")] = embedding
        else:
            config = dataclasses.replace(config, tied_head=False)
            warn(
                f"The config ties the head to the embedding, but {head.label} differs from it. "
                "Both are kept, untied."
            )
    if embedding is not None and embedding.shape[0] > config.vocab_size:
        warn(
            f"The config gives a vocabulary of {config.vocab_size:,}, but {embedding.label} has "
            f"{embedding.shape[0]:,} rows. All are kept."
        )
        config = dataclasses.replace(config, vocab_size=embedding.shape[0])
    if "local" in config.layer_kinds and config.window and config.window > _WIDEST_WINDOW:
        config = dataclasses.replace(config, window=_WIDEST_WINDOW)

    specs = tensor_specs(config)
    tensors = {name: found.pop(key_of(name)) for name in specs if key_of(name) in found}
    for name, tensor in tensors.items():
        shape = stored_shape(config, specs[name])
        if tensor.shape not in (shape, specs[name].shape):
            raise GemmaJaxError(
                f"{tensor.label} has shape {list(tensor.shape)}, but the config needs "
                f"{list(shape)}. Use the config that these weights came with."
            )
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise GemmaJaxError(
                f"{tensor.label} holds {tensor.dtype}, with no scales that we know how to apply. "
                "Use the model's bfloat16 release."
            )
        tensors[name] = tensor.as_matrix() if len(tensor.shape) > 2 else tensor
    if missing := [key_of(name) for name in specs if name not in tensors]:
        raise GemmaJaxError(
            f"The checkpoint lacks {first_few(missing)}. It is incomplete, or the config is "
            "another model's."
        )
    if found:
        extra = first_few(tensor.label for tensor in found.values())
        raise GemmaJaxError(
            f"The model has no place for {extra}. The config is another model's, or the "
            "architecture is one that we don't implement."
        )
    return Checkpoint(config, tensors)


def config_differences(first: ModelConfig, second: ModelConfig) -> dict[str, tuple[object, object]]:
    """The fields that differ, but for those that no layer uses."""
    unused = set()
    if "local" not in first.layer_kinds:
        unused |= {"local_rope", "window"}
    if "global" not in first.layer_kinds:
        unused.add("global_rope")
    if first.layers == second.layers:
        unused |= {"global_head_dim", "global_kv_heads", "shared_mlp_width"}
    pairs = {name: (value, getattr(second, name)) for name, value in vars(first).items()}
    return {name: (a, b) for name, (a, b) in pairs.items() if a != b and name not in unused}


def pieces_without_rows(tokenizer: Tokenizer, rows: int) -> list[str]:
    """The small Gemma 3 models share a tokenizer with the large, but lack its image token."""
    pieces = map(tokenizer.piece, range(rows, tokenizer.vocab_size))
    return [repr(piece) for piece in pieces if piece != "<image_soft_token>"]


def first_few(names: Iterable[str]) -> str:
    """Such as "a, b, c and 4 more"."""
    names = list(names)
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3:,} more" if len(names) > 3 else shown


def stop_ids_of(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """The ids that end any completion. No template is run: a chat adds its own stop ids."""
    ids: list[int | None] = list(checkpoint.stop_ids)
    if not ids:
        ids.append(tokenizer.eos_id if tokenizer else FAMILIES[checkpoint.config.family].eos_id)
    if tokenizer:
        ids += map(tokenizer.token_id, _STOPS_BY_NAME)
    rows = checkpoint.config.vocab_size
    return tuple(dict.fromkeys(i for i in ids if i is not None and i < rows))


def exported_stop_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Other programs don't look in the template, so an export lists the end of a turn too."""
    tokenizer, rows = checkpoint.tokenizer, checkpoint.config.vocab_size
    if tokenizer is None or not tokenizer.chat_template:
        return checkpoint.stop_ids
    return tuple(i for i in as_learned(tokenizer, checkpoint.stop_ids)[1] if i < rows)


def as_learned(tokenizer: Tokenizer, stop_ids: Sequence[int]) -> tuple[Tokenizer, tuple[int, ...]]:
    """What must go along with weights that learned conversations: the template, and its stops.

    The tokenizer is the same object if it has a template already.
    """
    ends = turn_end(tokenizer, template_of(tokenizer)).ids
    return with_chat_template(tokenizer), tuple(dict.fromkeys((*stop_ids, *ends)))
