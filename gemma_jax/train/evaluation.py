"""`Evaluation`: the model's scores on held-out rows, and what it wrote for their prompts."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

Sample = dict[str, str | None]
Metrics = dict[str, float]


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


def metrics_line(evaluation: Evaluation) -> Metrics:
    values = {"loss": evaluation.loss, "exact_match": evaluation.exact_match} | evaluation.metrics
    known = {f"eval_{name}": value for name, value in values.items() if value is not None}
    return {"step": evaluation.step, **known}


def to_record(evaluation: Evaluation) -> dict[str, Any]:
    """For a run's folder, which may be shared, so it has no samples."""
    record = dataclasses.asdict(dataclasses.replace(evaluation, samples=[]))
    return {name: value for name, value in record.items() if value not in ([], {})}


def from_record(record: dict[str, Any]) -> Evaluation:
    """Only those of 0.1.0 and 0.2.0 have samples."""
    names = (field.name for field in dataclasses.fields(Evaluation))
    return Evaluation(**{name: record[name] for name in names if name in record})
