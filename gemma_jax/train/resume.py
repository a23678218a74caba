"""What a run's weights depend on, and whether a checkpoint belongs to this run."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import jax

from gemma_jax.api.fingerprint import recorded, weights_digest
from gemma_jax.checkpoints.sources import lasting_name
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.ops.weights import stored_mode
from gemma_jax.train.objectives.base import Objective
from gemma_jax.train.trainer import Trainer

Settings = dict[str, Any]

# Settings that a checkpoint's weights don't depend on, and those that they can't be used without.
_FREE = ("remat", "eval_every", "eval_max_new_tokens", "save_every", "format", "progress")
_FIXED = ("weights", "config", "full", "rank", "alpha", "modules", "method", "optimizer")


def run_settings(objective: Objective, trainer: Trainer, has_optimizer: bool) -> Settings:
    """As they read back from JSON."""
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
