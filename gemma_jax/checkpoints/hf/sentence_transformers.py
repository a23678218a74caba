"""The files of sentence-transformers, which say how an embedding model's texts become vectors."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.files import (
    INTEGER,
    MAX_JSON_BYTES,
    OBJECT,
    TEXT,
    check_settings,
    first_bytes,
    optional_json,
    parsing,
    read_json,
    write_json,
)
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, whole_number

_MODULES = "modules.json"
_PROMPTS = "config_sentence_transformers.json"
_ENCODER = "sentence_bert_config.json"
_POOLING = "1_Pooling"
ENTRIES = (_MODULES, _PROMPTS, _ENCODER, _POOLING)  # That we write in a folder.
PATTERNS = (_MODULES, _PROMPTS, _ENCODER, "[0-9]_Pooling/config.json")  # That we read.

_KINDS = ["Transformer", "Pooling", "Normalize"]
_HINT = "Run this model with sentence-transformers."
_ENCODER_NOTES = ("transformer_task", "modality_config", "module_output_name", "unpad_inputs")


@dataclass(frozen=True)
class EmbeddingSettings:
    prefixes: dict[str, str] = field(default_factory=dict)  # By task.
    task: str | None = None  # This and `dimensions` are defaults, for a caller who gives none.
    dimensions: int | None = None
    max_tokens: int | None = None

    def updated_from(self, adapter: Path) -> "EmbeddingSettings":
        """Replace these by any that sentence-transformers saved in an adapter's folder."""
        if not any((adapter / name).exists() for name in ENTRIES):
            return self
        own = read_settings(adapter)
        prompts = own if (adapter / _PROMPTS).exists() else self
        return replace(prompts, max_tokens=own.max_tokens or self.max_tokens)


def read_settings(folder: Path) -> EmbeddingSettings:
    """A folder without these files pools by the mean, as sentence-transformers then does."""
    _check_modules(folder)
    encoder, prompts = optional_json(folder / _ENCODER), optional_json(folder / _PROMPTS)
    check_settings(folder / _ENCODER, encoder, {"max_seq_length": INTEGER}, _ENCODER_NOTES, _HINT)
    prefixes, task = prompts.get("prompts") or {}, prompts.get("default_prompt_name")
    with parsing(folder / _PROMPTS):
        OBJECT.check("prompts", prefixes)
        for name, prefix in prefixes.items():
            TEXT.check(f"The prompt {name!r:.60}", prefix)
    if task not in (None, *prefixes):
        raise GemmaJaxError(
            f"default_prompt_name in {folder / _PROMPTS} is {task!r:.60}, which isn't one of its "
            "prompts. Fix it."
        )
    # Newer releases keep the limit with the tokenizer, where 1e30 stands for none.
    limit = optional_json(folder / "tokenizer_config.json").get("model_max_length")
    limit = encoder.get("max_seq_length") or (limit if type(limit) is int else None)
    size = prompts.get("truncate_dim")
    return EmbeddingSettings(
        prefixes,
        task,
        None if size is None else whole_number(f"truncate_dim in {folder / _PROMPTS}", size, 1),
        None if limit is None else whole_number(f"The limit on tokens in {folder}", limit, 3),
    )


def write_settings(folder: Path, config: ModelConfig, settings: EmbeddingSettings) -> None:
    """Write an embedding model's files in the older spelling, which newer releases still read."""
    if config.embedding_size is None:
        return
    longest = config.context_length
    paths = ("", _POOLING, "2_Normalize")
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(zip(paths, _KINDS, strict=True))
    ]
    prompts: dict[str, Any] = {"prompts": settings.prefixes, "default_prompt_name": settings.task}
    if settings.dimensions:
        prompts["truncate_dim"] = settings.dimensions
    contents = {
        _MODULES: modules,
        _PROMPTS: prompts | {"similarity_fn_name": "cosine"},
        _ENCODER: {"max_seq_length": min(settings.max_tokens or longest, longest)},
        f"{_POOLING}/config.json": {
            "word_embedding_dimension": config.embedding_size,
            "pooling_mode_mean_tokens": True,
        },
    }
    (folder / _POOLING).mkdir()
    for name, content in contents.items():
        write_json(folder / name, content)


def _check_modules(folder: Path) -> None:
    path = folder / _MODULES
    if not path.exists():
        return
    with parsing(path):
        modules = json.loads(first_bytes(path, MAX_JSON_BYTES))
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in (_KINDS, _KINDS[:2]):
            raise GemmaJaxError(
                f"{path} lists {kinds!r:.200}, but gemma-jax implements only {_KINDS}. {_HINT}"
            )
        pooling = folder / Path(modules[1]["path"]).name / "config.json"
    fields = read_json(pooling)  # It is required: without it, the kind of pooling is unknown.
    usual = {"pooling_mode": "mean", "pooling_mode_mean_tokens": True, "include_prompt": True}
    for key, wanted in usual.items():
        if fields.get(key) not in (None, wanted, [wanted]):
            raise GemmaJaxError(
                f"{pooling} sets {key} to {fields[key]!r:.100}, but gemma-jax takes only the mean "
                f"of all tokens. {_HINT}"
            )
    sizes = ("embedding_dimension", "word_embedding_dimension")
    check_settings(pooling, fields, {}, (*usual, *sizes), _HINT)
