"""A run's output folder (metrics, an Orbax checkpoint, then the result), and who may resume it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from gemma_jax import processes
from gemma_jax.api.fingerprint import recorded, weights_digest
from gemma_jax.checkpoints.atomic import replace_entries, sole_writer
from gemma_jax.checkpoints.files import optional_json
from gemma_jax.checkpoints.sources import CONFIG_FILES, lasting_name, refuse_url
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.ops.weights import stored_mode
from gemma_jax.train.loss import Metrics
from gemma_jax.train.objectives.base import Objective
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.trainer import Trainer

Settings = dict[str, Any]

METRICS = "metrics.jsonl"
RECORD = "training.json"
# Of a run's record. A run keeps the version that it began with, which says how its rows are read.
VERSION = 2
LEGACY_VERSION = 1  # That of 0.1.0 and 0.2.0.

_ITEMS = ("*/state", "*/record")  # A checkpoint has these, unlike a folder of the user's.
# In `checkpoints`: one that was being written or deleted, or a result that was being written.
_LEFTOVER = re.compile(r"\d+\.(orbax-checkpoint-tmp.*|old\d+)|result|\.result\..*partial")
# Settings that a checkpoint's weights don't depend on, and those that they can't be used without.
_FREE = ("remat", "eval_every", "eval_max_new_tokens", "save_every", "format", "progress")
_FIXED = ("weights", "config", "full", "rank", "alpha", "modules", "method", "optimizer")


class RunFolder:
    """It deletes only what it wrote: the entries that its marker file and its record list."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise GemmaJaxError(Option("output"), f" must be a folder's path, not {path!r}.")
        refuse_url(os.fspath(path))
        self.path = Path(path).expanduser().absolute()
        self._checkpoints = self.path / "checkpoints"
        self._marker = self._checkpoints / ".gemma-jax"  # It names the metrics, once they are ours.

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """For this run alone. A run that writes nothing leaves no folder behind."""

        def claim() -> None:
            if not self.path.exists():
                cleanup.callback(_remove_if_empty, self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(sole_writer(self.path))
            self._check(overwrite)

        with contextlib.ExitStack() as cleanup:
            self._on_leader(claim)
            yield

    def _check(self, overwrite: bool) -> None:
        finished = self._finished()
        ours = {RECORD, finished.get("metrics"), *finished["files"]} if finished else set()
        if self._marker.exists():
            ours |= {self._checkpoints.name, self._marker.read_text()}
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
        """Whether `path` is the result or the stopped run that is here, or a part of either."""
        if self.steps() and path.resolve().is_relative_to(self._checkpoints.resolve()):
            return True
        names = self._finished().get("files", [])
        here = [self.path, *(self.path / name for name in names)] if names or self.steps() else []
        return path.resolve() in [each.resolve() for each in here]

    def begin(self, losses: Sequence[float], evaluations: Sequence[Metrics] = ()) -> list[Metrics]:
        """Prepare for the step after those of `losses`, and return the lines of metrics so far.

        Lines of later steps are dropped, since those steps are about to be taken again.
        """
        with self._writing():
            written = self._step_lines()
        steps = [
            written.get(step, {}) | {"step": step, "loss": loss}
            for step, loss in enumerate(losses, 1)
        ]
        lines = sorted([*steps, *evaluations], key=lambda line: line["step"])

        def prepare() -> None:
            self._checkpoints.mkdir(exist_ok=True)
            self._marker.write_text(METRICS)
            self._delete_leftovers()
            scratch = self._checkpoints / f".{METRICS}"
            scratch.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")
            scratch.replace(self.path / METRICS)

        self._on_leader(prepare)
        return lines

    def _step_lines(self) -> dict[float, Metrics]:
        path, lines = self.path / METRICS, {}
        for text in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, LookupError, TypeError):  # A kill may cut one.
                line = json.loads(text)
                if "loss" in line:
                    lines[line["step"]] = line
        return lines

    def log(self, line: Metrics) -> None:
        if processes.is_leader():
            with self._writing(), (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def save(self, step: int, trees: Mapping[str, object], record: dict[str, Any]) -> None:
        """Every process must call this."""
        import orbax.checkpoint as ocp

        arrays = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        items = ocp.args.Composite(record=ocp.args.JsonSave(record), **arrays)
        with self._writing():
            try:
                with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as writer:
                    writer.save(self._checkpoints / str(step), items)
            except (OSError, ValueError) as error:  # TensorStore raises ValueError.
                if processes.is_leader():
                    self._delete_leftovers()
                full = "RESOURCE_EXHAUSTED" in str(error)  # It comes after two long paths.
                raise OSError("the disk is full" if full else str(error)) from error

    def save_model(self, step: int, write: Callable[[Path], None]) -> None:
        """Have `write` add a model to that checkpoint. `load` looks for it under this name."""
        with self._writing():
            write(self._checkpoints / str(step) / "model")

    def record_to_resume(self, options: TrainingOptions) -> dict[str, Any]:
        """That of the latest checkpoint. It is empty if the run starts afresh."""
        if options.resume and not self.steps():
            raise GemmaJaxError(
                f"{self.path} has no checkpoint to resume. Leave out ", Option("resume"), "."
            )
        if options.overwrite or not self.steps():
            return {}
        record = self.restore("record")
        if record["version"] > VERSION:
            raise GemmaJaxError(f"{self.path} was written by a newer gemma-jax. Upgrade to resume.")
        return record

    def restore(self, name: str, abstract: object = None) -> Any:
        """An item of the latest checkpoint: arrays in the form of `abstract`, or else JSON."""
        import orbax.checkpoint as ocp

        form = ocp.args.JsonRestore() if abstract is None else ocp.args.StandardRestore(abstract)
        path = self._checkpoints / str(self.steps()[-1])
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                return reader.restore(path, ocp.args.Composite(**{name: form}))[name]
        except Exception as error:  # Orbax and TensorStore share no class of error.
            raise GemmaJaxError(
                f"The checkpoint {path} is damaged ({error!s:.200}). Start again with ",
                Option("overwrite", True),
                ".",
            ) from error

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
        if list(self._checkpoints.iterdir()) == [self._marker]:  # Else the user keeps things there.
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


def run_settings(objective: Objective, trainer: Trainer, has_optimizer: bool) -> Settings:
    """All that a run's weights depend on, as it reads back from JSON."""
    task, model = objective.task, objective.task.model
    weight = model.params.layers[0].mlp.up
    settings = {
        "model": lasting_name(model.name),
        "weights": weights_digest(model),
        "config": recorded(model.config),
        "dtype": str(weight.dtype),
        "quantize": stored_mode(weight),
        "data": task.dataset.digest(),
        **recorded(trainer.options),
        **(dataclasses.asdict(trainer.lora) if trainer.lora else {}),
        "dropout": trainer.options.dropout or None,
        "steps": task.steps,
        **objective.settings(),
    }
    if task.options.patience and task.held_out:
        settings["eval_data"] = task.held_out.digest()
    if has_optimizer:  # It is a pair of functions, so only the layout of its state can be compared.
        leaves = jax.tree.leaves_with_path(trainer.abstract_state.moments)
        layout = [(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves]
        settings["optimizer"] = hashlib.sha256(str(layout).encode()).hexdigest()
    left_out = (*_FREE, "epochs", "resume", "overwrite")
    return json.loads(json.dumps({n: v for n, v in settings.items() if n not in left_out}))


def check_same_run(
    folder: Path,
    step: int,
    saved: Settings,
    current: Settings,
    despite_changes: bool,
    legacy_adapter: bool = False,
) -> None:
    """`legacy_adapter`: an earlier release began the run, and the model has an adapter."""
    changed = _changed(saved, current)
    usable = step <= current["steps"] and not set(changed) & set(_FIXED)
    if not changed or (usable and despite_changes):
        return
    advice: tuple[str | Option, ...] = ()
    if legacy_adapter and not {"weights", "dtype", "quantize"}.isdisjoint(changed):
        advice = (
            " The release that began it put an adapter on its base as stored: to do that, load "
            "with ",
            Option("requantize_base", "none"),
            ".",
        )
    if changed == ["weights"]:
        raise GemmaJaxError(
            f"{folder} holds step {step:,} of a run that differs in the model's weights: "
            f"{current['model']} doesn't have those that it began from, in {saved['model']}. "
            "Load those to finish it, or give ",
            Option("overwrite", True),
            " to start again.",
            *advice,
        )
    cause = ""
    if "data" in changed and "weights" not in saved:
        cause = "The file may be the same: 0.1.0, which stopped it, read some rows differently. "
    or_resume = (", ", Option("resume", True), " to go on with these") if usable else ()
    raise GemmaJaxError(
        f"{folder} holds step {step:,} of a run that differs in {', '.join(changed)}. {cause}"
        "Give that run's settings to finish it",
        *or_resume,
        ", or ",
        Option("overwrite", True),
        " to start again.",
        *advice,
    )


def _changed(saved: Settings, current: Settings) -> list[str]:
    # The base is known by its values. Its name must do where they were rounded in another way, and
    # for 0.1.0, which recorded no digest.
    same_rounding = all(saved[name] == current[name] for name in ("dtype", "quantize"))
    by_values = "weights" in saved and same_rounding
    ignored = {"model"} if by_values else {"weights"}
    if "weights" not in saved:
        saved = saved | {"model": saved["model"].removeprefix("hf://")}
        if saved["quantize"] and (saved["dtype"], current["dtype"]) == ("bfloat16", "float32"):
            ignored.add("dtype")  # It computed with a quantised base in bfloat16 by default.
    differing = [name for name in current | saved if saved.get(name) != current.get(name)]
    return [name for name in differing if name not in ignored]
