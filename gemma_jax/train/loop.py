"""A training run: the loop over steps, with its evaluations, its checkpoints and Ctrl-C."""

import contextlib
import dataclasses
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import jax.numpy as jnp
from tqdm.auto import tqdm

from gemma_jax import processes
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.checkpoints.checkpoint import as_learned
from gemma_jax.checkpoints.peft.factors import AdapterState
from gemma_jax.devices.placement import spare_memory
from gemma_jax.devices.plan import gib
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.progress import progress_bar
from gemma_jax.train.checkpoint import LEGACY_VERSION, VERSION, RunFolder
from gemma_jax.train.dataset import Dataset, preview
from gemma_jax.train.evaluation import (
    Evaluation,
    Evaluator,
    for_checkpoint,
    from_checkpoint,
    scores_of,
)
from gemma_jax.train.loss import PADDING
from gemma_jax.train.loss_mask import Example
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.resume import check_same_run, run_settings
from gemma_jax.train.trainer import State, Trainer

_ECHO_SECONDS = 1.0  # Launchers pass a signal on, so one key press may arrive twice.


class Stop:
    """Whether the run has been asked to stop."""

    def __init__(self) -> None:
        self.number = 0  # The signal's.
        self._arrived = 0.0
        self._at_once = False

    def asked(self) -> bool:
        """Every process must call this, since a signal may reach only one of them."""
        if processes.several():
            numbers = processes.gather(jnp.array([self.number]))
            self.number = self.number or int(numbers.max())
            return bool(numbers.any())  # Not its own, which may have come only just now.
        return bool(self.number)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that may be long and that changes no weight. A signal just ends it."""
        try:
            self._at_once = not processes.several()  # The others would wait for this one for ever.
            yield
        except KeyboardInterrupt:
            self.number = self.number or signal.SIGINT
        finally:
            self._at_once = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Signals are only noted here. A second Ctrl-C doesn't wait."""
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():  # No other may set handlers.
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextlib.contextmanager
    def passed_on(self) -> Iterator[None]:
        """On leaving, a signal that was noted has the effect that it would have had."""
        yield
        if self.number == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        if self.number:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number, self._arrived = number, time.monotonic()
            if self._at_once:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() - self._arrived > _ECHO_SECONDS:
            raise KeyboardInterrupt


@dataclass(frozen=True, repr=False)
class Finetuned:
    """A run so far. `model` has the trained weights, with any adapter unmerged."""

    model: Model
    losses: list[float] = field(default_factory=list)  # One for each step.
    evaluations: list[Evaluation] = field(default_factory=list)

    def __repr__(self) -> str:
        loss = f"loss {self.losses[0]:.3g} to {self.losses[-1]:.3g}"
        return f"<Finetuned {self.model.name!r}: {counted(len(self.losses), 'step')}, {loss}>"


Callback = Callable[[Finetuned], object]


