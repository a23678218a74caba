"""The clients of the Hugging Face hub and of Kaggle, with their errors turned into ours."""

import contextlib
import glob
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gemma_jax.errors import GemmaJaxError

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


def kaggle_path(name: str, config_only: bool) -> Path:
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
