"""The one lock and the one atomic writer: a file or a folder is either whole or as it was.

Hold `sole_writer(path)`, write in the folder that it gives, and end with `replace_file` or
`replace_entries`. A disk's failure is an `OSError`.
"""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from gemma_jax.checkpoints.files import parsing, read_json
from gemma_jax.errors import GemmaJaxError

_LOCK, _JOURNAL = "lock", "journal.json"


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[Path]:
    """Refuse other writers of `path`, and give an empty folder on its disk until the block ends.

    The system frees the lock of a process that is killed, and the next writer tidies up after it.
    """
    import filelock

    hidden = _hidden_folder(path)
    if hidden.is_file() or hidden.is_symlink():  # A killed batch of 0.2.0 left a file here.
        hidden.unlink()
    hidden.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(hidden / _LOCK, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise GemmaJaxError(
            f"Another run is writing {path}. Wait for it to end, or choose another output."
        ) from None
    try:
        if (hidden / _JOURNAL).exists():
            _Swap(path).resume()
        _delete_leftovers(hidden)
        # Where a network disk ignores locks, two runs still never write the same file.
        staging = hidden / f"staging-{secrets.token_hex(4)}"
        staging.mkdir()
        yield staging
    finally:
        _delete_leftovers(hidden)
        with contextlib.suppress(OSError):  # Windows deletes the file only on release.
            (hidden / _LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):  # It stays while it holds an unfinished swap.
            hidden.rmdir()


def replace_file(staged: Path, path: Path) -> None:
    """Give `staged` the name `path`, in one step."""
    _flush(staged)
    staged.replace(path.resolve())


def replace_entries(folder: Path, staging: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """Move `old` out of `folder`, then `new` in from `staging`, each in order.

    An error undoes the moves, and after a kill `finish_killed_save` makes the rest. Other programs
    can't do that, so what makes the folder load should leave first and come last.
    """
    for file in staging.rglob("*"):
        if file.is_file():
            _flush(file)
    if folder.is_dir():  # It may be a mount point, or hold the user's other files.
        _Swap(folder).run(staging, old, new)
    else:
        staging.rename(folder)


def finish_killed_save(folder: Path) -> None:
    """Make `folder` whole if a writer was killed in `replace_entries`. Otherwise write nothing."""
    if not os.path.exists(_hidden_folder(folder) / _JOURNAL):  # noqa: PTH110 (It never raises.)
        return
    try:
        with sole_writer(folder):
            pass  # Taking the lock finishes the swap.
    except OSError as error:
        raise GemmaJaxError(
            f"A save to {folder} was killed, and its last moves can't be made "
            f"({error.strerror}). Try again with the right to write there."
        ) from error


class _Swap:
    """Renames that count as one: a journal lists them first, so that any process can make them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._hidden = _hidden_folder(folder)
        self._journal = self._hidden / _JOURNAL
        self._old, self._new = self._hidden / "old", self._hidden / "new"

    def run(self, staging: Path, old: Sequence[str], new: Sequence[str]) -> None:
        self._old.mkdir()
        staging.rename(self._new)
        times = {name: _modified(self._folder / name) for name in old}
        draft = self._new / f".{_JOURNAL}"
        draft.write_text(json.dumps({"old": times, "new": list(new)}))
        try:
            replace_file(draft, self._journal)
            self._move(old, new)
        except BaseException:
            self._undo(old, new)
            self._journal.unlink(missing_ok=True)
            raise
        self._journal.unlink()

    def resume(self) -> None:
        """The new entries were whole and checked, and the old ones given up, so go forwards."""
        journal = read_json(self._journal)
        with parsing(self._journal):
            times, new = journal["old"], journal["new"]
            leaving = [name for name in times if not os.path.lexists(self._old / name)]
            coming = [name for name in new if os.path.lexists(self._new / name)]
            expected = dict.fromkeys(coming) | {name: times[name] for name in leaving}
            has_changed = any(_modified(self._folder / n) != time for n, time in expected.items())
            is_contained = self._stays_inside([*times, *new])
        if has_changed or not is_contained:
            raise GemmaJaxError(
                f"A save to {self._folder} was killed, and the folder has changed since. Take "
                f"what you need from {self._hidden}, which holds the old and the new files that "
                "are not in place, and delete it."
            )
        self._move(leaving, coming)
        self._journal.unlink()

    def _stays_inside(self, names: Sequence[str]) -> bool:
        """A folder from elsewhere may bring a journal, which must reach nothing outside it."""
        are_plain = all(Path(name).name == name and name not in ("", "..") for name in names)
        return are_plain and not self._old.is_symlink() and not self._new.is_symlink()

    def _move(self, old: Sequence[str], new: Sequence[str]) -> None:
        for name in old:
            (self._folder / name).rename(self._old / name)
        for name in new:
            (self._new / name).rename(self._folder / name)

    def _undo(self, old: Sequence[str], new: Sequence[str]) -> None:
        for name in reversed(new):
            if not os.path.lexists(self._new / name):
                (self._folder / name).rename(self._new / name)
        for name in reversed(old):
            if os.path.lexists(self._old / name):
                (self._old / name).rename(self._folder / name)


def _hidden_folder(path: Path) -> Path:
    path = path.resolve()
    home = path if path.is_dir() else path.parent  # A folder may be a mount point.
    return home / f".{path.name[:100]}.partial"


def _delete_leftovers(hidden: Path) -> None:
    if (hidden / _JOURNAL).exists():
        return
    for leftover in (hidden / "old", hidden / "new", *hidden.glob("staging-*")):
        shutil.rmtree(leftover, ignore_errors=True)


def _modified(path: Path) -> int | None:
    return path.lstat().st_mtime_ns if os.path.lexists(path) else None


def _flush(file: Path) -> None:
    """Before an old copy goes, the new one must be on the disk."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
