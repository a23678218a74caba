"""`Objective`: all that the training loop knows of a method."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemma_jax.api.model import Model
from gemma_jax.train.batching import Packing, Padding
from gemma_jax.train.dataset import Dataset
from gemma_jax.train.evaluation import Evaluation, Metrics
from gemma_jax.train.loss import Batch, Loss
from gemma_jax.train.options import TrainingOptions
from gemma_jax.train.rows import Columns, Item, Read, RowReader

Measure = Callable[[Sequence[Batch]], Metrics]  # The loss and its metrics, with no gradient.


@dataclass(frozen=True)
class Task:
    """What `finetune` was given, with its data read."""

    model: Model
    options: TrainingOptions
    dataset: Dataset
    held_out: Dataset | None = None
    rewards: object = None
    teacher: Model | None = None

    @property
    def steps(self) -> int:
        return self.options.step_count(len(self.dataset.items))

    @property
    def all_items(self) -> list[Item]:
        return self.dataset.items + (self.held_out.items if self.held_out else [])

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
