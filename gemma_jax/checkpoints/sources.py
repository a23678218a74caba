"""Turn a source's name into local files: a path, the demo, a hub name, gs:// or kaggle://.

From the hub or a bucket, only the files that will be read are downloaded.
"""

import contextlib
import fnmatch
import glob
import os
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from gemma_jax import gcs
from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.files import parsing, read_json
from gemma_jax.checkpoints.hf import sentence_transformers
from gemma_jax.checkpoints.orbax import arrays as orbax
from gemma_jax.checkpoints.peft import config as peft
from gemma_jax.checkpoints.tensor_names import PROCESSOR_FILES, is_tower
from gemma_jax.checkpoints.unsupported import refuse_known
from gemma_jax.config import preset_names
from gemma_jax.errors import GemmaJaxError, Option

Source = str | os.PathLike[str]
Need = Literal["model", "adapter", "tokenizer", "config"]

DEMO = Path(__file__).parent.parent / "demo"
CONFIG_FILES = ("config.json", "gemma_jax.json", peft.SETTINGS)

# A folder's weights are the first of these that it holds.
_MODEL_FILES = (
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
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_FILES_BESIDE_WEIGHTS = (
    *CONFIG_FILES,
    *_TOKENIZER_FILES,
    "generation_config.json",
    "quant*_config.json",
    *sentence_transformers.PATTERNS,
)
_NOT_A_MODEL = re.compile(
    r"^(\.|adapter_|training_args|optimizer|scheduler|scaler|rng_state|recipe_state|value_head)"
    r"|adapters\.safetensors$|mmproj|^imatrix|\.imatrix\.gguf$"
)
_FSDP_COPY = re.compile(r"pytorch_model_fsdp")  # Beside an adapter, it is that adapter again.
_GGUF_PART = re.compile(r"(.+)-\d{5}-of-(00\d{3})\.gguf")
# A model with one of these has files in subfolders too.
_NESTED_MODELS = ("gemma_jax.json", "modules.json", *orbax.MARKERS)

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+?))?/?", re.ASCII)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)(.*)")
_URL = re.compile(r"(\w{2,})://|(gs|s3|kaggle):/")  # A `Path` drops one of the two slashes.

_KAGGLE_NAME = re.compile(
    r"kaggle://?(?P<handle>(?:\w[\w.-]*/){3}\w[\w.-]*(?:/\d+)?)(?:/(?P<inner>.+?))?/?", re.ASCII
)
_KAGGLE_FRAMEWORK = re.compile(r"(flax|jax|pytorch|transformers|gguf|keras)/", re.IGNORECASE)


class Repository:
    """A repository on the Hugging Face hub. When `offline`, its `files` are only the cached ones.

    `path` is the file or folder in it that the user named, or "".
    """

    def __init__(self, name: str, path: str, revision: str | None) -> None:
        self.name, self.path, self._revision = name, path, revision
        self.offline = False
        with self._reporting():
            self.files = self._list_files()
            is_listed = any(f"{file}/".startswith(f"{path}/") for file in self.files)
            if self.offline and path and not is_listed:
                raise FileNotFoundError(f"the hub can't be reached, and {path} isn't cached")

    def fetch(self, paths: Sequence[str]) -> Path:
        """Download the files that aren't cached, and return the snapshot's folder."""
        with self._reporting():
            return self._snapshot(paths)

    def _list_files(self) -> list[str]:
        import huggingface_hub as hub

        try:
            return hub.HfApi().list_repo_files(self.name, revision=self._revision)
        except Exception as unreachable:
            self.offline = True
            try:
                root = self._snapshot([])
            except Exception:
                raise unreachable from unreachable.__cause__
            cached = [file.relative_to(root) for file in root.rglob("*") if file.is_file()]
            if not cached:
                raise
            return [file.as_posix() for file in cached]

    def _snapshot(self, paths: Sequence[str]) -> Path:
        import huggingface_hub as hub
        from tqdm.auto import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        repo, revision = self.name, self._revision
        cached = all(hub.try_to_load_from_cache(repo, path, revision=revision) for path in paths)
        root = hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=list(map(glob.escape, paths)),
            local_files_only=self.offline,
            tqdm_class=Silent if cached else None,
        )
        return Path(root)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client's errors share no base class across its versions.
            problem = self._explain(error)
            if _KAGGLE_FRAMEWORK.match(self.path):
                problem += f" If it is on Kaggle, write kaggle://{self.name}/{self.path}."
            raise GemmaJaxError(problem) from error

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        repo = self.name
        access = (
            f"accept its licence at https://huggingface.co/{repo}, then run `hf auth login` or set "
            "HF_TOKEN to a token that can read it."
        )
        causes = [error, error.__cause__]
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            return f"{repo} is gated. To get access, {access}"
        if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            return f"{repo} has no revision {self._revision!r}. Give a branch, a tag or a commit."
        if any(_http_status(cause) in (401, 403, 404) for cause in causes):
            return (
                f"{repo} is not a local path, and the hub has no such model that you may read. "
                f"Check the name. If it is private or gated, {access}"
            )
        return (
            f"{repo} is not a local path, and downloading it failed ({error}). Check the "
            "connection, the free disk space and HF_HUB_OFFLINE."
        )


