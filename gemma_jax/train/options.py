"""The options of `finetune`, and which of them each method takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gemma_jax.api.adapters import unmerged
from gemma_jax.api.options import MAX_SEQUENCES, GenerationOptions
from gemma_jax.data.template import PromptTemplate
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import Params, named_tensors
from gemma_jax.option_table import OptionTable, option
from gemma_jax.train.lora import Lora

_MAX_STEPS = 2**31 - 1  # optax counts them in an int32.
_MAX_SIZE = 2**16  # Of a batch or a rank. A larger one is a typo, which would fill the memory.
_ROWS_PER_BATCH = 4

_SAMPLING = {"max_new_tokens": 256, "temperature": 1.0} | dict.fromkeys(
    ("top_k", "top_p", "min_p", "stop", "json_schema", "regex", "choices")
)
# The options that not every method takes, with their defaults.
_METHOD_OPTIONS: dict[str, dict[str, object]] = {
    "sft": dict.fromkeys(("max_length", "dropout", "pack", "eval_max_new_tokens")),
    "dpo": {"max_length": None, "beta": 0.1, "loss_type": "sigmoid"},
    "grpo": {"beta": 0.0, "loss_type": "dapo", "num_generations": 8, **_SAMPLING},
    "distill": {"max_length": None, "dropout": None, "beta": 1.0, **_SAMPLING},
}
# What a method does anyway, so asking for it is no error.
_IMPLIED: dict[str, dict[str, object]] = {
    "dpo": {"pack": True, "dropout": 0, "eval_max_new_tokens": 0},
    "grpo": {"pack": True, "dropout": 0},
    "distill": {"pack": True},
}
_LOSS_TYPES = {"dpo": ("sigmoid", "ipo", "hinge"), "grpo": ("dapo", "grpo", "dr_grpo")}
# For a LoRA, and for a full fine-tune.
_LEARNING_RATES = {
    "sft": (2e-4, 2e-5),
    "dpo": (5e-5, 1e-6),
    "grpo": (1e-4, 1e-6),
    "distill": (2e-4, 2e-5),
}


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(OptionTable):
    method: str = option("sft", str, "what is optimised", choices=tuple(_METHOD_OPTIONS))
    steps: int | None = option(
        None, int, "optimiser steps (default: as many as the epochs take)", low=1, high=_MAX_STEPS
    )
    epochs: float | None = option(
        None, float, "passes over the data (default: 1)", above_zero=True, high=_MAX_STEPS
    )
    batch_size: int = option(
        None,
        int,
        "examples in a batch, over all devices; GRPO counts completions (default: 4 rows' worth)",
        low=1,
        high=_MAX_SIZE,
    )
    accumulate: int = option(1, int, "batches whose gradients make one step", low=1, high=_MAX_SIZE)
    max_length: int | None = option(
        None, int, "cut each example to so many tokens (default: none is cut)", low=1
    )
    pack: bool = option(False, bool, "lay a step's examples end to end, for the same loss sooner")
    template: str | None = option(
        None, str, "make each prompt from this text and a row's {fields}", metavar="TEXT"
    )
    chat: bool = option(False, bool, "put prompts and completions into the chat template")
    control_tokens: bool = option(
        False, bool, "in an answer, learn a name such as <end_of_turn> as the token, not as text"
    )
    seed: int = option(0, int, "for the adapter's first values and the order of the examples")

    loss_type: str | None = option(
        None, str, "DPO: sigmoid (default), ipo or hinge; GRPO: dapo (default), grpo or dr_grpo"
    )
    beta: float | None = option(
        None,
        float,
        "the weight of the KL term (default: DPO 0.1, GRPO 0); in distillation, from 0 for the "
        "forward KL to 1 for the reverse (default: 1)",
    )
    num_generations: int | None = option(
        None, int, "GRPO's completions for each prompt (default: 8)", low=2, high=MAX_SEQUENCES
    )
    max_new_tokens: int | None = option(
        None, int, "the longest completion that is sampled (default: 256)", low=1
    )
    temperature: float | None = option(
        None, float, "of the samples, and of the loss (default: 1)", above_zero=True, high=1e6
    )
    top_k: int | None = option(None, int, "sample from the K likeliest tokens", low=1, metavar="K")
    top_p: float | None = option(
        None, float, "sample from the likeliest that sum to P", high=1, metavar="P"
    )
    min_p: float | None = option(
        None, float, "drop tokens under P times the likeliest", high=1, metavar="P"
    )
    stop: object = option(None, object, "end a sample here", repeatable=True, metavar="TEXT")
    json_schema: object = option(None, object, "sample JSON that fits this", metavar="JSON")
    regex: str | None = option(None, str, "sample text that matches this", metavar="PATTERN")
    choices: object = option(None, object, "sample one of these", repeatable=True, metavar="TEXT")

    full: bool = option(False, bool, "train every weight, in place of a LoRA adapter")
    rank: int | None = option(None, int, "LoRA's rank (default: 8)", low=1, high=_MAX_SIZE)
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
        None, float, "its peak (default for LoRA: 2e-4, DPO 5e-5, GRPO 1e-4)", above_zero=True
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
    patience: int | None = option(
        None, int, "end after so many evaluations with no new best, and keep the best", low=1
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
        "early_stopping_patience": "patience",
        "eval_steps": "eval_every",
        "gradient_accumulation_steps": "accumulate",
        "gradient_checkpointing": "remat",
        "lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "lr": "learning_rate",
        "lr_scheduler_type": "schedule",
        "max_completion_length": "max_new_tokens",
        "max_seq_length": "max_length",
        "max_steps": "steps",
        "num_train_epochs": "epochs",
        "packing": "pack",
        "per_device_train_batch_size": "batch_size",
        "r": "rank",
        "save_steps": "save_every",
        "target_modules": "modules",
    }
    ADVICE: ClassVar[Mapping[str, str]] = {
        "epsilon": "Leave it out: each rollout makes one update, so nothing is clipped.",
        "ref_model": "Leave it out: the reference is the model as the run began.",
        "reward_funcs": "Did you mean rewards?",
        "reward_weights": "Multiply by the weight inside each reward function.",
        "teacher_model": "Did you mean teacher?",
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
        self._apply_method()
        if self.template is not None:
            PromptTemplate(self.template)  # It refuses one with no slot.
        if self.dropout == 1:
            raise GemmaJaxError(Option("dropout"), " must be below 1, or nothing is learned.")
        if self.full:
            self._check_full()
        else:
            Lora.checked(self.rank or 8, self.alpha, self.modules)  # It refuses an unknown module.

    def given(self, *names: str) -> list[str]:
        """Those of `names` that don't have the table's default."""
        specs = self.specs()
        return [name for name in names if getattr(self, name) != specs[name].default]

    def takes(self, name: str) -> bool:
        """Whether the method takes one of the options that not every method does."""
        return name in _METHOD_OPTIONS[self.method]

    def check_arguments(self, rewards: object, teacher: object) -> None:
        for name, value, method in (("rewards", rewards, "grpo"), ("teacher", teacher, "distill")):
            if value is None and self.method == method:
                raise GemmaJaxError(Option("method", method), " needs ", Option(name), ".")
            if value is not None and self.method != method:
                raise GemmaJaxError(Option(name), " is only for ", Option("method", method), ".")

    @property
    def sampling(self) -> dict[str, Any]:
        """Those that are `generate`'s too, and that are set."""
        return {name: getattr(self, name) for name in self.given(*_SAMPLING)}

    @property
    def step_size(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def rows_per_step(self) -> int:
        return self.step_size // (self.num_generations or 1)

    def lora_for(self, params: Params) -> Lora | None:
        """That of the adapter which `params` has, if it has one."""
        if self.full:
            return None
        wanted = Lora.checked(self.rank or 8, self.alpha, self.modules, named_tensors(params))
        if not (adapter := unmerged(params)):
            return wanted
        found = Lora.of(adapter)
        for name in ("rank", "alpha", "modules"):
            given = getattr(self, name) is not None
            if given and getattr(wanted, name) != getattr(found, name):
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

    def step_count(self, rows: int) -> int:
        steps = self.steps or self._steps_of_epochs(rows)
        if (self.warmup_steps or 0) >= steps:
            raise GemmaJaxError(
                Option("warmup_steps"), f" must be fewer than the run's steps ({steps:,})."
            )
        return steps

    def learning_rate_at(self, done: int, steps: int) -> float:
        """After `done` of the steps. It is never 0, so no step is wasted."""
        peak = self.learning_rate or _LEARNING_RATES[self.method][self.full]
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if done < warmup:
            return peak * (done + 1) / (warmup + 1)
        progress = (done - warmup) / (steps - warmup)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return peak * {"cosine": cosine, "linear": 1 - progress, "constant": 1}[self.schedule]

    def _apply_method(self) -> None:
        """Refuse the other methods' options, and fill in the defaults of this one's."""
        for method, names in _METHOD_OPTIONS.items():
            foreign = [name for name in self.given(*names) if not self.takes(name)]
            implied = _IMPLIED.get(self.method, {})
            if given := [name for name in foreign if getattr(self, name) != implied.get(name)]:
                raise GemmaJaxError(
                    Option(given[0]),
                    " isn't an option of ",
                    Option("method", self.method),
                    ". Leave it out, or pass ",
                    Option("method", method),
                    ".",
                )
        for name, default in _METHOD_OPTIONS[self.method].items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        group = self.num_generations or 1
        object.__setattr__(self, "batch_size", self.batch_size or _ROWS_PER_BATCH * group)
        generation = GenerationOptions(**self.sampling)
        for name in self.sampling:  # As plain values, which a checkpoint can record.
            object.__setattr__(self, name, getattr(generation, name))

        loss_types = _LOSS_TYPES.get(self.method)
        if loss_types and self.loss_type not in loss_types:
            known = ", ".join(loss_types)
            raise GemmaJaxError(
                Option("loss_type"), f" must be one of {known}, not {self.loss_type!r}."
            )
        if self.method == "dpo" and not self.beta:
            raise GemmaJaxError(Option("beta"), " must be above 0, or DPO learns nothing.")
        if self.method == "distill" and (self.beta or 0) > 1:
            raise GemmaJaxError(Option("beta"), " must be between 0 and 1 for distillation.")
        if self.step_size % group:
            raise GemmaJaxError(
                Option("batch_size"),
                " times ",
                Option("accumulate"),
                f" is a step's completions ({self.step_size:,}), so it must be a multiple of ",
                Option("num_generations"),
                f" ({group}).",
            )

    def _steps_of_epochs(self, rows: int) -> int:
        trained_on = math.ceil(rows * (self.epochs or 1))
        steps = math.ceil(trained_on / self.rows_per_step)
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
