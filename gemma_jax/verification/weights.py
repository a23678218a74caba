"""Checks that run nothing: one model's weights, and two models' settings and tensors compared."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemma_jax.checkpoints.checkpoint import (
    Checkpoint,
    config_differences,
    exported_stop_ids,
    first_few,
    pieces_without_rows,
)
from gemma_jax.checkpoints.gguf.write import with_query_scalar
from gemma_jax.checkpoints.hf.towers import Towers, open_towers
from gemma_jax.checkpoints.stream import (
    MAX_UPDATE_LOSS,
    convert_rows,
    in_order,
    measure_update,
    rounding_to,
    share_lost,
)
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor
from gemma_jax.checkpoints.tensor_names import tower_key
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.weights import Role
from gemma_jax.verification.report import Report

OUTLIER = 20  # Times the RMS of the block of rows that it lies in.

# The share of a tensor's size by which storing it can move it, with room for rounding twice.
_FLOAT_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-10}
_FLOAT32_ROUNDING = 1e-5
_SWAP_LIMIT = 16  # Tensors that may be searched for in other places.

_BIG = 1e15  # It stands for a tower's infinite bound, and its square fits float32.


class TensorPair(NamedTuple):
    first: Tensor
    second: Tensor
    role: Role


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
        name for name, figures in report.adapter.items() if figures["lost"] > MAX_UPDATE_LOSS
    ]:
        report.warnings.append(
            f"Merging into {quantize or dtype.name} loses most of the adapter's update in "
            f"{first_few(lost)}. load keeps it unmerged, and an export holds it in float32."
        )


def _tolerance(tensor: Tensor) -> float:
    """The relative difference that the way in which it is stored can explain."""
    if tensor.bits:
        return min(0.7, max(0.03, 3.2 / 2**tensor.bits))
    return _FLOAT_ROUNDING.get(tensor.dtype.name, _FLOAT32_ROUNDING)


def with_query_scale_of(b: Checkpoint, a: Checkpoint) -> Checkpoint:
    """`a` with `b`'s query scale, if `b`'s weights make up for the change, as in our GGUF files."""
    rescaled = with_query_scalar(a, b.config.query_scalar)
    changed = [name for name, tensor in a.tensors.items() if rescaled.tensors[name] is not tensor]
    if not changed or changed[0] not in b.tensors:
        return a
    before, after, theirs = (each.tensors[changed[0]] for each in (a, rescaled, b))
    if before.shape != theirs.shape:
        return a
    gap_before, gap_after = (_difference(x, theirs, 0.0)["difference"] for x in (before, after))
    if gap_before <= gap_after:
        return a
    tensors = {  # Each keeps the dtype that says how coarsely it was stored.
        name: dataclasses.replace(tensor, dtype=a.tensors[name].dtype)
        for name, tensor in rescaled.tensors.items()
    }
    return dataclasses.replace(rescaled, tensors=tensors)


def compare_settings(report: Report, a: Checkpoint, b: Checkpoint, text: str) -> None:
    for name, (ours, theirs) in config_differences(a.config, b.config).items():
        harmless = name in ("context_length", "tied_head")  # The heads are compared as tensors.
        if name == "vocab_size":  # Formats pad the embedding differently.
            known = [each.tokenizer for each in (a, b) if each.tokenizer]
            rows = min(a.config.vocab_size, b.config.vocab_size)
            harmless = bool(known) and not any(pieces_without_rows(each, rows) for each in known)
        findings = report.warnings if harmless else report.problems
        findings.append(_config_finding(name, ours, theirs))
    stops = exported_stop_ids(a), exported_stop_ids(b)
    if set(stops[0]) != set(stops[1]):
        report.warnings.append(f"The stop ids differ: {stops[0]} against {stops[1]}.")
    if a.tokenizer and b.tokenizer:
        if a.tokenizer.encode_prompt(text) != b.tokenizer.encode_prompt(text):
            report.problems.append("The tokenizers give different ids for the sample text.")
        if a.tokenizer.chat_template != b.tokenizer.chat_template:
            report.warnings.append("The chat templates differ.")


def _config_finding(name: str, ours: object, theirs: object) -> str:
    return f"The configs differ in {name}: {ours!r:.200} against {theirs!r:.200}."


def compare_tensors(report: Report, a: Checkpoint, b: Checkpoint) -> float:
    """Returns the largest difference that rounding explains."""
    if not (a.config.tied_head and b.config.tied_head):
        a, b = a.untied(), b.untied()
    pairs = {
        name: TensorPair(a.tensors[name], b.tensors[name], spec.role)
        for name, spec in a.specs.items()
        # Where they aren't comparable the configs differ, which is reported.
        if name in b.tensors and _comparable(spec.role, a.tensors[name], b.tensors[name])
    }
    return _compare_pairs(report, pairs, b.name, a.config.norm_offset)


def _compare_pairs(
    report: Report, pairs: dict[str, TensorPair], second_name: str, norm_offset: float
) -> float:
    """Returns the largest difference that rounding explains."""
    explained = 0.0
    dropped, unexplained = [], []
    for name, (first, second, role) in pairs.items():
        figures = _difference(first, second, norm_offset if role == "norm" else 0.0)
        report.tensors.setdefault(name, {}).update(figures)
        if figures.get("update_held", 1) < 0.5:
            dropped.append(name)
        elif figures["difference"] > max(_tolerance(first), _tolerance(second)):
            unexplained.append(name)
        else:
            explained = max(explained, figures["difference"])
    if dropped:
        report.problems.append(
            f"The adapter's update is missing from {second_name} in {first_few(dropped)}: it was "
            "dropped, or rounded away."
        )
    for name in unexplained:
        others = {other: pairs[other].first for other in unexplained[:_SWAP_LIMIT] if other != name}
        cause = _cause(pairs[name], others)
        report.problems.append(
            f"{name} differs by {report.tensors[name]['difference']:.2%} of its size, more than "
            f"rounding explains{cause}."
        )
    return explained


def _comparable(role: Role, first: Tensor, second: Tensor) -> bool:
    if role == "table":  # Formats pad the vocabulary differently.
        return first.shape[1:] == second.shape[1:]
    return first.shape == second.shape


def _difference(first: Tensor, second: Tensor, offset: float) -> dict[str, float]:
    shorter = min(first, second, key=lambda tensor: tensor.shape[0])
    base = first.base if first.base and first.base.shape == shorter.shape else None

    def measure(rows: slice) -> np.ndarray:
        x, y = first.floats(rows), second.floats(rows)
        gap = y - x
        along = update = 0.0
        size = max(_dot(x, x), _dot(x + offset, x + offset) if offset else 0.0)
        if base:
            change = x - base.floats(rows)
            along, update = _dot(gap, change), _dot(change, change)
        return np.array([np.abs(gap).max(), _dot(gap, gap), size, along, update])

    parts = np.stack(list(in_order(measure, shorter.blocks())))
    _, gap, size, along, update = parts.sum(0).tolist()
    figures = {"difference": math.sqrt(gap / size) if size else float(gap > 0)}
    figures["largest_difference"] = float(parts[:, 0].max())
    # Noise in `second` leaks into this projection, so use it only where the update stands out.
    noise = gap / math.prod(shorter.shape)
    if update > max(100 * noise, _FLOAT32_ROUNDING**2 * size / 100):
        figures["update_held"] = 1 + along / update
    return figures


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.multiply(x, y, dtype=np.float64).sum())


def _cause(pair: TensorPair, others: dict[str, Tensor]) -> str:
    """The usual faults of converters, looked for in the top left corner."""

    def corner(tensor: Tensor) -> np.ndarray:
        rows = tensor.read(slice(0, min(side, tensor.shape[0]))).astype(FLOAT32)
        return rows[..., :side]

    def close(x: np.ndarray, y: np.ndarray) -> bool:
        return x.shape == y.shape and np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)

    first, second, role = pair
    side = min(64, *first.shape)
    tolerance = max(_tolerance(first), _tolerance(second))
    x, y = corner(first), corner(second)
    if close(x, y):
        return ""
    if role != "norm" and close(x.T, y):
        return ": it is transposed"
    if role == "norm" and (close(x + 1, y) or close(y + 1, x)):
        return ": it is off by one, as when a norm's gain is taken for its weight"
    for name, other in others.items():
        if other.shape == second.shape and close(corner(other), y):
            return f": it holds the values of {name}"
    return ""


def check_towers(report: Report, checkpoint: Checkpoint) -> None:
    """Towers are never run. A hub model's aren't checked, since that would download them."""
    if Path(checkpoint.origin.name).is_absolute():
        _checked_towers(report, checkpoint)


def compare_towers(report: Report, a: Checkpoint, b: Checkpoint) -> None:
    if not (a.origin.towers and b.origin.towers):
        if a.origin.towers or b.origin.towers:
            whole, text_only = (a, b) if a.origin.towers else (b, a)
            report.warnings.append(
                f"{whole.name} has vision or audio towers, and {text_only.name} is text only."
            )
        return
    first, second = _checked_towers(report, a), _checked_towers(report, b)
    if first is None or second is None:
        return
    _compare_tower_settings(report, first, second)
    ours, theirs = _tower_tensors(first), _tower_tensors(second)
    pairs = {
        key: TensorPair(tensor, theirs[key], "matrix" if len(tensor.shape) == 2 else "norm")
        for key, tensor in ours.items()
        if key in theirs and tensor.shape == theirs[key].shape
    }
    if unmatched := sorted((ours.keys() | theirs.keys()) - pairs.keys()):
        report.problems.append(
            f"The towers differ in {first_few(unmatched)}: missing, or of another shape."
        )
    _compare_pairs(report, pairs, b.name, norm_offset=0.0)


def _checked_towers(report: Report, checkpoint: Checkpoint) -> Towers | None:
    """Its towers, if it has any and they can all be read."""
    source = checkpoint.origin.towers
    if source is None:
        return None
    try:
        source.check_unchanged()
    except GemmaJaxError as error:  # A loaded model is sound without the files that it came from.
        report.warnings.append(f"The towers of {checkpoint.name} weren't checked: {error}")
        return None
    try:
        towers = open_towers(source, checkpoint.origin.name)
        for key, tensor in towers.tensors.items():
            for rows in tensor.blocks():
                towers.rows(key, rows, FLOAT32)
    except GemmaJaxError as error:
        report.problems.append(f"The towers of {checkpoint.name}: {error}")
        return None
    return towers


def _tower_tensors(towers: Towers) -> dict[str, Tensor]:
    """Under one spelling of the keys, and with the infinite bounds made finite."""

    def finite(tensor: Tensor) -> Tensor:
        return dataclasses.replace(tensor, read=lambda rows: tensor.floats(rows).clip(-_BIG, _BIG))

    return {tower_key(key): finite(tensor) for key, tensor in towers.tensors.items()}


def _compare_tower_settings(report: Report, a: Towers, b: Towers) -> None:
    ours, theirs = _tower_settings(a.config), _tower_settings(b.config)
    # Releases of transformers write different defaults, so a key that one lacks says nothing.
    for name in sorted(ours.keys() & theirs.keys()):
        if ours[name] != theirs[name]:
            report.problems.append(_config_finding(name, ours[name], theirs[name]))
    if a.processor_files and not b.processor_files:
        report.problems.append(
            f"The processor's files are missing ({first_few(a.processor_files)})."
        )
    elif _processor(a) != _processor(b):
        report.warnings.append("The processors' files differ.")


def _tower_settings(config: Mapping[str, object]) -> dict[str, object]:
    """What config.json says of images and audio."""
    settings = {
        key: value
        for key, value in config.items()
        if key.startswith(
            ("image_", "video_", "audio_token", "boi_", "eoi_", "boa_", "eoa_", "mm_")
        )
    }
    for name in ("vision_config", "audio_config"):
        if isinstance(part := config.get(name), dict):
            keys = [key for key in part if not key.endswith(("dtype", "_version", "_name_or_path"))]
            settings |= {f"{name}.{key}": part[key] for key in keys}
    if isinstance(text := config.get("text_config"), dict):
        keys = [key for key in ("use_bidirectional_attention", "pad_token_id") if key in text]
        settings |= {f"text_config.{key}": text[key] for key in keys}
    return settings


def _processor(towers: Towers) -> dict[str, object]:
    return {name: json.loads(data) for name, data in towers.processor_files.items()}
