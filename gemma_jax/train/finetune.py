"""`finetune`: from a user's arguments to a run in its output folder."""

import dataclasses
import datetime
import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import optax

from gemma_jax import processes
from gemma_jax.api.adapters import check_adapter_base, unmerged, with_legacy_int4
from gemma_jax.api.loaded import refuse_edits
from gemma_jax.api.model import Model
from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.peft.read import AdapterState
from gemma_jax.data.readers import Data
from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.option_table import shows_options
from gemma_jax.text.sandbox import at_time
from gemma_jax.train.checkpoint import LEGACY_VERSION, RunFolder
from gemma_jax.train.dataset import Dataset, read_dataset
from gemma_jax.train.loop import Finetuned, Run
from gemma_jax.train.objectives.base import Objective, Task
from gemma_jax.train.objectives.distill import Distill
from gemma_jax.train.objectives.dpo import Dpo
from gemma_jax.train.objectives.grpo import Grpo, RewardFunction
from gemma_jax.train.objectives.sft import Supervised
from gemma_jax.train.options import TrainingOptions

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Supervised,
    "dpo": Dpo,
    "grpo": Grpo,
    "distill": Distill,
}


@shows_options(TrainingOptions)
def finetune(
    model: Model,
    data: Data,
    *,
    output: str | os.PathLike[str],
    eval_data: Data | float | None = None,
    rewards: Sequence[RewardFunction] | RewardFunction | None = None,
    teacher: Model | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callback: Callable[[Finetuned], object] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    **options: object,
) -> Finetuned:
    """Train a LoRA adapter, or with `full=True` every weight, and write it to a folder.

    The same call resumes a run that was stopped. If the model has an adapter, that one is trained.

    Args:
        model: The model to start from. It is not changed.
        data: A file, a list of files, a list of rows, a pandas frame or a `datasets.Dataset`.
        output: The folder for the result, the metrics and the checkpoints.
        eval_data: Held-out rows like `data`, or the share of `data` to hold out, such as 0.1.
        rewards: For GRPO, reward functions as TRL calls them. Their scores are summed.
        teacher: For distillation, the model to imitate.
        optimizer: An optax transformation, in place of AdamW and its schedule.
        callback: Gets the run so far, every `eval_every` steps and at the end.
        on_step: Gets each line of `metrics.jsonl` as a dict, so it can be `wandb.log`.
        {options}

    Example:
        >>> rows = [{"prompt": "one two", "completion": " two!"}]
        >>> run = gj.finetune(model, rows, output="run", steps=20, learning_rate=1e-2)
        >>> run.model.generate("one two").text
        ' two!'
    """
    checked = TrainingOptions.checked(**options)
    _check_model(model)
    checked.check_arguments(rewards, teacher)
    _check_arguments(checked, eval_data, teacher, optimizer, callback, on_step)
    if model.adapter and not checked.full:
        checked = _continuing(model, model.adapter, checked)
    folder = RunFolder(output)
    if checked.output_format == "peft":
        check_adapter_base(model)
        _check_base_is_elsewhere(model, folder)

    with folder.claimed(checked.overwrite):
        earlier = folder.record_to_resume(checked)
        # A template may write the date, and must give a resumed run the rows that it began with.
        now = datetime.datetime.now().isoformat(timespec="seconds")
        began = earlier.get("began") or processes.from_leader(now)
        legacy = earlier.get("version") == LEGACY_VERSION
        if legacy:
            model = with_legacy_int4(model)
        with at_time(datetime.datetime.fromisoformat(began)):
            dataset, held_out = _read_data(model, data, eval_data, checked, legacy)
        task = Task(model, checked, dataset, held_out, rewards, teacher)
        run = Run(OBJECTIVES[checked.method](task), optimizer, folder, began, callback, on_step)
        run.start(earlier)
        result = run.train()
    run.signals.raise_received()  # Only now, since SIGTERM would leave the folder's lock behind.
    assert result is not None
    return result


def _read_data(
    model: Model, data: Data, eval_data: Data | float | None, options: TrainingOptions, legacy: bool
) -> tuple[Dataset, Dataset]:
    read_row = OBJECTIVES[options.method].read_row
    dataset = read_dataset(model, data, options, False, legacy, read_row)
    if eval_data is None:
        return dataset, Dataset()
    if isinstance(eval_data, float | int | numbers.Real):
        return dataset.split(float(eval_data), options.seed)
    return dataset, read_dataset(model, eval_data, options, True, legacy, read_row)


def _check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise GemmaJaxError(f"finetune takes a model from load, not a {type(model).__name__}.")
    model.config.check_generates("finetune")
    refuse_edits(model, "fine-tuned")
    if model.tokenizer is None:
        raise GemmaJaxError(
            f"{model.name} has no tokenizer for the data. Load it with the option ",
            Option("tokenizer"),
            ".",
        )


def _check_arguments(
    options: TrainingOptions,
    eval_data: object,
    teacher: object,
    optimizer: object,
    callback: object,
    on_step: object,
) -> None:
    if teacher is not None and not isinstance(teacher, Model):
        raise GemmaJaxError(f"teacher must be a model from load, not {teacher!r:.80}.")
    for name, function in (("callback", callback), ("on_step", on_step)):
        if function is not None and not callable(function):
            raise GemmaJaxError(f"{name} must be a function, not {function!r}.")
    if optimizer is not None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise GemmaJaxError(
                f"optimizer must be such as optax.sgd(1e-3), not {optimizer!r:.80}."
            )
        if given := options.given("learning_rate", "schedule", "warmup_steps", "weight_decay"):
            raise GemmaJaxError(Option(given[0]), " is for the default AdamW. Set it in optimizer.")
    if isinstance(eval_data, numbers.Real) and not 0 < float(eval_data) < 1:
        raise GemmaJaxError(
            Option("eval_data"), f" must be rows, or a share between 0 and 1, not {eval_data}."
        )
    of_evaluation = ["eval_max_new_tokens", "patience"]
    if callback is None:
        of_evaluation.append("eval_every")
    if eval_data is None and (given := options.given(*of_evaluation)):
        raise GemmaJaxError(
            Option(given[0]), " needs held-out rows. Give ", Option("eval_data"), "."
        )


def _continuing(model: Model, adapter: AdapterState, options: TrainingOptions) -> TrainingOptions:
    """The options for a model that has an adapter, whose dropout is the default as in PEFT."""
    if adapter.merged and not unmerged(model.params):
        raise GemmaJaxError(
            "Only plain LoRA on the layers' projections can be trained further, and this adapter "
            f"has none: it is DoRA, or changes only {first_few(adapter.merged)}. Save the model "
            "merged, load that, and train a new adapter."
        )
    if adapter.merged:
        warn(
            f"The adapter's changes to {first_few(adapter.merged)} are kept as they are. Only its "
            "LoRA on the layers' projections is trained further."
        )
    if options.dropout is not None or not options.takes("dropout"):
        return options
    return dataclasses.replace(options, dropout=adapter.settings.get("lora_dropout"))


def _check_base_is_elsewhere(model: Model, folder: RunFolder) -> None:
    base = Path(model.origin.name)
    if base.is_absolute() and folder.replaces(base):
        raise GemmaJaxError(
            f"{folder.path} holds the base itself, which the adapter would replace. Choose another "
            "output folder."
        )
