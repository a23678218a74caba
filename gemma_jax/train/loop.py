"""The training loop: steps, with the evaluations, callbacks and checkpoints between them."""

import contextlib
import dataclasses
import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from tqdm.auto import tqdm

from gemma_jax import processes
from gemma_jax.api.adapters import check_adapter_base
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.checkpoints.checkpoint import as_learned
from gemma_jax.checkpoints.peft.read import AdapterState
from gemma_jax.devices.placement import spare_memory
from gemma_jax.devices.plan import device_bytes, gib
from gemma_jax.errors import GemmaJaxError, NonFiniteError, Option, counted
from gemma_jax.progress import progress_bar
from gemma_jax.train.checkpoint import (
    LEGACY_VERSION,
    VERSION,
    RunFolder,
    check_same_run,
    run_settings,
)
from gemma_jax.train.dataset import preview
from gemma_jax.train.lora import Trainable
from gemma_jax.train.loss import PADDING, Metrics
from gemma_jax.train.objectives.base import Evaluation, Objective, Task
from gemma_jax.train.trainer import State, Trainer

_REPEAT_SECONDS = 1.0  # Launchers pass a signal on, so one key press may arrive twice.


@dataclass(frozen=True, repr=False)
class Finetuned:
    """The result of `finetune`, and the run so far that its `callback` gets.

    Attributes:
        model: The model with the trained weights. An adapter is unmerged.
        losses: The loss of each step.
        evaluations: An `Evaluation` for each time that the held-out rows were scored.
        metrics: Every line of `metrics.jsonl` so far, as a dict.
        best_step: With `patience`, the step of the best evaluation. The result has its weights.

    Example:
        >>> rows = [{"prompt": "one two", "completion": " three"}]
        >>> run = gj.finetune(model, rows, output="run", steps=2, progress=False)
        >>> [line["step"] for line in run.metrics]
        [1, 2]
    """

    model: Model
    losses: list[float] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    metrics: list[Metrics] = field(default_factory=list)
    best_step: int | None = None
    _request_stop: Callable[[], object] = field(default=bool, compare=False)

    def stop(self) -> None:
        """End the run after this step. `finetune` then writes its result and returns it.

        Example:
            >>> rows = [{"prompt": "one two", "completion": " three"}]
            >>> options = {"steps": 100, "eval_every": 2, "progress": False}
            >>> run = gj.finetune(model, rows, output="run", callback=gj.Finetuned.stop, **options)
            >>> len(run.losses)
            2
        """
        self._request_stop()

    def __repr__(self) -> str:
        steps = counted(len(self.losses), "step")
        name, values = progress_of(self)
        return (
            f"<Finetuned {self.model.name!r}: {steps}, {name} {values[0]:.3g} to {values[-1]:.3g}>"
        )


def progress_of(run: Finetuned) -> tuple[str, list[float]]:
    """The reward of each step where there is one, since the loss may be 0 while all goes well."""
    rewards = [line["reward"] for line in run.metrics if "reward" in line]
    return ("reward", rewards) if rewards else ("loss", run.losses)


