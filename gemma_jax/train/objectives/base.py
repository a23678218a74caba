"""`Objective` is all that the training loop knows of a method, and `Evaluation` its report."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gemma_jax.api.model import Model
from gemma_jax.train.batching import Packing, Padding
from gemma_jax.train.dataset import Columns, Dataset, Item, Read, RowReader
from gemma_jax.train.loss import Batch, Loss, Metrics
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.rollouts import Sample

Measure = Callable[[Sequence[Batch]], Metrics]  # The loss and its metrics, with no gradient.


@dataclass(frozen=True)
class Evaluation:
    """The model's results on `eval_data` after one step.

    Attributes:
        step: The steps taken so far. The first evaluation is at 0.
        loss: The method's loss. It is None for GRPO, and for rows that have no answers.
        exact_match: In supervised training, the share of greedy outputs that equal the answer,
            apart from spaces at the ends.
        samples: A dict for each prompt, with its `prompt`, `output` and `expected` answer. They
            are never written to disk, so a resumed run has none for its earlier evaluations.
        metrics: The method's own, under TRL's names, such as `reward` or `rewards/accuracies`.

    Example:
        >>> rows = [{"prompt": "one two", "completion": " three"}]
        >>> run = gj.finetune(model, rows, eval_data=rows, output="run", steps=1, progress=False)
        >>> [evaluation.step for evaluation in run.evaluations]
        [0, 1]
    """

    step: int
    loss: float | None = None
    exact_match: float | None = None
    samples: list[Sample] = field(default_factory=list, repr=False)
    metrics: Metrics = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [f"Step {self.step:,}"]
        if self.loss is not None:
            parts.append(f"held-out loss {self.loss:.4f}")
        if self.exact_match is not None:
            parts.append(f"exact match {self.exact_match:.0%}")
        if "reward" in self.metrics:
            parts.append(f"held-out reward {self.metrics['reward']:.3g}")
        if "rewards/accuracies" in self.metrics:
            parts.append(f"pairs won {self.metrics['rewards/accuracies']:.0%}")
        lines = [", ".join(parts)]
        for sample in self.samples[:1]:
            lines.append(f"  {(sample['prompt'] or '')[-60:]!r} -> {sample['output']!r:.120}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Task:
    """What `finetune` was given, with its data read."""

    model: Model
    options: TrainingOptions
    dataset: Dataset
    held_out: Dataset = field(default_factory=Dataset)
    rewards: object = None
    teacher: Model | None = None

    @property
    def steps(self) -> int:
        return self.options.step_count(len(self.dataset))

    @property
    def all_items(self) -> list[Item]:
        return self.dataset.items + self.held_out.items

    def items_for(self, step: int) -> list[Item]:
        return self.dataset.for_step(step, self.options.rows_per_step, self.options.seed)


class Objective(abc.ABC):
    loss: Loss
    layout: Padding | Packing

    def __init__(self, task: Task) -> None:
        self.task = task

    @staticmethod
    @abc.abstractmethod
    def read_row(reader: RowReader, columns: Columns) -> Read:
        """The examples of one row of data."""

    @abc.abstractmethod
    def batches(self, step: int, policy: Callable[[], Model]) -> tuple[list[Batch], Metrics]:
        """The passes of a step, counted from 0. `policy` gives the model as it is now."""

    @abc.abstractmethod
    def evaluate(self, step: int, policy: Model, measure: Measure) -> Evaluation:
        """On the held-out rows."""

    def score(self, evaluation: Evaluation) -> float | None:
        """For `patience`. Higher is better."""
        return None if evaluation.loss is None else -evaluation.loss

    def settings(self) -> dict[str, object]:
        """What a resumed run must match, beside the model, the data's tokens and the options."""
        return {}
