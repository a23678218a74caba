"""The settings of a training run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gemma_jax.api.adapters import unmerged
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import Params, named_tensors
from gemma_jax.option_table import OptionTable, option
from gemma_jax.train.lora import Lora

_MAX_STEPS = 2**31 - 1  # optax counts them in an int32.
_LARGEST_SIZE = 2**16  # Of a batch or a rank. One beyond it is a slip, which would fill the memory.


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(OptionTable):
    steps: int | None = option(
        None, int, "optimiser steps (default: as many as the epochs take)", low=1, high=_MAX_STEPS
    )
    epochs: float | None = option(
        None, float, "passes over the data (default: 1)", above_zero=True, high=_MAX_STEPS
    )
    batch_size: int = option(
        4, int, "examples in memory at once, over all devices", low=1, high=_LARGEST_SIZE
    )
    accumulate: int = option(
        1, int, "batches whose gradients make one step", low=1, high=_LARGEST_SIZE
    )
    max_length: int | None = option(
        None, int, "cut each example to so many tokens (default: none is cut)", low=1
    )
    chat: bool = option(False, bool, "put prompts and completions into the chat template")
    control_tokens: bool = option(
        False, bool, "in an answer, learn a name such as <end_of_turn> as the token, not as text"
    )
    seed: int = option(0, int, "for the adapter's first values and the order of the examples")

    full: bool = option(False, bool, "train every weight, in place of a LoRA adapter")
    rank: int | None = option(None, int, "LoRA's rank (default: 8)", low=1, high=_LARGEST_SIZE)
    alpha: float | None = option(
        None, float, "LoRA's alpha (default: twice the rank)", above_zero=True
    )
    modules: str | Sequence[str] | None = option(
        None, object, "where LoRA goes, such as q_proj,v_proj (default: all seven projections)"
    )
    dropout: float | None = option(
        None, float, "the share of LoRA's inputs that are zeroed in training (default: 0)", high=1
    )

    learning_rate: float | None = option(
        None, float, "its peak (default: 2e-4; 2e-5 if full)", above_zero=True
    )
    schedule: str = option(
        "cosine", str, "after the warm-up", choices=("cosine", "linear", "constant")
    )
    warmup_steps: int | None = option(None, int, "steps of warm-up (default: a twentieth)")
    weight_decay: float = option(0.0, float, "AdamW's decay, for matrices only")
    max_grad_norm: float = option(
        1.0, float, "the gradient is clipped to this norm", above_zero=True
    )
    remat: bool | None = option(
        None, bool, "recompute layers to save memory (default: all, or on a CPU some)"
    )

    eval_every: int | None = option(None, int, "steps between evaluations (default: 100)", low=1)
    eval_max_new_tokens: int | None = option(
        None, int, "tokens generated for a held-out prompt; 0 for the loss alone (default: 64)"
    )
    save_every: int = option(100, int, "steps between checkpoints", low=1)
    format: str | None = option(
        None,
        str,
        "peft for an adapter; hf, orbax or gguf for a model (default: peft; hf if full)",
        choices=("peft", "hf", "orbax", "gguf"),
    )
    resume: bool = option(False, bool, "go on from the checkpoint though the settings changed")
    overwrite: bool = option(False, bool, "start again, and replace an earlier run's result")
    progress: bool = option(True, bool, "show an example, a progress bar and the evaluations")

    RENAMED: ClassVar[Mapping[str, str]] = {
        "eval_steps": "eval_every",
        "gradient_accumulation_steps": "accumulate",
        "gradient_checkpointing": "remat",
        "lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "lr": "learning_rate",
        "lr_scheduler_type": "schedule",
        "max_seq_length": "max_length",
        "max_steps": "steps",
        "num_train_epochs": "epochs",
        "per_device_train_batch_size": "batch_size",
        "r": "rank",
        "save_steps": "save_every",
        "target_modules": "modules",
    }

    @classmethod
    def checked(cls, **given: Any) -> Self:
        """Options from a user. None stands for the default."""
        defaults = {name: spec.default for name, spec in cls.specs().items()}
        return cls.of(
            {name: defaults.get(name) if value is None else value for name, value in given.items()}
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in (("steps", "epochs"), ("resume", "overwrite")):
            if getattr(self, first) and getattr(self, second):
                raise GemmaJaxError("Give ", Option(first), " or ", Option(second), ", not both.")
        if self.dropout == 1:
            raise GemmaJaxError(Option("dropout"), " must be below 1, or nothing is learned.")
        if self.full:
            self._check_full()
        _ = self.lora  # Refuses an unknown module.

    @property
    def lora(self) -> Lora | None:
        return None if self.full else Lora.checked(self.rank or 8, self.alpha, self.modules)

    def lora_for(self, params: Params) -> Lora | None:
        """That of the adapter which `params` has, if it has one."""
        if self.full:
            return None
        asked = Lora.checked(self.rank or 8, self.alpha, self.modules, named_tensors(params))
        if not (held := unmerged(params)):
            return asked
        found = Lora.of(held)
        for name in ("rank", "alpha", "modules"):
            given = getattr(self, name) is not None
            if given and getattr(asked, name) != getattr(found, name):
                raise GemmaJaxError(
                    "This model has an unmerged adapter with another ",
                    Option("rank"),
                    ", ",
                    Option("alpha"),
                    " or ",
                    Option("modules"),
                    ". Leave them out to train it further, or save the model and load it to merge.",
                )
        return found

    @property
    def output_format(self) -> str:
        return self.format or ("hf" if self.full else "peft")

    def step_count(self, examples: int) -> int:
        steps = self.steps or self._steps_of_epochs(examples)
        if (self.warmup_steps or 0) >= steps:
            raise GemmaJaxError(
                Option("warmup_steps"), f" must be fewer than the run's steps ({steps:,})."
            )
        return steps

    def _steps_of_epochs(self, examples: int) -> int:
        trained_on = math.ceil(examples * (self.epochs or 1))
        steps = math.ceil(trained_on / (self.batch_size * self.accumulate))
        if steps > _MAX_STEPS:
            raise GemmaJaxError(
                Option("epochs", self.epochs),
                f" makes {steps:,} steps, and {_MAX_STEPS:,} is the limit. Give fewer.",
            )
        return steps

    def _check_full(self) -> None:
        for name in ("alpha", "dropout", "modules", "rank"):
            if getattr(self, name) is not None:
                raise GemmaJaxError(Option(name), " is for LoRA. Leave it out of a full fine-tune.")
        if self.format == "peft":
            raise GemmaJaxError(
                "A full fine-tune makes no adapter. Use ",
                Option("format", "hf"),
                " or ",
                Option("format", "orbax"),
                ".",
            )