class _Signals:
    """Defers Ctrl-C and SIGTERM until the step in progress has been saved."""

    def __init__(self) -> None:
        self._number = 0
        self._arrived = 0.0
        self._immediate = False

    def received(self) -> bool:
        """Every process must call this, since a signal may reach only one of them."""
        number = _max_over_processes(self._number)
        self._number = self._number or number
        return bool(number)  # Not its own, which may have come only just now.

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Signals are only recorded here. A second Ctrl-C doesn't wait."""
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():  # No other may set handlers.
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that may be long and that changes no weight. A signal just ends it."""
        try:
            self._immediate = not processes.several()  # The others would wait for ever.
            yield
        except KeyboardInterrupt:
            self._number = self._number or signal.SIGINT
        finally:
            self._immediate = False

    def raise_received(self) -> None:
        """Give a recorded signal the effect that it would have had."""
        if self._number == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        if self._number:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._number:
            self._number, self._arrived = number, time.monotonic()
            if self._immediate:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() - self._arrived > _REPEAT_SECONDS:
            raise KeyboardInterrupt


class _Best(NamedTuple):
    step: int
    score: float
    trainable: Trainable


class Run:
    """One call of `finetune`. Call `start` and then `train`."""

    _state: State

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation | None,
        folder: RunFolder,
        began: str,
        callback: Callable[[Finetuned], object] | None,
        on_step: Callable[[Metrics], object] | None,
    ) -> None:
        self._objective, self._folder, self._began = objective, folder, began
        self._callback, self._on_step = callback, on_step
        self._task = task = objective.task
        self._options = options = task.options
        base, loss = task.model, objective.loss
        self._trainer = Trainer(
            base.config, base.params, base.target, options, loss, task.teacher, optimizer
        )
        self._settings = run_settings(objective, self._trainer, has_optimizer=optimizer is not None)
        self.signals = _Signals()
        self._model = _as_trained(task)
        self._steps = task.steps
        self._shown = options.progress and processes.is_leader()
        self._losses: list[float] = []
        self._evaluations: list[Evaluation] = []
        self._lines: list[Metrics] = []
        self._best: _Best | None = None
        self._stop_requested = threading.Event()
        self._saved = 0  # The step of the latest checkpoint.
        self._version = VERSION

    def start(self, earlier: dict[str, Any]) -> None:
        """From the checkpoint whose record is `earlier`, or afresh if that is empty."""
        if earlier:
            self._resume(earlier)
        else:
            self._say(
                preview(tokenizer_of(self._model, "Training"), self._task.dataset.examples[0])
            )
            self._check_memory()
            self._state = self._trainer.start()
            self._folder.keep_only(None)
        self._lines = self._folder.begin(self._losses, list(map(_metrics_line, self._evaluations)))

    def train(self) -> Finetuned | None:
        """Take the remaining steps and write the result. It is None if a signal came first."""
        with self.signals.deferred():
            self._take_steps()
            interrupted = self.signals.received()
            self._save(loadable=interrupted)
            if interrupted:
                self._say_stopped()
                return None
        return self._publish()

    def _take_steps(self) -> None:
        done = len(self._losses)
        # A run may have been stopped in the middle of an evaluation.
        is_evaluated = any(evaluation.step == done for evaluation in self._evaluations)
        if self._task.held_out and self._reports_at(done) and not is_evaluated:
            self._report()
        with progress_bar(
            total=self._steps, shown=self._shown, unit="step", description="Training", initial=done
        ) as bar:
            while not self.signals.received() and not self._has_ended():
                step = len(self._losses) + 1
                line = self._take_step(step)
                shown = {name: line[name] for name in ("reward", "loss") if name in line}
                bar.set_postfix(shown, refresh=False)
                bar.update()
                with self._saving_on_failure():
                    self._log(line)
                if self._reports_at(step):
                    self._report()
                if step % self._options.save_every == 0:
                    self._save()

    def _publish(self) -> Finetuned:
        result = self._so_far(self._best.trainable if self._best else self._state.trainable)
        format = self._options.output_format

        def write(folder: Path) -> None:
            result.model.save(folder / "model.gguf" if format == "gguf" else folder, format)

        # A result is made to be shared, so its record has no local path.
        base = Path(self._settings["model"])
        settings = self._settings | ({"model": base.name} if base.is_absolute() else {})
        self._folder.publish(write, self._record() | {"settings": settings})
        if self._best:
            self._say(
                f"The result is the model after step {self._best.step:,}, which was the best."
            )
        return result

    def _resume(self, earlier: dict[str, Any]) -> None:
        self._version, self._losses = earlier["version"], earlier["losses"]
        self._evaluations = list(map(_from_record, earlier["evaluations"]))
        self._saved = len(self._losses)
        legacy, saved = self._version == LEGACY_VERSION, earlier["settings"]
        check_same_run(
            self._folder.path,
            self._saved,
            saved,
            self._settings,
            self._options.resume,
            legacy_adapter=legacy and self._task.model.adapter is not None,
        )
        if not legacy and self._saved < self._steps:
            self._check_memory()
        abstract = self._trainer.abstract_state
        self._state = self._folder.restore("state", abstract)
        # Scores on other held-out rows can't be compared.
        if "best" in earlier and saved["eval_data"] == self._settings.get("eval_data"):
            trainable = self._folder.restore("best", abstract.trainable)
            self._best = _Best(earlier["best"]["step"], earlier["best"]["score"], trainable)
        self._say(f"Resuming after step {self._saved:,}.")

    def _check_memory(self) -> None:
        """Or the run would fail only when it came to its longest row, perhaps hours later."""
        needed = self._trainer.step_bytes(self._objective.layout.largest())
        if self._options.patience:
            needed += device_bytes(self._trainer.abstract_state.trainable)
        free = spare_memory(self._trainer.params)
        if needed > free:
            raise _too_large(self._task, needed, free)

    def _has_ended(self) -> bool:
        if self._best and self._options.patience:
            later = [each for each in self._evaluations if each.step > self._best.step]
            if len(later) >= self._options.patience:
                return True
        is_done = len(self._losses) >= self._steps
        return is_done or bool(_max_over_processes(self._stop_requested.is_set()))

    def _take_step(self, step: int) -> Metrics:
        started = time.perf_counter()
        policy = functools.partial(self._model_with, self._state.trainable)
        with self._saving_on_failure():
            batches, metrics = self._objective.batches(step - 1, policy)
        rate = self._options.learning_rate_at(step - 1, self._steps)
        self._state, result = self._trainer.step(self._state, batches, step - 1, rate)
        loss = result["loss"]
        if not math.isfinite(loss + result["grad_norm"]):
            what = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
            raise _diverged(what, step, self._folder)
        if step - 1 == self._saved:  # Only now are that checkpoint's weights known to work.
            self._folder.keep_only(self._saved)
        self._losses.append(loss)
        line = {"step": step, "loss": loss}
        if "optimizer" not in self._settings:
            line["learning_rate"] = rate
        tokens = sum(int((batch.labels != PADDING).sum()) for batch in batches)
        seconds = round(time.perf_counter() - started, 4)
        return metrics | line | result | {"tokens": tokens, "seconds": seconds}

    def _log(self, line: Metrics) -> None:
        line = {"step": line["step"]} | line
        self._lines.append(line)
        self._folder.log(line)
        if self._on_step and processes.is_leader():
            self._on_step(dict(line))

    def _reports_at(self, step: int) -> bool:
        return step == self._steps or step % (self._options.eval_every or 100) == 0

    def _report(self) -> None:
        if self._task.held_out:
            with self._saving_on_failure(), self.signals.interruptible():
                self._evaluate()
        if self._callback and self._losses and not self.signals.received():
            with self._saving_on_failure(), self.signals.interruptible():
                self._callback(self._so_far(self._state.trainable))

    def _evaluate(self) -> None:
        step, trainable = len(self._losses), self._state.trainable
        measure = functools.partial(self._trainer.measure, trainable)
        evaluation = self._objective.evaluate(step, self._model_with(trainable), measure)
        score = self._objective.score(evaluation) if self._options.patience else None
        if score is not None and score > (self._best.score if self._best else -math.inf):
            self._best = _Best(step, score, self._trainer.copy(trainable))
        self._evaluations.append(evaluation)
        self._say(evaluation)
        self._log(_metrics_line(evaluation))

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around work that changes no weight, and may run the user's code."""
        failure: BaseException | None = None
        try:
            yield
        except NonFiniteError as error:  # These weights must not replace a checkpoint that works.
            raise _diverged("model computed NaN", len(self._losses), self._folder) from error
        except BaseException as error:  # A callback may end a run with sys.exit.
            failure = error
        if _max_over_processes(failure is not None):  # All of them must take part in saving.
            self._save()
            self._say_stopped()
            raise failure or GemmaJaxError("Another process failed. Its own error has the cause.")

    def _model_with(self, trainable: Trainable) -> Model:
        return dataclasses.replace(self._model, params=self._trainer.params_with(trainable))

    def _so_far(self, trainable: Trainable) -> Finetuned:
        return Finetuned(
            self._model_with(trainable),
            list(self._losses),
            list(self._evaluations),
            list(self._lines),
            self._best.step if self._best else None,
            self._stop_requested.set,
        )

    def _save(self, loadable: bool = True) -> None:
        """`loadable` adds the model in an ordinary format, so that a stopped run can be loaded."""
        step = len(self._losses)
        if step <= self._saved:
            return
        arrays = {"state": self._state} | ({"best": self._best.trainable} if self._best else {})
        self._folder.save(step, arrays, self._record())
        self._saved = step
        if loadable:
            model = self._model_with(self._state.trainable)
            format = "peft" if _can_be_an_adapter(model) else "orbax"
            self._folder.save_model(step, lambda path: model.save(path, format))

    def _record(self) -> dict[str, Any]:
        record = {
            "version": self._version,
            "settings": self._settings,
            "began": self._began,
            "examples": len(self._task.dataset),
            "truncated": self._task.dataset.truncated,
            "losses": self._losses,
            "evaluations": list(map(_to_record, self._evaluations)),
        }
        if self._best:
            record["best"] = {"step": self._best.step, "score": self._best.score}
        return record

    def _say_stopped(self) -> None:
        again = "again, without overwrite," if self._options.overwrite else "again"
        message = (
            f"Stopped after step {self._saved:,} of {self._steps:,}. Its checkpoint is saved in "
            f"{self._folder.path}: run the same {again} to resume."
        )
        if not self._saved:
            message = "Stopped before the first step, so there is no checkpoint."
        if processes.is_leader():
            print(message, file=sys.stderr, flush=True)

    def _say(self, text: object) -> None:
        if self._shown:
            tqdm.write(str(text), file=sys.stderr)


