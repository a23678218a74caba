"""From what the user typed to a file or folder on this machine."""

import os
import re
from pathlib import Path

from gemma_jax.checkpoints.hub import download
from gemma_jax.checkpoints.layout import refuse_stopped_run
from gemma_jax.config import preset_names
from gemma_jax.errors import GemmaJaxError, Option

Source = str | os.PathLike[str]

DEMO = Path(__file__).parent.parent / "demo"

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+?))?/?", re.ASCII)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+(.*)")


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
