"""The Hugging Face hub: only the files that will be read, from the cache if it can't be reached."""

import fnmatch
import glob
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints import layout
from gemma_jax.checkpoints.formats import sentence_files
from gemma_jax.checkpoints.peft import names as peft_names
from gemma_jax.checkpoints.peft.precision import TRAINING_RECORD
from gemma_jax.checkpoints.signs import refuse_known
from gemma_jax.errors import GemmaJaxError

_SMALL_FILES = {"config": layout.CONFIG_FILES, "tokenizer": layout.TOKENIZER_FILES}


def download(repo: str, inner: str, revision: str | None, need: str) -> Path:
    """`inner` is a file or folder in the repository, or "". `need` is as for `local_path`."""
    try:
        listed, offline = _list_files(repo, revision)
        folder, named = inner, ""
        if inner in listed:
            folder, _, named = inner.rpartition("/")
        prefix = f"{folder}/" if folder else ""
        below = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
        if not below and offline:
            raise FileNotFoundError(f"the hub can't be reached, and {inner or 'it'} isn't cached")
        if not below:
            raise GemmaJaxError(f"The hub repository {repo} has no {inner or 'files'}.")
        wanted = _wanted(below, named, need, f"{repo}/{folder}".rstrip("/"))
        path = _fetch(repo, [prefix + name for name in wanted], revision, offline) / prefix
        for index in fnmatch.filter(wanted, "*.index.json"):
            shards = [prefix + name for name in layout.shard_names(path / index)]
            _fetch(repo, shards, revision, offline)
        return path / named if named in wanted else path
    except GemmaJaxError:
        raise
    except Exception as error:  # The client's errors share no base class across its versions.
        raise GemmaJaxError(_hub_problem(repo, revision, error)) from error


def _wanted(below: list[str], named: str, need: str, where: str) -> list[str]:
    """Those to fetch, of all the files `below` a folder."""
    here = [name for name in below if "/" not in name]
    patterns = _SMALL_FILES.get(need, layout.FILES_BESIDE_WEIGHTS)
    small = [name for pattern in patterns for name in fnmatch.filter(here, pattern)]
    if need == "config" and not named.endswith(".json"):
        if not small:
            raise GemmaJaxError(f"{where} has no config.json. Name a preset, or download it first.")
        return small
    if need in ("model", "adapter"):
        small += [name for each in sentence_files.PATTERNS for name in fnmatch.filter(below, each)]
        if peft_names.SETTINGS in here and TRAINING_RECORD in here:
            small.append(TRAINING_RECORD)
    if named:
        return [*small, named, *(part for part in layout.gguf_parts(named) if part in here)]
    return small if need == "tokenizer" else small + _weight_names(below, here, need, where)


def _weight_names(below: list[str], here: list[str], need: str, where: str) -> list[str]:
    if "gemma_jax.json" in here:
        return [name for name in below if name.startswith("params/")]
    adapter = [name for name in peft_names.WEIGHT_FILES if name in here][:1]
    adapter_alone = peft_names.SETTINGS in here and "config.json" not in here
    if need == "model" and not adapter_alone and (name := layout.model_file(here, where)):
        return [part for part in layout.gguf_parts(name) if part in here] + adapter
    if peft_names.SETTINGS in here:
        return adapter
    marks = [name for name in below if Path(name).name in layout.CONFIG_FILES or ".gguf" in name]
    inner = sorted({f"{where}/{name.rpartition('/')[0]}" for name in marks if "/" in name})
    if need == "model" or inner:
        raise layout.no_weights(where, [Path(name).name for name in below], inner)
    refuse_known(where, "file", here)
    raise GemmaJaxError(
        f"{where} has no {peft_names.SETTINGS}, so it isn't a PEFT adapter. Name the one that it "
        "was made from or, if it is a whole model, name it as the source."
    )


def _fetch(repo: str, paths: list[str], revision: str | None, offline: bool) -> Path:
    """The snapshot's folder."""
    import huggingface_hub as hub
    from tqdm.auto import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    cached = all(hub.try_to_load_from_cache(repo, path, revision=revision) for path in paths)
    root = hub.snapshot_download(
        repo,
        revision=revision,
        allow_patterns=list(map(glob.escape, paths)),
        local_files_only=offline,
        tqdm_class=Silent if cached else None,
    )
    return Path(root)


def _list_files(repo: str, revision: str | None) -> tuple[list[str], bool]:
    """The repository's files, and whether they are only those in the cache."""
    import huggingface_hub as hub

    try:
        return hub.HfApi().list_repo_files(repo, revision=revision), False
    except Exception as unreachable:
        try:
            root = _fetch(repo, [], revision, offline=True)
        except Exception:
            raise unreachable from unreachable.__cause__
        cached = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        if not cached:
            raise
        return cached, True


def _hub_problem(repo: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    access = (
        f"accept its licence at https://huggingface.co/{repo}, then run `hf auth login` or set "
        "HF_TOKEN to a token that can read it."
    )
    causes = [error, error.__cause__]
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{repo} is gated. To get access, {access}"
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit."
    if statuses & {401, 403, 404}:
        return (
            f"{repo} is not a local path, and the hub has no such model that you may read. Check "
            f"the name. If it is private or gated, {access}"
        )
    return (
        f"{repo} is not a local path, and downloading it failed ({error}). Check the connection, "
        "the free disk space and HF_HUB_OFFLINE."
    )
