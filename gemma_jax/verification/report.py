"""What `verify` found."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import TypedDict

from gemma_jax.errors import counted

_SHOWN_TENSORS = 8
_SHOWN_FINDINGS = 24


class Comparison(TypedDict, total=False):
    """How two models' activations and logits differ on the sample."""

    tokens: int
    activations: dict[str, float]
    first_parting: str | None
    kl_divergence: float
    top1_agreement: float


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. It prints as a summary, and is true if the model is sound.

    Attributes:
        models: The names of the one or two models.
        problems: What makes the model unsound, or the two models different.
        warnings: What is worth knowing, but leaves the model sound.
        tensors: Statistics of each tensor by name and, for two models, its differences.
        adapter: For each tensor that an adapter changes, the relative size of the update
            ("change") and the share of it that rounding loses ("lost").
        generations: For one model, each sample's "prompt" and "output".
        comparison: For two models, "tokens", "activations", "first_parting" (the first layer that
            diverges), "kl_divergence" and "top1_agreement".

    Example:
        >>> report = gj.verify("demo", model)
        >>> report.problems, report.comparison["top1_agreement"]
        ([], 1.0)
    """

    models: list[str]
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tensors: dict[str, dict[str, float]] = field(default_factory=dict)
    adapter: dict[str, dict[str, float]] = field(default_factory=dict)
    generations: list[dict[str, str | list[int]]] = field(default_factory=list)
    comparison: Comparison = field(default_factory=lambda: Comparison())

    @property
    def sound(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.sound

    def to_dict(self) -> dict[str, object]:
        """Plain JSON values, with None for a number that isn't finite.

        Example:
            >>> gj.verify("demo", model).to_dict()["sound"]
            True
        """
        text = json.dumps({"sound": self.sound, **dataclasses.asdict(self)})
        return json.loads(text, parse_constant=lambda _: None)

    def __repr__(self) -> str:
        lines = [" against ".join(self.models)]
        outliers = "largest {largest:.3g}, {ratio:.0f} x its RMS, {outliers:,} outliers"
        lines += _table("Weights that stand out (all are kept)", self.tensors, "ratio", outliers)
        changes = "by {change:.2%}; rounding loses {lost:.0%} of that"
        lines += _table("Changed by the adapter", self.adapter, "change", changes)
        lines += _table("Differences", self.tensors, "difference", "{difference:.2e} of its size")
        for sample in self.generations:
            lines.append(f"Generated: {sample['prompt']!r} -> {sample['output']!r}")
        if found := self.comparison:
            where = f"at {found['first_parting']}" if found["first_parting"] else "nowhere"
            lines.append(
                f"On {counted(found['tokens'], 'token')}: KL divergence "
                f"{found['kl_divergence']:.3g}, top-1 agreement {found['top1_agreement']:.1%}, "
                f"activations part {where}"
            )
        for label, messages in (("Warning", self.warnings), ("Problem", self.problems)):
            lines += [f"{label}: {message}" for message in messages[:_SHOWN_FINDINGS]]
            if len(messages) > _SHOWN_FINDINGS:
                lines.append(f"... and {len(messages) - _SHOWN_FINDINGS} more, which --json lists")
        return "\n".join([*lines, "Sound." if self.sound else "NOT sound."])


def _table(title: str, rows: dict[str, dict[str, float]], key: str, template: str) -> list[str]:
    names = sorted((name for name in rows if rows[name].get(key)), key=lambda n: -rows[n][key])
    if not names:
        return []
    count = f", the top {_SHOWN_TENSORS} of {len(names)}" if len(names) > _SHOWN_TENSORS else ""
    return [
        f"{title}{count}:",
        *(f"  {n:32} {template.format(**rows[n])}" for n in names[:_SHOWN_TENSORS]),
    ]