Remote = Repository | gcs.Bucket


def local_path(source: Source, revision: str | None = None, need: Need = "model") -> Path:
    """The source's file or folder on this machine. `need` decides what is downloaded."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise GemmaJaxError(f"Expected a folder, a file, a hub name or 'demo', not {source!r}.")
    text = os.fspath(source)
    if scheme := _scheme(text.removeprefix("hf://")):
        _refuse_revision(text, revision)
        return _download_url(text, scheme, need)
    path = DEMO if source == "demo" else Path(os.path.expanduser(text))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name.)
        _refuse_revision(text, revision)
        return _model_of_run(path)
    hub = _HUB_NAME.fullmatch(text.removeprefix("hf://"))
    if hub and isinstance(source, str) and not os.path.isdir(text.split("/")[0]):  # noqa: PTH112
        return _download(Repository(hub[1], hub[2] or "", revision), need)
    hint = "Give a folder, a file, 'demo', or a hub name such as google/gemma-2-2b-it."
    if text in preset_names():
        hint = f"It is a preset, which has no weights. {hint}"
    elif hub:
        hint = f"If it is a hub name, write hf://{text}."
    raise GemmaJaxError(f"There is no file or folder {text}. {hint}")


def fetch_towers(name: str, weights: Path) -> None:
    """Download what only an export of a multimodal model needs: its towers and processor.

    `name` is the source's `lasting_name`, and `weights` the local file or index that was opened.
    """
    shards = shard_names(weights, "towers") if weights.name.endswith(".index.json") else []
    remote: Remote
    if gcs.is_url(name):
        remote = _listed_bucket(name)
    elif _HUB_NAME.fullmatch(name) and (cached := _IN_HUB_CACHE.search(weights.as_posix())):
        owner, model, commit, path = cached.groups()
        remote = Repository(f"{owner}/{model}", path.lstrip("/"), commit)
    else:
        return  # It is local, or from Kaggle, which gives all of a model's files at once.
    folder, _ = _folder_and_file(remote)
    files = _files_in(remote, folder)
    processor = _matching(files, PROCESSOR_FILES)
    is_offline = isinstance(remote, Repository) and remote.offline
    if is_offline and not (processor and set(shards) <= set(files)):
        raise GemmaJaxError(
            f"The hub can't be reached, and the towers and processor of {name} aren't cached."
        )
    remote.fetch([posixpath.join(folder, file) for file in (*shards, *processor)])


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
        return f"hf://{cached[1]}/{cached[2]}{cached[4]}"
    return path if path.startswith("hf://") else path.rpartition("/")[2]


def refuse_url(output: str) -> None:
    if scheme := _scheme(output):
        tool = " with `gcloud storage cp -r`, or mount the bucket" if scheme == "gs" else ""
        raise GemmaJaxError(
            f"{scheme}:// paths such as {output} can't be written to. Write to a local folder and "
            f"copy it{tool}."
        )


def model_file(names: Iterable[str], where: object) -> str | None:
    """The one among a folder's files that holds, or lists, a whole model's weights."""
    names = list(names)
    if peft.SETTINGS in names:
        names = [name for name in names if not _FSDP_COPY.match(name)]
    names = [name for name in names if not _NOT_A_MODEL.search(name)]
    for pattern in _MODEL_FILES:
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
    """The error for a folder with no `model_file`. `inner` are its subfolders that hold a model."""
    problem = f"{where} holds no model weights (safetensors, PyTorch, GGUF or Orbax)."
    if inner:
        return GemmaJaxError(f"{problem} Name one of these: {first_few(inner)}.")
    names = list(names)
    refuse_known(where, "file", names)
    if any(name in peft.WEIGHT_FILES for name in names):
        return GemmaJaxError(f"{problem} It has an adapter's, but no {peft.SETTINGS}.")
    return GemmaJaxError(f"{problem} Download them again.")


def gguf_parts(name: str) -> list[str]:
    """All the files of the split GGUF model that `name` is part of, or else just that name."""
    match = _GGUF_PART.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def shard_names(index: Path, part: Literal["all", "text", "towers"] = "all") -> list[str]:
    """The shards that hold any tensor of that part of the model."""
    with parsing(index):
        shards = read_json(index)["weight_map"]
        if outside := [name for name in shards.values() if Path(name).name != name]:
            raise GemmaJaxError(f"{index} lists {outside[0]}, which is outside its folder.")
        if part != "all":
            want_towers = part == "towers"
            shards = {key: name for key, name in shards.items() if is_tower(key) == want_towers}
        return sorted(set(shards.values()))


def _scheme(text: str) -> str | None:
    match = _URL.match(text)
    return (match[1] or match[2]) if match else None


def _refuse_revision(text: str, revision: str | None) -> None:
    if revision is not None:
        where = "isn't one" if _scheme(text) else "is on this machine"
        raise GemmaJaxError(Option("revision"), f" is for hub names, but {text} {where}.")


def _model_of_run(path: Path) -> Path:
    """For an unfinished `finetune` run or one of its checkpoints, the latest model that it saved.

    Any other path is returned as it is.
    """
    run, steps = path.absolute(), "*"
    if run.name.isdigit() and run.parent.name == "checkpoints":
        run, steps = run.parent.parent, run.name
    elif run.name == "checkpoints":
        run = run.parent
    is_run = os.path.exists(run / "checkpoints" / ".gemma-jax")  # noqa: PTH110
    if not is_run or any((path / name).exists() for name in (*CONFIG_FILES, "model.gguf")):
        return path
    models = [
        model
        for model in run.glob(f"checkpoints/{steps}/model")
        if model.parent.name.isdigit() and any((model / name).exists() for name in CONFIG_FILES)
    ]
    if not models:
        raise GemmaJaxError(
            f"{run} holds a training run that was stopped, or is still running, so it has no model "
            "or adapter yet. Run the same finetune again to finish it: it resumes from its last "
            "checkpoint."
        )
    return max(models, key=lambda model: int(model.parent.name))


def _download_url(url: str, scheme: str, need: Need) -> Path:
    if scheme == "gs":
        return _download(_listed_bucket(url), need)
    if scheme == "kaggle":
        return _kaggle_path(url, config_only=need == "config")
    raise GemmaJaxError(
        f"{scheme}:// paths such as {url} aren't supported. Use a local copy, a hub name, gs:// or "
        "kaggle://."
    )


def _listed_bucket(url: str) -> gcs.Bucket:
    """A bucket can hold millions of objects, so only those around the source are listed."""
    bucket = gcs.Bucket(url)
    is_file = bucket.names_a_file()
    folder = posixpath.dirname(bucket.path) if is_file else bucket.path
    bucket.list_folder(folder, recursive=not is_file)
    names = set(_files_in(bucket, folder))
    if is_file and names.intersection(_NESTED_MODELS):
        bucket.list_folder(folder, recursive=True)
    if folder and names.intersection(orbax.MARKERS):  # Its tokenizer is one level up.
        bucket.list_folder(posixpath.dirname(folder), recursive=False)
    return bucket


def _download(remote: Remote, need: Need) -> Path:
    folder, named = _folder_and_file(remote)
    where = f"{remote.name}/{folder}".rstrip("/")
    files = _files_in(remote, folder)
    if not files:
        raise GemmaJaxError(f"{remote.name} has no {remote.path or 'files'}.")
    wanted = _wanted(files, named, need, where)
    paths = [posixpath.join(folder, name) for name in wanted]
    if folder and set(wanted).intersection(orbax.MARKERS):
        parent = posixpath.dirname(folder)
        tokenizer = _matching(_files_in(remote, parent), _TOKENIZER_FILES)
        paths += [posixpath.join(parent, name) for name in tokenizer]
    local = remote.fetch(paths) / folder
    for index in fnmatch.filter(wanted, "*.index.json"):
        shards = shard_names(local / index, "text")
        remote.fetch([posixpath.join(folder, shard) for shard in shards])
    return local / named if named in wanted else local


def _wanted(files: list[str], named: str, need: Need, where: str) -> list[str]:
    """Which of a folder's files to fetch. `named` is the one that the user named, or ""."""
    if need == "config":
        configs = _matching(files, CONFIG_FILES)
        if named.endswith(".json"):
            return [*configs, named]
        if not configs:
            raise GemmaJaxError(f"{where} has no config.json. Name a preset, or download it first.")
        return configs
    parts = [part for part in (named, *gguf_parts(named)) if part in files]
    if need == "tokenizer":
        return _matching(files, _TOKENIZER_FILES) + parts
    small = _matching(files, _FILES_BESIDE_WEIGHTS)
    if peft.SETTINGS in files:
        small += _matching(files, [peft.TRAINING_RECORD])
    if named and named not in (*CONFIG_FILES, orbax.METADATA):
        return small + parts
    return small + _weight_files(files, need, where)


