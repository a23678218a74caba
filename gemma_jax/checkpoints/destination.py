"""Where a checkpoint may be written, what it may replace there, and its staging folder."""

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.atomic import (
    finish_killed_save,
    replace_entries,
    replace_file,
    sole_writer,
)
from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.files import read_json
from gemma_jax.checkpoints.hf import sentence_transformers
from gemma_jax.checkpoints.orbax.native import MANIFEST
from gemma_jax.checkpoints.sources import Source, refuse_url
from gemma_jax.checkpoints.tensor_names import PROCESSOR_FILES
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.text.tokenizer import FILE_NAMES

_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_HF_CONFIGS = ("config.json", "generation_config.json", *PROCESSOR_FILES)
_BESIDE = (*FILE_NAMES, *sentence_transformers.ENTRIES)
# All that a writer makes. A folder loads only once it has one of the first three.
_WRITTEN = (
    MANIFEST,
    _INDEX,
    _WEIGHTS,
    "model-*-of-*.safetensors",
    "params",
    *_HF_CONFIGS,
    *_BESIDE,
)


@dataclass(frozen=True)
class Destination:
    path: Path
    overwrite: bool
    is_file: bool

    @classmethod
    def checked(cls, given: Source, overwrite: bool, is_file: bool) -> "Destination":
        with writing(given):
            destination = cls(output_path(given, "a folder or a GGUF file"), overwrite, is_file)
            finish_killed_save(destination.path)
            destination.check()
        return destination

    def check(self) -> None:
        """Refuse if writing here would cost anything but a checkpoint that was given up."""
        if self.is_file:
            self._check_file()
        else:
            self._check_folder()

    def check_apart_from(self, sources: Iterable[Path]) -> None:
        for source in sources:
            folder = (source if source.is_dir() else source.parent).resolve()
            is_source = self.path in (folder, source.resolve())
            if is_source or folder.is_relative_to(self.path / "params"):
                raise GemmaJaxError(
                    f"{self.path} holds what is being converted. Choose another output."
                )

    def _check_file(self) -> None:
        path = self.path
        if not path.exists():
            return
        if not path.is_file():
            raise GemmaJaxError(f"{path} is no file. Name the file, such as {path}/model.gguf.")
        with path.open("rb") as file:
            start = file.read(4)
        if start not in (b"GGUF", b""):
            raise GemmaJaxError(
                f"{path} already exists, and isn't a GGUF file. Only a checkpoint is ever "
                "replaced. Choose another name."
            )
        if not self.overwrite:
            raise already_exists(path, "name", "it")

    def _check_folder(self) -> None:
        path = self.path
        if path.is_file():
            raise GemmaJaxError(f"{path} is a file, but a checkpoint is a folder. Choose another.")
        if all(entry.suffix == ".partial" for entry in path.glob("*")):
            return
        replaceable = _checkpoint_entries(path)
        if others := [name for name in _written_entries(path) if name not in replaceable]:
            raise GemmaJaxError(
                f"{path} already exists, and holds {first_few(others)} with no checkpoint that "
                "they are part of. Only a checkpoint is ever replaced. Choose another folder, or "
                "move them."
            )
        if not self.overwrite:
            raise already_exists(path, "folder", "the checkpoint in it")


def output_path(given: Source, kind: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise GemmaJaxError(f"Expected the path of {kind} to write, not {given!r}.")
    refuse_url(os.fspath(given))
    return Path(given).expanduser().resolve()


def already_exists(path: Path, noun: str, contents: str) -> GemmaJaxError:
    advice = f"{path} already exists. Choose another {noun}, or pass "
    return GemmaJaxError(advice, Option("overwrite", True), f" to replace {contents}.")


def _written_entries(folder: Path) -> list[str]:
    """The entries with a name that a writer uses. What makes the folder load comes first."""
    names = sorted(entry.name for entry in folder.iterdir())
    return [name for pattern in _WRITTEN for name in fnmatch.filter(names, pattern)]


def _checkpoint_entries(folder: Path) -> set[str]:
    """The names that belong to the checkpoint in `folder`, going by what its own files say."""
    names: set[str] = set()
    manifest = _fields(folder / MANIFEST)
    if "format_version" in manifest:
        names |= {MANIFEST, *_BESIDE}
        if _holds_only(folder / "params", manifest.get("arrays")):
            names.add("params")
    has_weights = any(folder.glob("*model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if has_weights and "model_type" in _fields(folder / "config.json"):
        names |= {_INDEX, _WEIGHTS, *_HF_CONFIGS, *_BESIDE}
        shards = _fields(folder / _INDEX).get("weight_map")
        if isinstance(shards, dict):
            names.update(map(str, shards.values()))
    return names


def _holds_only(params: Path, arrays: object) -> bool:
    if not isinstance(arrays, list) or not params.is_dir():
        return False
    known = {*map(str, arrays), "_METADATA", "_CHECKPOINT_METADATA", ".DS_Store"}
    return all(entry.name in known for entry in params.iterdir())


def _fields(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except GemmaJaxError:
        return {}


@contextlib.contextmanager
def writing(path: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GemmaJaxError(
            f"Can't write {path}: {error.strerror or error}. Nothing was changed. Free some "
            "space, or choose another folder."
        ) from error


@contextlib.contextmanager
def staged(destination: Destination, size: int) -> Iterator[Path]:
    """A hidden folder for `size` bytes: the destination's entries, or one file with its name."""
    path = destination.path
    with writing(path), sole_writer(path) as staging:
        destination.check()
        if 0 < (free := shutil.disk_usage(staging).free) < size:
            raise OSError(f"it needs {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free")
        yield staging
        destination.check()  # Writing takes minutes, and the lock holds back only our own runs.
        if destination.is_file:
            replace_file(staging / path.name, path)
        else:
            old = _written_entries(path) if path.is_dir() else []
            replace_entries(path, staging, old, _written_entries(staging)[::-1])
