"""`finetune`: from a user's arguments to a run in its output folder."""

import dataclasses
import datetime
import os
from pathlib import Path
from typing import Any

from gemma_jax import processes
from gemma_jax.api.adapters import check_adapter_base, unmerged
from gemma_jax.api.loaded import refuse_edits
from gemma_jax.api.model import Model
from gemma_jax.checkpoints.checkpoint import first_few
from gemma_jax.checkpoints.peft.factors import AdapterState
from gemma_jax.errors import GemmaJaxError, Option, warn
from gemma_jax.text.sandbox import at_time
from gemma_jax.train.checkpoint import LEGACY_VERSION, RunFolder
from gemma_jax.train.dataset import Data, read_dataset
from gemma_jax.train.loop import Callback, Finetuned, Run, Stop
from gemma_jax.train.options import TrainingOptions


def finetune(
    model: Model,
    data: Data,
    *,
    output: str | os.PathLike[str],
    eval_data: Data | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Finetuned:
    """Train a LoRA adapter, or with `full=True` every weight, and write it to the folder `output`.

    `data` and `eval_data` are each a file, a list of files, a list of rows, a pandas frame or a
    `datasets.Dataset`. `callback` gets the run so far every `eval_every` steps and at the end.
    Calling again resumes a run that was stopped. A model that has an adapter trains that one.
    docs/finetuning.md and `gemma-jax finetune --help` list the options.
    """
    chosen = TrainingOptions.checked(**options)
    _check_arguments(model, chosen, eval_data, callback)
    if model.adapter and not chosen.full:
        chosen = _continuing(model, model.adapter, chosen)
    folder, stop = RunFolder(output), Stop()
    if chosen.output_format == "peft":
        check_adapter_base(model)
        _check_base_is_elsewhere(model, folder)

    with stop.passed_on(), folder.claimed(chosen.overwrite):
        earlier = _earlier_record(folder, chosen)
        # A template may write the date, and must give a resumed run the rows that it began with.
        now = datetime.datetime.now().isoformat(timespec="seconds")
        began = earlier.get("began") or processes.from_leader(now)
        legacy = earlier.get("version") == LEGACY_VERSION
        with at_time(datetime.datetime.fromisoformat(began)):
            dataset = read_dataset(model, data, chosen, legacy=legacy)
            held_out = None
            if eval_data is not None:
                held_out = read_dataset(model, eval_data, chosen, held_out=True, legacy=legacy)
        run = Run(model, dataset, held_out, chosen, folder, began)
        run.start(earlier)
        with stop.listening():
            finished = run.train(callback, stop)
        if finished:
            result = run.publish()
    return result


def _check_arguments(model: Any, options: TrainingOptions, eval_data: Any, callback: Any) -> None:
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
    if callback is not None and not callable(callback):
        raise GemmaJaxError(f"callback must be a function, not {callback!r}.")
    if eval_data is None and options.eval_max_new_tokens is not None:
        raise GemmaJaxError(
            Option("eval_max_new_tokens"), " needs held-out rows. Give ", Option("eval_data"), "."
        )
    if eval_data is None and callback is None and options.eval_every:
        raise GemmaJaxError(
            Option("eval_every"), " needs held-out rows. Give ", Option("eval_data"), "."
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
    if options.dropout is not None:
        return options
    return dataclasses.replace(options, dropout=adapter.settings.get("lora_dropout"))


def _check_base_is_elsewhere(model: Model, folder: RunFolder) -> None:
    base = Path(model.origin.name)
    if base.is_absolute() and folder.replaces(base):
        raise GemmaJaxError(
            f"{folder.path} holds the base itself, which the adapter would replace. Choose another "
            "output folder."
        )


def _earlier_record(folder: RunFolder, options: TrainingOptions) -> dict[str, Any]:
    """Of the checkpoint to resume from. It is empty if the run starts afresh."""
    if folder.steps() and not options.overwrite:
        return folder.restore_record()
    if options.resume:
        raise GemmaJaxError(
            f"{folder.path} has no checkpoint to resume. Leave out ", Option("resume"), "."
        )
    return {}