class Run:
    """Call `start`, `train` and `publish` in turn."""

    _state: State

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        held_out: Dataset | None,
        options: TrainingOptions,
        folder: RunFolder,
        began: str,
    ) -> None:
        self._model = _as_trained(model, dataset, options)
        self._dataset, self._options, self._folder, self._began = dataset, options, folder, began
        self._evaluate = Evaluator(self._model, held_out, options) if held_out else None
        self._steps = options.step_count(len(dataset.examples))
        self._trainer = Trainer(model.config, model.params, model.target, options, self._steps)
        self._settings = run_settings(model, dataset, self._trainer)
        self._shown = options.progress and processes.is_leader()
        self._losses: list[float] = []
        self._evaluations: list[Evaluation] = []
        self._saved = 0  # The step of the latest checkpoint.
        self._version = VERSION
        self._from_adapter = model.adapter is not None

    def start(self, earlier: dict[str, Any]) -> None:
        """From the checkpoint whose record is `earlier`, or afresh if that is empty."""
        folder = self._folder
        if earlier:
            self._version, self._losses = earlier["version"], earlier["losses"]
            questions = self._evaluate.questions if self._evaluate else []
            self._evaluations = [from_checkpoint(e, questions) for e in earlier["evaluations"]]
            self._saved = len(self._losses)
            legacy = self._version == LEGACY_VERSION
            check_same_run(
                folder.path,
                self._saved,
                earlier["settings"],
                self._settings,
                self._options.resume,
                legacy_adapter=legacy and self._from_adapter,
            )
            if not legacy and self._saved < self._steps:
                self._check_memory()
            self._state = folder.restore_state(self._trainer.abstract_state)
            self._say(f"Resuming after step {self._saved:,}.")
        else:
            tokenizer = tokenizer_of(self._model, "Training")
            self._say(preview(tokenizer, self._dataset.examples[0]))
            self._check_memory()
            self._state = self._trainer.start()
            folder.keep_only(None)
        folder.begin(self._losses)

    def train(self, callback: Callback | None, stop: Stop) -> bool:
        """Whether it ended without being asked to stop. Either way a checkpoint is kept."""
        done = len(self._losses)
        # A run may have been stopped in the middle of an evaluation.
        if self._evaluate and self._reports_at(done) and not self._evaluated(done):
            self._report_or_save(callback if done else None, stop)
        with progress_bar(
            total=self._steps, shown=self._shown, unit="step", description="Training", initial=done
        ) as bar:
            while not stop.asked() and len(self._losses) < self._steps:
                step = len(self._losses) + 1
                self._take_step(step)
                bar.set_postfix(loss=self._losses[-1], refresh=False)
                bar.update()
                if (self._evaluate or callback) and self._reports_at(step):
                    self._report_or_save(callback, stop)
                if step % self._options.save_every == 0:
                    self._save()
        self._save()
        if stopped := stop.asked():
            self._say_stopped()
        return not stopped

    def publish(self) -> Finetuned:
        result, format = self._so_far(), self._options.output_format

        def write(folder: Path) -> None:
            result.model.save(folder / "model.gguf" if format == "gguf" else folder, format)

        self._folder.publish(write, self._shared_record())
        return result

    def _check_memory(self) -> None:
        """Or the run would fail only when it came to its longest row, perhaps hours later."""
        needed = self._trainer.step_bytes(self._dataset.max_padded_length)
        free = spare_memory(self._trainer.params)
        if needed > free:
            raise _too_large(self._dataset.longest, self._options, needed, free)

    def _take_step(self, step: int) -> None:
        started = time.perf_counter()
        batch = self._dataset.batch_for(step - 1, self._options)
        self._state, loss, norm = self._trainer.step(self._state, batch)
        seconds = time.perf_counter() - started
        if not math.isfinite(loss + norm):
            raise _diverged(step, loss, self._folder)
        if step - 1 == self._saved:  # Only now are that checkpoint's weights known to work.
            self._folder.keep_only(self._saved)
        self._losses.append(loss)
        self._folder.log(
            {
                "step": step,
                "loss": loss,
                "learning_rate": self._trainer.learning_rate(step),
                "grad_norm": norm,
                "tokens": int((batch.labels != PADDING).sum()),
                "seconds": round(seconds, 4),
            }
        )

    def _reports_at(self, step: int) -> bool:
        return step == self._steps or step % (self._options.eval_every or 100) == 0

    def _evaluated(self, step: int) -> bool:
        return any(evaluation.step == step for evaluation in self._evaluations)

    def _report_or_save(self, callback: Callback | None, stop: Stop) -> None:
        """If the evaluation or the callback fails, the steps so far are saved first."""
        failure: BaseException | None = None
        try:
            with stop.interruptible():
                self._report(callback)
        except BaseException as error:  # A callback may end a run with sys.exit.
            failure = error
        if _in_any_process(failure is not None):  # All of them must take part in saving.
            self._save()
            self._say_stopped()
            raise failure or GemmaJaxError("Another process failed. Its own error has the cause.")

    def _report(self, callback: Callback | None) -> None:
        so_far = self._so_far()
        if self._evaluate:
            evaluation = self._evaluate(so_far.model, len(self._losses))
            self._evaluations.append(evaluation)
            so_far.evaluations.append(evaluation)
            self._say(evaluation)
        if callback:
            callback(so_far)

    def _so_far(self) -> Finetuned:
        model = self._model.replace(params=self._trainer.current_params(self._state))
        return Finetuned(model, list(self._losses), list(self._evaluations))

    def _save(self) -> None:
        if len(self._losses) > self._saved:
            self._folder.save(len(self._losses), self._state, self._record())
            self._saved = len(self._losses)

    def _record(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "settings": self._settings,
            "began": self._began,
            "examples": len(self._dataset.examples),
            "truncated": self._dataset.truncated,
            "losses": self._losses,
            "evaluations": list(map(for_checkpoint, self._evaluations)),
        }

    def _shared_record(self) -> dict[str, Any]:
        """A result is made to be shared, so its record has no sample and no local path."""
        base = Path(self._settings["model"])
        settings = self._settings | ({"model": base.name} if base.is_absolute() else {})
        evaluations = list(map(scores_of, self._evaluations))
        return self._record() | {"settings": settings, "evaluations": evaluations}

    def _say_stopped(self) -> None:
        if processes.is_leader():
            print(self._stopped(), file=sys.stderr, flush=True)

    def _stopped(self) -> str:
        if not self._saved:
            return "Stopped before the first step, so there is no checkpoint."
        again = "again, without overwrite," if self._options.overwrite else "again"
        return (
            f"Stopped after step {self._saved:,} of {self._steps:,}. Its checkpoint is saved in "
            f"{self._folder.path}: run the same {again} to resume."
        )

    def _say(self, text: object) -> None:
        if self._shown:
            tqdm.write(str(text), file=sys.stderr)


def _as_trained(model: Model, dataset: Dataset, options: TrainingOptions) -> Model:
    """The model that the run makes, but for its weights."""
    if model.tokenizer and any(example.turn_end for example in dataset.examples):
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


def _in_any_process(flag: bool) -> bool:
    return bool(processes.gather(jnp.array([flag])).any()) if processes.several() else flag


def _too_large(row: Example, options: TrainingOptions, needed: float, free: float) -> GemmaJaxError:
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
        "shorter rows; or ",
        Option("max_length"),
        ", which cuts their ends.",
    )


def _diverged(step: int, loss: float, folder: RunFolder) -> GemmaJaxError:
    what = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
    problem = f"The {what} at step {step:,}, so training stopped."
    kept = min(folder.steps(), default=None)  # A later one has the weights that just failed.
    if not kept:
        return GemmaJaxError(
            f"{problem} No checkpoint had been saved. Try a lower ", Option("learning_rate"), "."
        )
    folder.keep_only(kept)
    return GemmaJaxError(
        f"{problem} The checkpoint of step {kept:,} is kept in {folder.path}. Go on from it with ",
        Option("resume", True),
        " and a lower ",
        Option("learning_rate"),
        ", or start again with ",
        Option("overwrite", True),
        ".",
    )