def _as_trained(task: Task) -> Model:
    """The model that the run makes, apart from its weights."""
    model, options = task.model, task.options
    if model.tokenizer and any(example.turn_end for example in task.dataset.examples):
        tokenizer, stop_ids = as_learned(model.tokenizer, model.stop_ids)
        model = dataclasses.replace(
            model, tokenizer=tokenizer, stop_ids=stop_ids, own_tokenizer=True
        )
    adapter = model.adapter or AdapterState()
    if options.full:
        history = (*model.history, *adapter.history, {"finetune": "full"})
        return dataclasses.replace(model, adapter=None, history=history)
    settings = adapter.settings | {"lora_dropout": options.dropout or 0.0}
    return dataclasses.replace(model, adapter=dataclasses.replace(adapter, settings=settings))


def _can_be_an_adapter(model: Model) -> bool:
    try:
        check_adapter_base(model)
    except GemmaJaxError:
        return False
    return model.adapter is not None


def _max_over_processes(value: int) -> int:
    return int(processes.gather(jnp.array([value])).max()) if processes.several() else value


def _metrics_line(evaluation: Evaluation) -> Metrics:
    values = {"loss": evaluation.loss, "exact_match": evaluation.exact_match} | evaluation.metrics
    known = {f"eval_{name}": value for name, value in values.items() if value is not None}
    return {"step": evaluation.step, **known}


