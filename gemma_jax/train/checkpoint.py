"""A run's output folder: its metrics, an Orbax checkpoint while it trains, and then the result."""

import contextlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gemma_jax import processes
from gemma_jax.checkpoints.atomic import replace_entries, sole_writer
from gemma_jax.checkpoints.files import optional_json
from gemma_jax.checkpoints.sources import CONFIG_FILES, refuse_url
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.train.trainer import State

METRICS = "metrics.jsonl"

RECORD = "training.json"
# Of a run's record. A run keeps the version that it began with, which says how its rows are read.
VERSION = 2
LEGACY_VERSION = 1  # That of 0.1.0 and 0.2.0.

_ITEMS = ("*/state", "*/record")  # A checkpoint has these, unlike a folder of the user's.
# In `checkpoints`: one that was being written or deleted, or a result that was being written.
_LEFTOVER = re.compile(r"\d+\.(orbax-checkpoint-tmp.*|old\d+)|result|\.result\..*partial")


def append_line(path: Path, metrics: Mapping[str, float]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(metrics) + "\n")


def rewind(path: Path, losses: Sequence[float], scratch: Path) -> None:
    """Leave one line for each step of `losses`. Later steps are about to be taken again."""
    written = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, LookupError, TypeError):  # A kill may cut one short.
            metrics = json.loads(line)
            written[metrics["step"]] = metrics
    with scratch.open("w", encoding="utf-8") as file:
        for step, loss in enumerate(losses, 1):
            file.write(json.dumps(written.get(step, {}) | {"step": step, "loss": loss}) + "\n")
    scratch.replace(path)


def save(path: Path, state: State, record: dict[str, Any]) -> None:
    """Every process must call this. A disk's failure is an `OSError`."""
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(state=ocp.args.StandardSave(state), record=ocp.args.JsonSave(record))
    try:
        with _without_echoes(), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as writer:
            writer.save(path, items)
    except ValueError as error:  # TensorStore's, whose cause comes after two long paths.
        full = "RESOURCE_EXHAUSTED" in str(error)
        raise OSError("the disk is full" if full else str(error)) from error


def restore_record(path: Path) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    return _restore(path, "record", ocp.args.JsonRestore())


def restore_state(path: Path, abstract_state: State) -> State:
    import orbax.checkpoint as ocp

    return _restore(path, "state", ocp.args.StandardRestore(abstract_state))


def _restore(path: Path, name: str, how: Any) -> Any:
    import orbax.checkpoint as ocp

    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            return checkpointer.restore(path, ocp.args.Composite(**{name: how}))[name]
    except Exception as error:  # Orbax and TensorStore share no class of error.
        raise GemmaJaxError(
            f"The checkpoint {path} is damaged ({error!s:.200}). Start again with ",
            Option("overwrite", True),
            ".",
        ) from error


@contextlib.contextmanager
def _without_echoes() -> Iterator[None]:
    """One failure is also printed as a traceback by each thread that was writing.

    Some are logged, and TensorStore's fail to reach an event loop that has closed. They may come
    at any time, so after a failure the filters stay.
    """
    usual_hook = sys.unraisablehook
    loggers = [logging.getLogger("absl"), logging.getLogger("asyncio")]

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual_hook(unraisable)

    def wanted(record: logging.LogRecord) -> bool:
        # Either Orbax's own code logs it, or it names Orbax's temporary folder.
        return not (record.exc_info and "orbax" in f"{record.pathname} {record.exc_info[1]}")

    sys.unraisablehook = hook
    for logger in loggers:
        logger.addFilter(wanted)
    yield
    sys.unraisablehook = usual_hook
    for logger in loggers:
        logger.removeFilter(wanted)


