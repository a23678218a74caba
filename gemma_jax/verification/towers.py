"""The towers of multimodal models. Their weights and settings are checked, but they aren't run."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from gemma_jax.checkpoints.checkpoint import Checkpoint, first_few
from gemma_jax.checkpoints.hf.towers import Towers, open_towers
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor
from gemma_jax.checkpoints.tensor_names import tower_key
from gemma_jax.errors import GemmaJaxError
from gemma_jax.verification.report import Report
from gemma_jax.verification.weights import TensorPair, compare_pairs

_HUGE = 1e15  # It stands for an infinite bound, and its square fits float32.


def check_towers(report: Report, checkpoint: Checkpoint) -> None:
    """Only for a local model: checking a hub model's towers would have to download them."""
    if Path(checkpoint.origin.name).is_absolute():
        _checked(report, checkpoint)


def compare_towers(report: Report, a: Checkpoint, b: Checkpoint) -> None:
    if not (a.origin.towers and b.origin.towers):
        if a.origin.towers or b.origin.towers:
            whole, text_only = (a, b) if a.origin.towers else (b, a)
            report.warnings.append(
                f"{whole.name} has vision or audio towers, and {text_only.name} is text only."
            )
        return
    first, second = _checked(report, a), _checked(report, b)
    if first is None or second is None:
        return
    _compare_settings(report, first, second)
    ours, theirs = _comparable(first), _comparable(second)
    pairs = {
        key: TensorPair(tensor, theirs[key], "matrix" if len(tensor.shape) == 2 else "norm")
        for key, tensor in ours.items()
        if key in theirs and tensor.shape == theirs[key].shape
    }
    if unmatched := sorted((ours.keys() | theirs.keys()) - pairs.keys()):
        report.problems.append(
            f"The towers differ in {first_few(unmatched)}: missing, or of another shape."
        )
    compare_pairs(report, pairs, b.name, norm_offset=0.0)


def _checked(report: Report, checkpoint: Checkpoint) -> Towers | None:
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


def _comparable(towers: Towers) -> dict[str, Tensor]:
    """Under one spelling of the keys, and with the infinite bounds made finite."""

    def finite(tensor: Tensor) -> Tensor:
        return dataclasses.replace(
            tensor, read=lambda rows: tensor.floats(rows).clip(-_HUGE, _HUGE)
        )

    return {tower_key(key): finite(tensor) for key, tensor in towers.tensors.items()}


def _compare_settings(report: Report, a: Towers, b: Towers) -> None:
    ours, theirs = _settings(a.config), _settings(b.config)
    # Releases of transformers write different defaults, so a key that one lacks says nothing.
    for name in sorted(ours.keys() & theirs.keys()):
        if ours[name] != theirs[name]:
            report.problems.append(
                f"The configs differ in {name}: {ours[name]!r:.200} against {theirs[name]!r:.200}."
            )
    if a.processor_files and not b.processor_files:
        report.problems.append(
            f"The processor's files are missing ({first_few(a.processor_files)})."
        )
    elif _processor(a) != _processor(b):
        report.warnings.append("The processors' files differ.")


def _settings(config: Mapping[str, object]) -> dict[str, object]:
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
