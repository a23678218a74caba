"""Google Cloud Storage, through gcsfs: `gs://` files are copied to a local cache and read there.

The cache mirrors each bucket. A copy has its object's modification time, so a listing shows which
copies are out of date.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gemma_jax.errors import GemmaJaxError
from gemma_jax.progress import progress_bar

_URL = re.compile(r"gs://?([^/]*)/?(.*?)/*", re.DOTALL)  # A `Path` drops one of the two slashes.


def is_url(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).startswith("gs:/")


def local_file(url: str | os.PathLike[str]) -> Path:
    """An up-to-date copy of one object."""
    bucket = Bucket(url)
    if not bucket.names_a_file():
        raise GemmaJaxError(f"{bucket.url} is a folder. Name a file in it.")
    return bucket.fetch([bucket.path]) / bucket.path


class Bucket:
    """The bucket of a URL. `path` is the rest of that URL, and all paths are from the top."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        match = _URL.fullmatch(os.fspath(url))
        self._bucket, self.path = match.groups() if match else ("", "")
        self.name = f"gs://{self._bucket}"
        self.url = f"{self.name}/{self.path}".removesuffix("/")
        if not _is_plain(self.url.removeprefix("gs://")):
            raise GemmaJaxError(
                f"{url} should look like gs://bucket/folder, with no . or .. in it."
            )
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._cache = home / "gemma-jax-downloads"
        self._mirror = self._cache / "gs" / self._bucket
        self._objects: dict[str, Mapping[str, Any]] = {}
        with self._reporting():
            import fsspec

            self._fs = fsspec.filesystem("gs", use_listings_cache=False)

    @property
    def files(self) -> list[str]:
        """Those that have been listed so far."""
        return list(self._objects)

    def names_a_file(self) -> bool:
        with self._reporting():
            self._add([self._fs.info(self.url)])
        return self.path in self._objects

    def list_folder(self, folder: str, recursive: bool) -> None:
        """Add its files to `files`, and delete the copies of any that have changed or gone."""
        url = f"{self.name}/{folder}"
        with self._reporting():
            if recursive:
                self._add(list(self._fs.find(url, detail=True).values()))
            else:
                self._add(self._fs.ls(url, detail=True))
            for copy in list((self._mirror / folder).glob("**/*" if recursive else "*")):
                path = copy.relative_to(self._mirror).as_posix()
                if copy.is_file() and not self._is_cached(path):
                    copy.unlink(missing_ok=True)

    def fetch(self, paths: Sequence[str]) -> Path:
        """Download the files that aren't cached, and return the bucket's local folder."""
        missing = [path for path in dict.fromkeys(paths) if not self._is_cached(path)]
        if absent := [path for path in missing if path not in self._objects]:
            raise GemmaJaxError(f"{self.name}/{absent[0]} is missing. Upload it again.")
        total = sum(self._objects[path]["size"] for path in missing)
        bar = progress_bar(
            total=total, shown=bool(missing), unit="B", description="Downloading", unit_scale=True
        )
        with bar:
            for path in missing:
                with self._reporting(path):
                    self._download(path)
                bar.update(self._objects[path]["size"])
        return self._mirror

    def _download(self, path: str) -> None:
        import filelock

        url, copy = f"{self.name}/{path}", self._mirror / path
        self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # A bucket may be private.
        # The same name each time, so that a killed download's remains are overwritten.
        partial = self._cache / "partial" / hashlib.sha256(url.encode()).hexdigest()
        partial.parent.mkdir(exist_ok=True)
        with filelock.FileLock(partial.with_suffix(".lock")):
            if self._is_cached(path):  # Another process fetched it meanwhile.
                return
            try:
                self._fs.get_file(url, str(partial))
                os.utime(partial, ns=(self._modified_ns(path),) * 2)
                copy.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(copy)
            finally:
                partial.unlink(missing_ok=True)

    def _add(self, entries: Sequence[Mapping[str, Any]]) -> None:
        for entry in entries:
            path = entry["name"].partition("/")[2]
            # Any text can name an object: a folder's placeholder ends in a slash.
            if entry["type"] == "file" and _is_plain(path):
                self._objects[path] = entry

    def _is_cached(self, path: str) -> bool:
        copy = self._mirror / path
        if path not in self._objects or not copy.is_file():
            return False
        return copy.stat().st_mtime_ns == self._modified_ns(path)

    def _modified_ns(self, path: str) -> int:
        milliseconds = round(self._objects[path]["mtime"].timestamp() * 1000)
        return milliseconds * 1_000_000

    @contextlib.contextmanager
    def _reporting(self, path: str | None = None) -> Iterator[None]:
        url = f"{self.name}/{path}" if path else self.url
        try:
            yield
        except ImportError as error:
            raise GemmaJaxError(
                f"Reading {url} needs gcsfs: pip install 'gemma-jax[gcs]'."
            ) from error
        except FileNotFoundError as error:
            raise GemmaJaxError(f"There is no file or folder {url}. Check the name.") from error
        except Exception as error:  # gcsfs raises those of three libraries, with no common base.
            raise GemmaJaxError(
                f"Can't download {url} ({str(error) or repr(error):.300}). Check the connection, "
                f"the free space in {self._cache}, and your access: `gcloud auth "
                "application-default login` sets up credentials."
            ) from error


def _is_plain(path: str) -> bool:
    """Whether it stays inside the folder that it is joined to."""
    return all(part not in ("", ".", "..") for part in re.split(r"[/\\]", path))