def _to_record(evaluation: Evaluation) -> dict[str, Any]:
    """A run's folder may be shared, so it has no samples, unless 0.1.0 or 0.2.0 wrote it."""
    record = dataclasses.asdict(dataclasses.replace(evaluation, samples=[]))
    return {name: value for name, value in record.items() if value not in ([], {})}


def _from_record(record: dict[str, Any]) -> Evaluation:
    names = (field.name for field in dataclasses.fields(Evaluation))
    return Evaluation(**{name: record[name] for name in names if name in record})


def _too_large(task: Task, needed: float, free: float) -> GemmaJaxError:
    options = task.options
    row = max(task.dataset.examples, key=lambda example: len(example.ids))
    remedies: list[str | Option] = []
    if options.batch_size > 1:
        remedies += ["a smaller ", Option("batch_size"), " and more ", Option("accumulate"), "; "]
    if options.remat is False:
        remedies += [Option("remat", True), "; "]
    if options.full:
        remedies += ["a LoRA adapter; "]
    size = gib(needed) if math.isfinite(needed) else "more"
    return GemmaJaxError(
        f"The longest row of the data, at {row.where}, has {counted(len(row.ids), 'token')}. A "
        f"batch of {options.batch_size:,} at that length doesn't fit: beside the weights the "
        f"device has {gib(free)} free, and a step needs {size}. Try ",
        *remedies,
        "shorter rows; or a lower ",
        Option("max_new_tokens" if row.is_prompt else "max_length"),
        ", which cuts their ends.",
    )


def _diverged(what: str, step: int, folder: RunFolder) -> GemmaJaxError:
    problem = f"The {what} at step {step:,}, so training stopped."
    kept = min(folder.steps(), default=None)  # A later one has the weights that just failed.
    if not kept:
        return NonFiniteError(
            f"{problem} No checkpoint had been saved. Try a lower ", Option("learning_rate"), "."
        )
    folder.keep_only(kept)
    return NonFiniteError(
        f"{problem} The checkpoint of step {kept:,} is kept in {folder.path}. Go on from it with ",
        Option("resume", True),
        " and a lower ",
        Option("learning_rate"),
        ", or start again with ",
        Option("overwrite", True),
        ".",
    )
