"""Which of a folder's files are the model's, by their names alone, here or on the hub."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.files import parsing, read_json
from gemma_jax.checkpoints.peft import names as peft_names
from gemma_jax.checkpoints.signs import refuse_known
from gemma_jax.errors import GemmaJaxError

# A folder's weights are the first of these that it holds.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.index.json",
    "*.safetensors",
    "*.gguf",
    "*.ckpt",
    "*.pt",
    "*.pth",
    "*.bin",
)
CONFIG_FILES = ("config.json", "gemma_jax.json", peft_names.SETTINGS)
TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)
FILES_BESIDE_WEIGHTS = (
    *CONFIG_FILES,
    *TOKENIZER_FILES,
    "generation_config.json",
    "quant*_config.json",
)
_NOT_A_MODEL = re.compile(
    r"^(\.|adapter_|training_args|optimizer|scheduler|scaler|rng_state|recipe_state|value_head)"
    r"|adapters\.safetensors$|mmproj|^imatrix|\.imatrix\.gguf$"
)
_TRAINERS_COPY = re.compile(r"pytorch_model_fsdp")  # Beside an adapter, it is that adapter again.
_GGUF_PART = re.compile(r"(.+)-\d{5}-of-(00\d{3})\.gguf")


def model_file(names: Iterable[str], where: object) -> str | None:
    """The one among a folder's files that holds, or lists, a whole model's weights."""
    names = list(names)
    if peft_names.SETTINGS in names:
        names = [name for name in names if not _TRAINERS_COPY.match(name)]
    names = [name for name in names if not _NOT_A_MODEL.search(name)]
    for pattern in MODEL_FILES:
        one_part_each = {gguf_parts(name)[0]: name for name in fnmatch.filter(names, pattern)}
        matches = sorted(first if first in names else name for first, name in one_part_each.items())
        refuse_known(where, "file", matches)
        if any(re.search(r"-\d+-of-\d+\.(safetensors|bin)$", name) for name in matches):
            raise GemmaJaxError(
                f"{where} holds shards ({first_few(matches)}) but not the .index.json that lists "
                "them. Download or copy it too."
            )
        if len(matches) > 1:
            raise GemmaJaxError(
                f"{where} holds several models ({first_few(matches)}). "
                f"Name one: {where}/{matches[0]}"
            )
        if matches:
            return matches[0]
    return None


def no_weights(where: object, names: Iterable[str], inner: list[str]) -> GemmaJaxError:
    """For a folder with no `model_file`. `inner` are the folders in it that hold a model."""
    problem = f"{where} holds no model weights (safetensors, PyTorch, GGUF or Orbax)."
    if inner:
        return GemmaJaxError(f"{problem} Name one of these: {first_few(inner)}.")
    names = list(names)
    refuse_known(where, "file", names)
    if any(name in peft_names.WEIGHT_FILES for name in names):
        return GemmaJaxError(f"{problem} It has an adapter's, but no {peft_names.SETTINGS}.")
    return GemmaJaxError(f"{problem} Download them again.")


def refuse_stopped_run(path: Path) -> None:
    """For a local folder that `finetune` has written no result to yet, or a checkpoint in one."""
    run = path.absolute()
    if run.name.isdigit() and run.parent.name == "checkpoints":
        run = run.parent.parent
    elif run.name == "checkpoints":
        run = run.parent
    if not os.path.exists(run / "checkpoints" / ".gemma-jax"):  # noqa: PTH110
        return
    if not any((path / name).exists() for name in (*CONFIG_FILES, "model.gguf")):
        raise GemmaJaxError(
            f"{run} holds a training run that was stopped, or is still running, so it has no model "
            "or adapter yet. Run the same finetune again to finish it: it resumes from its last "
            "checkpoint."
        )


def gguf_parts(name: str) -> list[str]:
    """All the files of the split GGUF model that `name` is part of, or else just that name."""
    match = _GGUF_PART.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def shard_names(index: Path) -> list[str]:
    with parsing(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise GemmaJaxError(f"{index} lists {outside[0]}, which is outside its folder.")
    return names
