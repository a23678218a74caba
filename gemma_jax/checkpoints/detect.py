"""Open any source: find its format from its content, then its tokenizer and adapters."""

import dataclasses
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.files import parsing, read_json
from gemma_jax.checkpoints.hf_config import config_from_hf
from gemma_jax.checkpoints.locate import Source, locate, model_file
from gemma_jax.checkpoints.state_dict import read_state_dict
from gemma_jax.config import ModelConfig, preset_names
from gemma_jax.errors import GemmaJaxError
from gemma_jax.text.tokenizer import load_tokenizer


def open_checkpoint(
    source: Source,
    *,
    adapter: Any = None,
    tokenizer: Any = None,
    config: Any = None,
    revision: str | None = None,
    requantize_base: str | None = None,
) -> Checkpoint:
    if adapter is not None or requantize_base is not None:
        raise GemmaJaxError("Adapters aren't supported.")
    path = locate(source, revision)
    if path.is_dir():
        name = model_file([file.name for file in path.iterdir()], path)
        if name is None:
            raise GemmaJaxError(f"{path} holds no model weights.")
        path = path / name
    checkpoint = read_state_dict(path, None if config is None else read_config(config))
    found = load_tokenizer(
        path.parent if tokenizer is None else locate(tokenizer, need="tokenizer")
    )
    ids = [*checkpoint.stop_ids, found and found.token_id("<end_of_turn>")]
    stop_ids = tuple(dict.fromkeys(i for i in ids if i is not None))
    return dataclasses.replace(checkpoint, tokenizer=found, stop_ids=stop_ids, name=str(source))


def read_config(source: Any, *, config: Any = None, revision: str | None = None) -> ModelConfig:
    if config is not None:
        return read_config(config)
    if isinstance(source, ModelConfig):
        return source
    if source in preset_names():
        return ModelConfig.preset(source)
    path: Path = locate(source, revision, need="config")
    fields = read_json(path / "config.json" if path.is_dir() else path)
    with parsing(path):
        return ModelConfig.from_dict(fields) if "family" in fields else config_from_hf(fields)