def _weight_files(files: list[str], need: Need, where: str) -> list[str]:
    top = [name for name in files if "/" not in name]
    if "gemma_jax.json" in top:
        return [name for name in files if name.startswith("params/")]
    if _matching(top, orbax.MARKERS):
        return files
    adapter = [name for name in peft.WEIGHT_FILES if name in top][:1]
    adapter_alone = peft.SETTINGS in top and "config.json" not in top
    if need == "model" and not adapter_alone and (name := model_file(top, where)):
        return [part for part in gguf_parts(name) if part in top] + adapter
    if peft.SETTINGS in top:
        return adapter

    markers = (*CONFIG_FILES, orbax.METADATA, "*.gguf")
    models = [name for name in files if _matching([posixpath.basename(name)], markers)]
    folders = sorted({posixpath.dirname(name) for name in models} - {""})
    if len(folders) == 1 and _matching(models, [f"*/{orbax.METADATA}"]):
        return [name for name in files if name.startswith(f"{folders[0]}/")]
    if need == "model" or folders:
        inner = [f"{where}/{folder}" for folder in folders]
        raise no_weights(where, map(posixpath.basename, files), inner)
    refuse_known(where, "file", top)
    raise GemmaJaxError(
        f"{where} has no {peft.SETTINGS}, so it isn't a PEFT adapter. Name the one that it "
        "was made from or, if it is a whole model, name it as the source."
    )