class RunFolder:
    """It deletes only what it wrote: the entries that its mark and its record vouch for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise GemmaJaxError(Option("output"), f" must be a folder's path, not {path!r}.")
        refuse_url(os.fspath(path))
        self.path = Path(path).expanduser().absolute()
        self._checkpoints = self.path / "checkpoints"
        self._mark = self._checkpoints / ".gemma-jax"  # It names the metrics, once they are ours.

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """For this run alone. A run that writes nothing leaves no folder behind."""

        def claim() -> None:
            if not self.path.exists():
                held.callback(_remove_if_empty, self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(sole_writer(self.path))
            self._check(overwrite)

        with contextlib.ExitStack() as held:
            self._on_leader(claim)
            yield

    def _check(self, overwrite: bool) -> None:
        finished = self._finished()
        ours = {RECORD, finished.get("metrics"), *finished["files"]} if finished else set()
        if self._mark.exists():
            ours |= {self._checkpoints.name, self._mark.read_text()}
        for name in (self._checkpoints.name, RECORD, METRICS, *CONFIG_FILES):
            if name not in ours and (self.path / name).exists():
                raise GemmaJaxError(
                    f"{self.path} holds {name}, which finetune didn't write. "
                    "Move it, or choose another output folder."
                )
        if finished and not overwrite and not self.steps():
            raise GemmaJaxError(
                f"{self.path} holds the result of a finished run. Choose another output folder, "
                "or replace it with ",
                Option("overwrite", True),
                ".",
            )

    def _finished(self) -> dict[str, Any]:
        """The record of the result that is here, if there is one."""
        record = optional_json(self.path / RECORD)
        return record if {"version", "settings", "losses", "files"} <= record.keys() else {}

    def steps(self) -> list[int]:
        """Orbax names a checkpoint by its step only once it is whole."""
        found = {path.parent.name for item in _ITEMS for path in self._checkpoints.glob(item)}
        return sorted(int(name) for name in found if re.fullmatch("[1-9][0-9]*", name))

    def replaces(self, path: Path) -> bool:
        """Whether `path` is the result that is here, or a part of it."""
        names = self._finished().get("files", [])
        here = [self.path, *(self.path / name for name in names)] if names else []
        return path.resolve() in [each.resolve() for each in here]

    def begin(self, losses: Sequence[float]) -> None:
        """Make ready for the step after those of `losses`."""

        def prepare() -> None:
            self._checkpoints.mkdir(exist_ok=True)
            self._mark.write_text(METRICS)
            self._delete_leftovers()
            rewind(self.path / METRICS, losses, self._checkpoints / f".{METRICS}")

        self._on_leader(prepare)

    def log(self, values: Mapping[str, float]) -> None:
        if processes.is_leader():
            with self._writing():
                append_line(self.path / METRICS, values)

    def save(self, step: int, state: State, record: dict[str, Any]) -> None:
        with self._writing():
            try:
                save(self._checkpoints / str(step), state, record)
            except OSError:
                if processes.is_leader():
                    self._delete_leftovers()
                raise

    def restore_record(self) -> dict[str, Any]:
        record = restore_record(self._last())
        if record["version"] > VERSION:
            raise GemmaJaxError(f"{self.path} was written by a newer gemma-jax. Upgrade to resume.")
        return record

    def restore_state(self, abstract_state: State) -> State:
        return restore_state(self._last(), abstract_state)

    def _last(self) -> Path:
        return self._checkpoints / str(self.steps()[-1])

    def keep_only(self, step: int | None) -> None:
        self._on_leader(lambda: self._delete_all_but(step))

    def _delete_all_but(self, kept: int | None) -> None:
        for step in self.steps():
            if step != kept:  # Half deleted, it must have a name that no run resumes from.
                path = self._checkpoints / str(step)
                shutil.rmtree(path.rename(f"{path}.old{os.getpid()}"))

    def _delete_leftovers(self) -> None:
        for path in self._checkpoints.iterdir():
            if _LEFTOVER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def publish(self, write: Callable[[Path], None], record: dict[str, Any]) -> None:
        """Have `write` make a folder, and move its files here in place of any earlier result."""
        staged = self._checkpoints / "result"
        with self._writing():
            write(staged)
        self._on_leader(lambda: self._move_in(staged, record))

    def _move_in(self, staged: Path, record: dict[str, Any]) -> None:
        # Configs go first and come last: nothing loads from a folder that is half moved.
        names = [path.name for path in staged.iterdir()]
        names.sort(key=lambda name: name in CONFIG_FILES)
        earlier = self._finished().get("files", [])
        present = {path.name for path in self.path.iterdir()}
        if clash := [name for name in names if name in present and name not in earlier]:
            raise GemmaJaxError(
                f"{self.path / clash[0]} is in the result's way. Move it and run again without ",
                Option("overwrite"),
                ": the trained weights are kept.",
            )
        record = {**record, "files": names, "metrics": METRICS}
        text = json.dumps(record, indent=1, ensure_ascii=False)
        (staged / RECORD).write_text(text + "\n", encoding="utf-8")
        # The record lists the files that are ours, so it is there whenever any of them is.
        old = [name for name in (*reversed(earlier), RECORD) if name in present]
        replace_entries(self.path, staged, old, [RECORD, *names])
        self._delete_all_but(None)
        self._delete_leftovers()
        if list(self._checkpoints.iterdir()) == [self._mark]:  # Else the user keeps things there.
            shutil.rmtree(self._checkpoints)

    def _on_leader(self, action: Callable[[], object]) -> None:
        with self._writing():
            processes.on_leader(action, f"use {self.path}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise GemmaJaxError(
                f"Can't write to {self.path} ({error!s:.200}). Check the path and the free space; "
                "running again resumes from the last checkpoint, if there is one."
            ) from error


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
