"""Packs the tokens that rows are waiting to be given into one call of a fixed shape."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemma_jax.engine.limits import SchedulerConfig, Shape


class Segment(NamedTuple):
    """Tokens that continue a row of the pool."""

    row: int
    start: int  # The position of the first.
    tokens: list[int]
    adapter: int = 0
    targets: Sequence[int] = ()  # In scoring: the token that follows each.

    def part(self, first: int, count: int) -> "Segment":
        span = slice(first, first + count)
        tokens, targets = self.tokens[span], self.targets[span]
        return self._replace(start=self.start + first, tokens=tokens, targets=targets)


class Chunk(NamedTuple):
    shape: Shape
    segments: list[Segment]  # One for each row of the shape, or fewer.
    shared: int = 0  # So many first tokens are the same in all their rows.

    @property
    def tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


def next_chunk(wanted: list[Segment], shapes: Sequence[Shape], limits: SchedulerConfig) -> Chunk:
    """The call that gets the most of `wanted` done for its cost."""

    def packed(shape: Shape) -> Chunk:
        chosen = wanted if shape.rows > 1 else [max(wanted, key=lambda whole: len(whole.tokens))]
        parts = (part for whole in chosen for part in _parts(whole, shape.length, limits))
        return Chunk(shape, list(itertools.islice(parts, shape.rows)))

    def efficiency(chunk: Chunk) -> float:
        return chunk.tokens / (chunk.shape.size + limits.call_tokens)

    return max(map(packed, shapes), key=efficiency)


def _parts(whole: Segment, length: int, limits: SchedulerConfig) -> Iterator[Segment]:
    """The parts of one row that can go in one call.

    Short parts are all written to the cache before any attends to it, so they see one another.
    That is right as long as the last doesn't overwrite what the first needs.
    """
    yield whole.part(0, length)
    if not limits.in_place or length > limits.spare_slots + 1:
        return
    for first in range(length, len(whole.tokens), length):
        part = whole.part(first, length)
        if not limits.can_resume(whole.start, part.start + len(part.tokens)):
            return
        yield part
