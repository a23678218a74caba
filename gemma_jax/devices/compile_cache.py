"""Keeps compiled programs on disk, so that a second process compiles nothing.

JAX's persistent cache makes the keys and serialises the programs, and `_Store` keeps the files.
JAX's own store writes in place, so another process can read half an entry. It never replaces a
damaged entry, warns at each use of one, and fails to bound a folder that was filled with no bound.
"""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from jax._src import compilation_cache as jax_cache  # JAX has no public way to set the store.
from jax._src.compilation_cache_interface import CacheInterface

from gemma_jax.errors import warn

MAX_BYTES = 4 << 30
_MIN_FREE_BYTES = 1 << 30  # With less than this, the disk is left to the user's own files.
_BYTES_PER_TRIM = 64 << 20  # A trim lists the whole folder, so it makes room for many entries.

_OUR_VARIABLE, _JAX_VARIABLE = "GEMMA_JAX_CACHE", "JAX_COMPILATION_CACHE_DIR"
_FOLDER = "jax_compilation_cache_dir"
_SETTINGS = {
    "jax_persistent_cache_min_compile_time_secs": 0,  # Most of our programs take under a second.
    "jax_persistent_cache_enable_xla_caches": "none",  # XLA's own files would be outside the bound.
}

_our_folder: str | None = None  # The last that we chose, even if it proved unusable.
_replaced: dict[str, object] = {}  # The earlier values of the settings, while ours are in force.


def folder() -> str:
    """Where the command keeps programs, or "" for nowhere."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    default = os.environ.get(_JAX_VARIABLE) or f"{home}/gemma-jax"
    path = os.environ.get(_OUR_VARIABLE, default)
    if not _is_local(path):
        return path
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (It never raises.)


def enable() -> None:
    """For `load`: turn the cache on for the rest of the process, unless the user has set JAX's."""
    is_users = os.environ.get(_JAX_VARIABLE) or _configured_folder() not in ("", _our_folder)
    if not is_users and jax.config.values["jax_enable_compilation_cache"]:
        # A read-only home is common in containers, and no reason to warn a program.
        _use(folder(), warns=_OUR_VARIABLE in os.environ)


@contextlib.contextmanager
def for_command() -> Iterator[None]:
    """The command has the process to itself, so it keeps every program in JAX's own cache too."""
    before = _configured_folder() if not _replaced else ""
    _restore()
    jax.config.update(_FOLDER, None)
    _use(folder(), warns=True)
    try:
        yield
    finally:
        _restore()
        jax.config.update(_FOLDER, before or None)


def _use(path: str, warns: bool) -> None:
    global _our_folder
    if path == _our_folder:
        return
    _restore()
    _our_folder = path
    # Only process 0 keeps programs, so in a second run its peers compile without it. GPUs would
    # wait for its share of the autotuning, and in JAX 0.12 CPUs hang too.
    would_hang = jax.distributed.is_initialized() and jax.default_backend() != "tpu"
    if not path or would_hang or not _is_writable(path, warns):
        return
    for name, value in (_SETTINGS | {_FOLDER: path}).items():
        _replaced[name] = jax.config.values[name]
        jax.config.update(name, value)
    # JAX's own folder holds the programs of other projects too, and has its own bound.
    is_jaxs = os.environ.get(_JAX_VARIABLE) and _OUR_VARIABLE not in os.environ
    if _is_local(path) and not is_jaxs:
        jax_cache._cache = _Store(Path(path))


def _restore() -> None:
    """Undo `_use`, but keep any setting that the user has changed since."""
    global _our_folder
    ours = _SETTINGS | {_FOLDER: _our_folder}
    for name, value in _replaced.copy().items():
        if jax.config.values[name] == ours[name]:
            jax.config.update(name, value)
    _replaced.clear()
    _our_folder = None
    jax_cache.reset_cache()


def _give_way_to_user(event: str, value: float, **details: str | int) -> None:
    """JAX reads the folder's name only once, so it would ignore one that is set after `load`."""
    if _replaced and _configured_folder() != _our_folder:
        _restore()


jax.monitoring.register_scalar_listener(_give_way_to_user)  # JAX calls it before it compiles.


def _configured_folder() -> str:
    return str(jax.config.values[_FOLDER] or "")


def _is_local(path: str) -> bool:
    return bool(path) and "://" not in path  # JAX can keep programs in a bucket too.


def _is_writable(path: str, warns: bool) -> bool:
    try:
        if _is_local(path):
            Path(path).mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        if warns and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            warn(
                f"Compiled programs can't be kept in {path} ({error.strerror}). "
                f"Set {_OUR_VARIABLE} to another folder."
            )
        return False
    return True


class _Store(CacheInterface):
    """A folder of entries in JAX's format. A failure is only a miss, so processes need no lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._room = 0  # Bytes that may be written before the next trim.
        with contextlib.suppress(OSError):
            self._trim(0)

    def get(self, key: str) -> bytes | None:
        entry = self._path / f"{key}-cache"
        try:
            value = entry.read_bytes()
            jax_cache.decompress_executable(value)
            entry.touch()  # Many disks don't record reads.
        except Exception:  # It is absent or damaged. Each compressor has its own class of error.
            return None
        return value

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It is safe to delete.
            if len(value) > self._room:
                self._trim(len(value) + _BYTES_PER_TRIM)
            if len(value) <= self._room:
                self._room -= len(value)
                self._write(self._path / f"{key}-cache", value)

    def _write(self, entry: Path, value: bytes) -> None:
        # With an entry's suffix, so that a trim deletes what a killed process leaves.
        partial = self._path / f"partial-{secrets.token_hex(8)}-cache"
        try:
            partial.write_bytes(value)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)

    def _trim(self, wanted: int) -> None:
        """Delete the least recently used entries, until `wanted` more bytes would fit."""
        stats = {}
        for entry in self._path.glob("*-cache"):
            with contextlib.suppress(FileNotFoundError):  # Another process has deleted it.
                if entry.is_file():
                    stats[entry] = entry.stat()
        size = sum(stat.st_size for stat in stats.values())
        limit = min(MAX_BYTES, size + shutil.disk_usage(self._path).free - _MIN_FREE_BYTES)
        for entry in sorted(stats, key=lambda entry: stats[entry].st_mtime):
            if size + wanted <= limit:
                break
            entry.unlink(missing_ok=True)
            size -= stats[entry].st_size
        self._room = min(wanted, limit - size)
