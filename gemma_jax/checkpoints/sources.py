"""From what the user typed to files on this machine: a path, the demo or a name on the hub."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.files import parsing, read_json
from gemma_jax.checkpoints.hf import sentence_transformers
from gemma_jax.checkpoints.peft import config as peft_names
from gemma_jax.checkpoints.peft.config import TRAINING_RECORD
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.config import preset_names
from gemma_jax.errors import GemmaJaxError, Option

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

_SMALL_FILES = {"config": CONFIG_FILES, "tokenizer": TOKENIZER_FILES}

Source = str | os.PathLike[str]

DEMO = Path(__file__).parent.parent / "demo"

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+?))?/?", re.ASCII)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+(.*)")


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
            shards = [prefix + name for name in shard_names(path / index)]
            _fetch(repo, shards, revision, offline)
        return path / named if named in wanted else path
    except GemmaJaxError:
        raise
    except Exception as error:  # The client's errors share no base class across its versions.
        raise GemmaJaxError(_hub_problem(repo, revision, error)) from error


def _wanted(below: list[str], named: str, need: str, where: str) -> list[str]:
    """Those to fetch, of all the files `below` a folder."""
    here = [name for name in below if "/" not in name]
    patterns = _SMALL_FILES.get(need, FILES_BESIDE_WEIGHTS)
    small = [name for pattern in patterns for name in fnmatch.filter(here, pattern)]
    if need == "config" and not named.endswith(".json"):
        if not small:
            raise GemmaJaxError(f"{where} has no config.json. Name a preset, or download it first.")
        return small
    if need in ("model", "adapter"):
        small += [
            name for each in sentence_transformers.PATTERNS for name in fnmatch.filter(below, each)
        ]
        if peft_names.SETTINGS in here and TRAINING_RECORD in here:
            small.append(TRAINING_RECORD)
    if named:
        return [*small, named, *(part for part in gguf_parts(named) if part in here)]
    return small if need == "tokenizer" else small + _weight_names(below, here, need, where)


def _weight_names(below: list[str], here: list[str], need: str, where: str) -> list[str]:
    if "gemma_jax.json" in here:
        return [name for name in below if name.startswith("params/")]
    adapter = [name for name in peft_names.WEIGHT_FILES if name in here][:1]
    adapter_alone = peft_names.SETTINGS in here and "config.json" not in here
    if need == "model" and not adapter_alone and (name := model_file(here, where)):
        return [part for part in gguf_parts(name) if part in here] + adapter
    if peft_names.SETTINGS in here:
        return adapter
    marks = [name for name in below if Path(name).name in CONFIG_FILES or ".gguf" in name]
    inner = sorted({f"{where}/{name.rpartition('/')[0]}" for name in marks if "/" in name})
    if need == "model" or inner:
        raise no_weights(where, [Path(name).name for name in below], inner)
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


def local_path(source: Source, revision: str | None = None, need: str = "model") -> Path:
    """A local file or folder. From the hub, `need` is "model", "adapter", "tokenizer" or "config".

    A hub name may go on to name a file or a folder in the repository.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise GemmaJaxError(f"Expected a folder, a file, a hub name or 'demo', not {source!r}.")
    text = os.fspath(source)
    refuse_url(text.removeprefix("hf://"))
    path = DEMO if source == "demo" else Path(os.path.expanduser(text))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name.)
        if revision is not None:
            raise GemmaJaxError(
                Option("revision"), f" is for hub names, but {text} is on this machine."
            )
        refuse_stopped_run(path)
        return path
    hub = _HUB_NAME.fullmatch(text.removeprefix("hf://"))
    if hub and isinstance(source, str) and not os.path.isdir(text.split("/")[0]):  # noqa: PTH112
        return download(hub[1], hub[2] or "", revision, need)
    hint = "Give a folder, a file, 'demo', or a hub name such as google/gemma-2-2b-it."
    if text in preset_names():
        hint = f"It is a preset, which has no weights. {hint}"
    elif hub:
        hint = f"If it is a hub name, write hf://{text}."
    raise GemmaJaxError(f"There is no file or folder {text}. {hint}")


def lasting_name(source: Source) -> str:
    """A name that finds the same files from any working folder."""
    text = os.fspath(source)
    path = os.path.expanduser(text)  # noqa: PTH111
    if source != "demo" and os.path.exists(path):  # noqa: PTH110
        return str(Path(path).absolute())
    return text.removeprefix("hf://")


def public_name(path: str) -> str:
    """For files that may be shared: a hub name, with hf://, or else only the folder's own name."""
    path = path.replace("\\", "/").rstrip("/")
    if cached := _IN_HUB_CACHE.search(path):
        return f"hf://{cached[1]}/{cached[2]}{cached[3]}"
    return path if path.startswith("hf://") else path.rpartition("/")[2]


def refuse_url(text: str) -> None:
    if scheme := re.match(r"(\w{2,})://|(gs|s3):/", text):
        name = scheme[1] or scheme[2]
        tool = " (`gcloud storage cp -r`), or mount the bucket with gcsfuse" if name == "gs" else ""
        raise GemmaJaxError(
            f"{name}:// paths such as {text} aren't supported. Use a local copy{tool}."
        )
