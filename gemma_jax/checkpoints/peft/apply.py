"""An adapter put on a checkpoint, with its tokenizer and a record of the merge."""

import dataclasses
import os
from pathlib import Path

from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few, pieces_without_rows
from gemma_jax.checkpoints.files import optional_json
from gemma_jax.checkpoints.formats import sentence_files
from gemma_jax.checkpoints.formats.hf_config import hf_sampling, hf_stop_ids
from gemma_jax.checkpoints.locking import finish_killed_save
from gemma_jax.checkpoints.peft.merge import merge_adapter
from gemma_jax.checkpoints.peft.read import Adapter, read_adapter
from gemma_jax.checkpoints.sources import Source, local_path, public_name
from gemma_jax.checkpoints.stops import stop_ids_of
from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.tokenizer import load_tokenizer


def open_adapter(source: Source) -> Adapter:
    path = local_path(source, need="adapter")
    finish_killed_save(path)
    return read_adapter(path)


def apply_adapter(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """For a checkpoint that is already open. A tensor that doesn't change stays the same object."""
    merged = adapted(checkpoint, adapter, with_tokenizer=True)
    return dataclasses.replace(merged, stop_ids=stop_ids_of(merged, merged.tokenizer))


def adapted(checkpoint: Checkpoint, adapter: Adapter, with_tokenizer: bool) -> Checkpoint:
    bits = checkpoint.usual_bits
    name = public_name(os.path.abspath(adapter.folder))  # noqa: PTH100 (It follows no link.)
    record = {"adapter": name, "base": f"{bits}-bit" if bits else "unquantised"}
    merged = merge_adapter(checkpoint, adapter)
    if with_tokenizer and (tokenizer := load_tokenizer(adapter.folder)):
        if beyond := pieces_without_rows(tokenizer, merged.config.vocab_size):
            raise GemmaJaxError(
                f"The tokenizer of the adapter {adapter.folder} has {tokenizer.vocab_size:,} "
                f"pieces, but the embedding has {merged.config.vocab_size:,} rows: none for "
                f"{first_few(beyond)}. Save the adapter again with save_embedding_layers=True."
            )
        ends = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
        merged = dataclasses.replace(merged, tokenizer=tokenizer, stop_ids=merged.stop_ids + ends)
    generation = optional_json(adapter.folder / "generation_config.json")
    merged = dataclasses.replace(
        merged,
        stop_ids=(*merged.stop_ids, *hf_stop_ids({}, generation)),
        sampling=merged.sampling | hf_sampling(generation),
    )
    if merged.config.embedding_size:
        settings = _embedding_settings(merged.embedding_settings, adapter.folder)
        merged = dataclasses.replace(merged, embedding_settings=settings)
    history = (*merged.history, record)
    files = (*merged.files, adapter.folder)
    adapters = (*merged.adapters, adapter)
    return dataclasses.replace(merged, history=history, files=files, adapters=adapters)


def _embedding_settings(
    base: sentence_files.EmbeddingSettings, folder: Path
) -> sentence_files.EmbeddingSettings:
    """Those that sentence-transformers saved with the adapter, or else the base's."""
    if not any((folder / name).exists() for name in sentence_files.ENTRIES):
        return base
    own = sentence_files.read_settings(folder)
    has_prompts = (folder / "config_sentence_transformers.json").exists()
    max_tokens = own.max_tokens or base.max_tokens
    return dataclasses.replace(own if has_prompts else base, max_tokens=max_tokens)
