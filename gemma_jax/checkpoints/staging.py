"""Writing a checkpoint so that it is either whole or not there."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from gemma_jax.checkpoints.destination import Destination, writing, written_entries
from gemma_jax.checkpoints.locking import replace_entries, replace_file, sole_writer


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
            old = written_entries(path) if path.is_dir() else []
            replace_entries(path, staging, old, written_entries(staging)[::-1])
