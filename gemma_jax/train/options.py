"""The settings of a training run. The command's flags and their help are made from this table."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from gemma_jax.errors import GemmaJaxError, real_number, whole_number
from gemma_jax.train.lora import Lora

_CHOICES = {"schedule": ("cosine", "linear", "constant"), "format": ("peft", "hf", "orbax")}
_MAY_BE_ZERO = ("warmup_steps", "seed", "weight_decay", "eval_max_new_tokens")


def _option(default: Any, kind: type, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"type": kind, "help": text})


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int | None = _option(None, int, "optimiser steps (default: as many as the epochs take)")
    epochs: float | None = _option(None, float, "passes over the data (default: 1)")
    batch_size: int = _option(4, int, "examples in memory at once, over all devices")
    accumulate: int = _option(1, int, "batches whose gradients make one step")
    max_length: int | None = _option(None, int, "tokens kept of an example (default: 1024)")
    chat: bool = _option(False, bool, "put prompts and completions into the chat template")
    seed: int = _option(0, int, "for the adapter's first values and the order of the examples")

    full: bool = _option(False, bool, "train every weight, in place of a LoRA adapter")
    rank: int | None = _option(None, int, "LoRA's rank (default: 8)")
    alpha: float | None = _option(None, float, "LoRA's alpha (default: twice the rank)")
    modules: str | Sequence[str] | None = _option(
        None, str, "where LoRA goes, such as q_proj,v_proj (default: all seven projections)"
    )

    learning_rate: float | None = _option(None, float, "its peak (default: 2e-4; 2e-5 if full)")
    schedule: str = _option("cosine", str, "after the warm-up: cosine, linear or constant")
    warmup_steps: int | None = _option(None, int, "steps of warm-up (default: a twentieth)")
    weight_decay: float = _option(0.0, float, "AdamW's decay, for matrices only")
    max_grad_norm: float = _option(1.0, float, "the gradient is clipped to this norm")
    remat: bool | None = _option(
        None, bool, "recompute layers to save memory (default: all, or on a CPU some)"
    )

    eval_every: int | None = _option(None, int, "steps between evaluations (default: 100)")
    eval_max_new_tokens: int | None = _option(
        None, int, "tokens generated for a held-out prompt; 0 for the loss alone (default: 64)"
    )
    save_every: int = _option(100, int, "steps between checkpoints")
    format: str | None = _option(
        None, str, "peft for an adapter, hf or orbax for a model (default: peft; hf if full)"
    )
    resume: bool = _option(False, bool, "go on from the checkpoint though the settings changed")
    overwrite: bool = _option(False, bool, "start again, and replace an earlier run's result")
    progress: bool = _option(True, bool, "show a progress bar and the evaluations")

    @classmethod
    def checked(cls, **given: Any) -> Self:
        """Options from a user. None stands for the default."""
        kinds = {field.name: field.metadata["type"] for field in dataclasses.fields(cls)}
        if unknown := sorted(given.keys() - kinds.keys()):
            raise GemmaJaxError(f"finetune has no option {unknown[0]}. It has {', '.join(kinds)}.")
        given = {n: _checked(n, kinds[n], value) for n, value in given.items() if value is not None}
        options = cls(**given)
        if options.steps and options.epochs:
            raise GemmaJaxError("Give steps or epochs, not both.")
        if options.resume and options.overwrite:
            raise GemmaJaxError("Give resume or overwrite, not both.")
        if options.full and (unused := sorted(given.keys() & {"rank", "alpha", "modules"})):
            raise GemmaJaxError(f"{unused[0]} is for LoRA. Leave it out of a full fine-tune.")
        if options.full and options.format == "peft":
            raise GemmaJaxError("A full fine-tune makes no adapter. Use the format hf or orbax.")
        _ = options.lora  # Refuses an unknown module.
        return options

    @property
    def lora(self) -> Lora | None:
        return None if self.full else Lora.checked(self.rank or 8, self.alpha, self.modules)

    @property
    def output_format(self) -> str:
        return self.format or ("hf" if self.full else "peft")

    def step_count(self, examples: int) -> int:
        seen = examples * (self.epochs or 1)
        steps = self.steps or math.ceil(seen / (self.batch_size * self.accumulate))
        if (self.warmup_steps or 0) >= steps:
            raise GemmaJaxError(f"warmup_steps must be fewer than the run's {steps:,} steps.")
        return steps


def _checked(name: str, kind: type, value: Any) -> Any:
    if kind is int:
        return whole_number(name, value, 0 if name in _MAY_BE_ZERO else 1)
    if kind is float:
        if real_number(name, value, 0) == 0 and name not in _MAY_BE_ZERO:
            raise GemmaJaxError(f"{name} must be above 0.")
        return float(value)
    if kind is bool and not isinstance(value, bool):
        raise GemmaJaxError(f"{name} must be True or False, not {value!r}.")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise GemmaJaxError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}.")
    return value
