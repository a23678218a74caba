"""Lays a step's examples out as arrays, one to a row or packed, in few shapes to compile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gemma_jax.ops.target import Target
from gemma_jax.train.loss import PADDING, Batch
from gemma_jax.train.loss_mask import Example

_MIN_PACKED_LENGTH = 256  # Shorter rows would end in too much padding.
# In one packed pass on one device. A CPU is at full speed with few, and then recomputes no layer.
_CPU_PASS_TOKENS, _ACCELERATOR_PASS_TOKENS = 256, 2048


class Weighted(NamedTuple):
    """An example, with the `weights` and `advantages` that its tokens have in a `Batch`."""

    example: Example
    weight: float
    advantage: float = 0.0


Row = list[Weighted]


def per_token(examples: Sequence[Example]) -> list[Weighted]:
    """Weights that make the loss a mean over the learned tokens."""
    count = sum(int(example.learned.sum()) for example in examples)
    return [Weighted(example, 1 / max(count, 1)) for example in examples]


@dataclass(frozen=True)
class Padding:
    """One example to a row, and `batch_size` rows to a pass."""

    batch_size: int
    longest: int  # The inputs of the data's longest group.

    def batches(self, groups: Sequence[Row]) -> list[Batch]:
        time = _bucket(max(map(_length, groups)), self.longest)
        passes = _in_passes(groups, self.batch_size)
        return [_batch(rows, self.batch_size, time)._replace(segment_ids=None) for rows in passes]

    def largest(self) -> Batch:
        """An empty batch of the shape that needs the most memory."""
        return _batch([], self.batch_size, _rounded_up(self.longest))._replace(segment_ids=None)


@dataclass(frozen=True)
class Packing:
    """Examples end to end, in as many passes as they fill. None is larger than a padded one."""

    batch_size: int
    longest: int
    target: Target
    fixed_shape: bool = False  # Whether short examples get the rows that the longest needs.

    def batches(self, groups: Sequence[Row]) -> list[Batch]:
        """The examples of a group stay side by side in one row."""
        longest = max(map(_length, groups), default=self.longest)
        count, time = self._shape(self.longest if self.fixed_shape else longest)
        passes = _in_passes(_best_fit_decreasing(groups, time), count)
        return [_batch(rows, count, time) for rows in passes]

    def largest(self) -> Batch:
        return _batch([], *self._shape(self.longest))

    def _shape(self, needed: int) -> tuple[int, int]:
        shards = self.target.shards("data")
        on_cpu = self.target.platform == "cpu"
        tokens = _CPU_PASS_TOKENS if on_cpu else _ACCELERATOR_PASS_TOKENS
        tokens = min(tokens, _rounded_up(math.ceil(self.batch_size / shards) * self.longest))
        time = max(_bucket(needed, self.longest), min(_MIN_PACKED_LENGTH, tokens))
        return shards * max(1, tokens // time), time


def _length(row: Row) -> int:
    return sum(each.example.input_length for each in row)


def _rounded_up(length: int) -> int:
    unit = 128 if length > 128 else 16
    return math.ceil(length / unit) * unit


def _bucket(needed: int, longest: int) -> int:
    """Lengths double from 128, up to what the longest example needs."""
    doubled = max(128, 1 << (needed - 1).bit_length())
    return min(doubled, _rounded_up(longest))


def _best_fit_decreasing(groups: Sequence[Row], time: int) -> list[Row]:
    rows: list[Row] = []
    free: list[int] = []
    for group in sorted(groups, key=_length, reverse=True):
        length = _length(group)
        fitting = [index for index, room in enumerate(free) if room >= length]
        index = min(fitting, key=free.__getitem__, default=len(rows))
        if index == len(rows):
            rows.append([])
            free.append(time)
        rows[index] += group
        free[index] -= length
    return rows


def _in_passes(rows: Sequence[Row], count: int) -> list[Sequence[Row]]:
    return [rows[first : first + count] for first in range(0, len(rows), count)]


def _batch(rows: Sequence[Row], count: int, time: int) -> Batch:
    """An example's last token is only a label, so it never predicts the next example's first."""
    tokens, labels = np.full((2, count, time), PADDING, np.int32)
    weights, advantages = np.zeros((2, count, time), np.float32)
    segment_ids = np.zeros((count, time), np.int32)
    segment = 0
    for index, row in enumerate(rows):
        start = 0
        for example, weight, advantage in row:
            span = index, slice(start, start + example.input_length)
            tokens[span] = example.ids[:-1]
            labels[span] = np.where(example.learned, example.ids, PADDING)[1:]
            weights[span], advantages[span], segment_ids[span] = weight, advantage, segment
            start += example.input_length
            segment += 1
    return Batch(tokens, labels, weights, advantages, segment_ids)
