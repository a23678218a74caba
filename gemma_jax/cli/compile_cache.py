"""Keeps compiled programs on disk, so that a second run compiles nothing."""

import contextlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from gemma_jax.errors import warn

MAX_BYTES = 4 << 30
_MIN_FREE_BYTES = 1 << 30  # With less than this, the disk is left to the user's own files.
_ENTRY_ERROR = re.compile(r"Error \w+ persistent compilation cache entry for '([\w.<>]+)")


def folder() -> str:
    """Where they are kept, or "" for nowhere."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    default = os.environ.get("JAX_COMPILATION_CACHE_DIR") or f"{home}/gemma-jax"
    return os.path.expanduser(os.environ.get("GEMMA_JAX_CACHE", default))  # noqa: PTH111


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    # Only process 0 keeps programs, so in a second run its peers compile without it. GPUs would
    # wait for its share of the autotuning, and in JAX 0.12 CPUs hang too.
    would_hang = jax.distributed.is_initialized() and jax.default_backend() != "tpu"
    path = None if would_hang else _writable(folder())
    settings: dict[str, object] = {
        "jax_compilation_cache_dir": path,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    _apply(settings)
    try:
        with _maintained(Path(path)) if path and _is_ours(path) else contextlib.nullcontext():
            yield
    finally:
        _apply(before)


def _is_ours(path: str) -> bool:
    """JAX's own cache holds the programs of other projects too, and has its own bound."""
    return "://" not in path and (
        "GEMMA_JAX_CACHE" in os.environ or not os.environ.get("JAX_COMPILATION_CACHE_DIR")
    )


def _writable(path: str) -> str | None:
    if not path or "://" in path:  # JAX can keep them in a bucket too.
        return path or None
    try:
        Path(path).mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        warn(
            f"Compiled programs can't be kept in {path} ({error.strerror}). "
            "Set GEMMA_JAX_CACHE to another folder."
        )
        return None
    return path


@contextlib.contextmanager
def _maintained(path: Path) -> Iterator[None]:
    """JAX never replaces an entry that a full disk or a kill cut short; it only warns each time."""
    show = warnings.showwarning

    def drop_damaged(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if damaged := _ENTRY_ERROR.match(str(message)):
            for entry in path.glob(f"{damaged[1]}-*-cache"):
                _delete(entry)
        else:
            show(message, *args, **kwargs)

    _trim(path)  # Now too, since the last run may have been killed.
    warnings.showwarning = drop_damaged
    try:
        yield
    finally:
        warnings.showwarning = show
        _trim(path)


def _trim(path: Path) -> None:
    """Delete the least recently used. JAX's own bound fails on entries written without it."""
    with contextlib.suppress(OSError):  # Another process may be deleting them too.
        stats = {entry: entry.stat() for entry in path.glob("*-cache")}
        size = sum(stat.st_size for stat in stats.values())
        limit = min(MAX_BYTES, size + shutil.disk_usage(path).free - _MIN_FREE_BYTES)
        for entry in sorted(stats, key=lambda entry: stats[entry].st_atime):
            if size <= limit:
                break
            _delete(entry)
            size -= stats[entry].st_size


def _delete(entry: Path) -> None:
    entry.unlink(missing_ok=True)
    entry.with_name(entry.name.removesuffix("cache") + "atime").unlink(missing_ok=True)


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