def _folder_and_file(remote: Remote) -> tuple[str, str]:
    """The file is "" if the user named a folder."""
    return posixpath.split(remote.path) if remote.path in remote.files else (remote.path, "")


def _files_in(remote: Remote, folder: str) -> list[str]:
    """The paths of all files below a folder, relative to it."""
    prefix = f"{folder}/" if folder else ""
    return [path.removeprefix(prefix) for path in remote.files if path.startswith(prefix)]


def _matching(paths: Sequence[str], patterns: Iterable[str]) -> list[str]:
    """As in a shell, a * doesn't match a slash."""
    return [
        path
        for pattern in patterns
        for path in fnmatch.filter(paths, pattern)
        if path.count("/") == pattern.count("/")
    ]


def _kaggle_path(name: str, config_only: bool) -> Path:
    """Download kaggle://OWNER/MODEL/FRAMEWORK/VARIATION[/VERSION][/PATH].

    kagglehub can't list a model's files, so all are fetched unless one is known to be enough.
    """
    match = _KAGGLE_NAME.fullmatch(name)
    if not match or ".." in name.split("/"):
        raise GemmaJaxError(
            f"{name} should be kaggle://OWNER/MODEL/FRAMEWORK/VARIATION, with /VERSION if wanted, "
            "such as kaggle://google/gemma-2/flax/gemma2-2b-it."
        )
    handle, inner = match["handle"], match["inner"] or ""
    if config_only and not inner.endswith(".json"):
        return _kaggle_download(handle, f"{inner}/config.json".lstrip("/"))
    if config_only or (inner.endswith(".gguf") and "-of-" not in inner):
        return _kaggle_download(handle, inner)
    path = _kaggle_download(handle) / inner
    if not path.exists():
        raise GemmaJaxError(f"kaggle://{handle} has no {inner}. Check the name.")
    return path


def _kaggle_download(handle: str, file: str | None = None) -> Path:
    name = f"kaggle://{handle}"
    try:
        # It logs to standard output, which carries a command's results.
        with contextlib.redirect_stdout(sys.stderr):
            import kagglehub

            return Path(kagglehub.model_download(handle, path=file))
    except ImportError as error:
        raise GemmaJaxError(f"{name} needs kagglehub: pip install 'gemma-jax[kaggle]'.") from error
    except Exception as error:  # Its errors share no base class.
        status = _http_status(error)
        if status in (401, 403):
            problem = (
                f"Kaggle denies access to {name}. Check the name, accept its licence at "
                f"https://www.kaggle.com/models/{handle}, and set KAGGLE_API_TOKEN."
            )
        elif status == 404 and file:
            problem = (
                f"Kaggle has no {name}/{file}. Check the name, or use a preset for its config."
            )
        elif status == 404:
            problem = f"Kaggle has no model {name}. Check its framework, variation and version."
        else:
            problem = (
                f"Downloading {name} failed ({error!s:.300}). Check the name, the connection and "
                "the free disk space."
            )
        raise GemmaJaxError(problem) from error


def _http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
