"""One model's weights: whether they are finite, which stand out, and what its adapters changed."""

import functools
import math

import numpy as np

from gemma_jax.checkpoints import (
    FLOAT32,
    WORRYING_LOSS,
    Checkpoint,
    convert_rows,
    first_few,
    in_order,
    measure_update,
    pieces_without_rows,
    rounding_to,
    share_lost,
)
from gemma_jax.errors import GemmaJaxError
from gemma_jax.verification.report import Report

OUTLIER = 20  # Times the RMS of the block of rows that it lies in.


def check_weights(report: Report, checkpoint: Checkpoint) -> bool:
    """Whether all are finite. The report keeps the figures of the first model checked."""
    finite = True
    for name, spec in checkpoint.specs.items():
        try:
            figures = _figures(checkpoint, name)
        except GemmaJaxError as error:
            report.problems.append(f"{name} of {checkpoint.name}: {error}")
            finite = False
            continue
        report.tensors.setdefault(name, figures)
        if spec.role != "norm" and not figures["largest"]:
            report.problems.append(f"{name} of {checkpoint.name} is all zeros.")
    return finite


def _figures(checkpoint: Checkpoint, name: str) -> dict[str, float]:
    tensor = checkpoint.tensors[name]

    def measure(rows: slice) -> tuple[float, float, int]:
        sizes = np.abs(convert_rows(checkpoint, name, rows, FLOAT32, None))
        squares = float(np.square(sizes, dtype=np.float64).sum())
        outliers = np.count_nonzero(sizes > OUTLIER * math.sqrt(squares / sizes.size))
        return float(sizes.max()), squares, int(outliers)

    largest, squares, outliers = zip(*in_order(measure, tensor.blocks()), strict=True)
    rms = math.sqrt(sum(squares) / math.prod(tensor.shape))
    ratio = max(largest) / rms if rms else 0.0
    return {"largest": max(largest), "rms": rms, "ratio": ratio, "outliers": sum(outliers)}


def check_tokenizer(report: Report, checkpoint: Checkpoint) -> None:
    tokenizer, rows = checkpoint.tokenizer, checkpoint.config.vocab_size
    if tokenizer is None:
        report.warnings.append(f"{checkpoint.name} has no tokenizer, so it works only on ids.")
    elif beyond := pieces_without_rows(tokenizer, rows):
        report.problems.append(
            f"The tokenizer of {checkpoint.name} has {tokenizer.vocab_size:,} pieces, but the "
            f"embedding has {rows:,} rows: none for {first_few(beyond)}."
        )
    elif rows - tokenizer.vocab_size > 256:  # More than padding to a round number.
        report.problems.append(
            f"The embedding of {checkpoint.name} has {rows:,} rows, but the tokenizer only "
            f"{tokenizer.vocab_size:,} pieces. It is probably another model's."
        )


def measure_adapter(
    report: Report, checkpoint: Checkpoint, dtype: np.dtype, quantize: str | None
) -> None:
    """Each update's size beside its base, and the share that `dtype` or `quantize` rounds away."""
    rounded = rounding_to(checkpoint, dtype, quantize)
    for name, tensor in checkpoint.tensors.items():
        if tensor.base:
            measure = functools.partial(measure_update, checkpoint, name, rounded=rounded)
            base, update, error = np.sum(list(in_order(measure, tensor.blocks())), 0).tolist()
            change = math.sqrt(update / base) if base else float(update > 0)
            report.adapter[name] = {"change": change, "lost": share_lost(update, error)}
    if lost := [
        name for name, figures in report.adapter.items() if figures["lost"] > WORRYING_LOSS
    ]:
        report.warnings.append(
            f"Merging into {quantize or dtype.name} loses most of the adapter's update in "
            f"{first_few(lost)}. load keeps it unmerged, and an export holds it in float32."
        )
