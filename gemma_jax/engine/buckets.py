"""The few shapes that the KV cache and its calls may take, and the packing of tokens into them."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

BLOCK = 256  # Slots are copied in and out of the KV cache this many at a time.
MIN_CACHE_LENGTH = 2 * BLOCK

_CACHE_SHARE, _SNAPSHOT_SHARE = 0.6, 0.15  # Of free memory, at most. Resizing needs some too.
_MAX_SNAPSHOT_BYTES = 4 << 30
# A single sequence's new tokens before its steps become one `lax.scan`, which compiles every layer.
SCAN_AFTER = 256
_RESERVED_ROWS = 8  # A server's rows, on a device where a step computes idle rows too.


class Shape(NamedTuple):
    """The shape of the KV cache, or of a chunk of tokens."""

    rows: int
    length: int

    @property
    def size(self) -> int:
        return self.rows * self.length


NO_CACHE = Shape(0, 0)


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """What the scheduler knows of the model and the device, and the shapes that follow from it."""

    max_rows: int
    context_length: int
    window: int | None  # The local layers' sliding window, if there are any.
    spare_slots: int  # A sliding-window layer has this many more than its window.
    memory: float  # The bytes that the weights leave free on each device.
    row_bytes: Callable[[int], int]  # What a row of some length takes on each device.
    temporary_bytes: Callable[[Shape], int] = lambda cache_shape: 0  # Of the largest call.
    row_shards: int = 1  # The rows are split among this many devices.
    in_place: bool  # Whether a call costs only the rows and slots that it uses.
    single_chunks: tuple[Shape, ...]  # The short and the long chunk of one sequence.
    packed_prefill: Shape  # The chunk that several sequences share.
    packed_scoring: Shape
    call_tokens: int  # What a chunk costs before its first token, as a count of tokens.
    step_rows: int  # The same for a decode step, as a count of rows.
    fixed_shapes: bool = False  # Use one shape of each call, so that nothing compiles later.
    reserved_shape: Shape = NO_CACHE  # The cache's shape whenever the sequences fit in it.

    @property
    def snapshot_bytes(self) -> float:
        return min(_SNAPSHOT_SHARE * self.memory, _MAX_SNAPSHOT_BYTES)

    def with_reserved_shape(self, tokens: int) -> "SchedulerConfig":
        """Each new shape compiles while every client waits, so a server keeps one for most."""
        length = self.cache_length(tokens)
        rows = self.cache_rows(
            self.max_rows if self.in_place or self.fixed_shapes else _RESERVED_ROWS, length
        )
        return replace(self, reserved_shape=Shape(rows, length))

    def cache_length(self, tokens: int, rows: int = 1) -> int:
        return cache_length(tokens, self.context_length, rows)

    def cache_rows(self, sequences: int, tokens: int) -> int:
        """Rows for so many sequences, of which the longest may reach `tokens`."""
        rows = 1
        while rows < sequences:
            rows *= 4 if self.in_place else 2
        rows = min(rows, self.running_rows(tokens))
        return 1 if rows == 1 else rows + -rows % self.row_shards

    def running_rows(self, tokens: int) -> int:
        """How many sequences may run while one may reach `tokens`."""
        return min(self.max_rows, max(1, self.fitting_rows(tokens)))

    def fitting_rows(self, tokens: int) -> int:
        """How many rows of `tokens` leave room for their calls, counted as far as `max_rows`."""
        length = self.cache_length(tokens)

        def is_too_many(rows: int) -> bool:
            cache_shape = Shape(rows, length)
            over_its_share = self.cache_bytes(cache_shape) > _CACHE_SHARE * self.memory
            return over_its_share or self.spare_bytes(cache_shape) < self.snapshot_bytes

        counts = range(self.row_shards, self.max_rows + self.row_shards, self.row_shards)
        if not is_too_many(counts[-1]):
            return counts[-1]
        return bisect.bisect_left(counts, True, key=is_too_many) * self.row_shards

    def spare_bytes(self, cache_shape: Shape) -> float:
        """What is left beside a KV cache while its largest call runs."""
        return self.memory - self.cache_bytes(cache_shape) - self.temporary_bytes(cache_shape)

    def snapshot_bytes_beside(self, cache_shape: Shape) -> float:
        """This is under `snapshot_bytes` only if a single row takes most of the memory."""
        return max(0, min(self.snapshot_bytes, self.spare_bytes(cache_shape)))

    def cache_bytes(self, cache_shape: Shape) -> int:
        return -(-cache_shape.rows // self.row_shards) * self.row_bytes(cache_shape.length)

    def widths(self, cache_shape: Shape) -> list[int]:
        """The counts of rows that a decode step may have, in rising order."""
        if self.fixed_shapes or not self.in_place:
            return [cache_shape.rows]
        doubling = (1 << bit for bit in range(cache_shape.rows.bit_length()))
        # Two rows take nearly as long as four, which isn't worth a compilation to a large cache.
        useful = [rows for rows in doubling if rows != 2 or cache_shape.rows <= 4]
        return [*(rows for rows in useful if rows < cache_shape.rows), cache_shape.rows]

    def best_width(self, cache_shape: Shape, ready: int) -> int:
        """The width that gives most tokens for its cost, even if some rows must then take turns."""
        return max(
            self.widths(cache_shape), key=lambda width: min(ready, width) / (width + self.step_rows)
        )

    def steps_before_scan(self, width: int) -> float:
        """A sequence's new tokens that are computed stage by stage, in a step of `width` rows."""
        if not self.in_place:  # An accelerator would wait for the host between a batch's steps.
            return SCAN_AFTER if width == 1 else 0
        # A CPU's batch gains nothing from the scan, and a server's clients would wait for it.
        return SCAN_AFTER if width == 1 and self.reserved_shape == NO_CACHE else math.inf

    def chunk_shapes(
        self, cache_shape: Shape, scoring: bool, running: int = 1
    ) -> tuple[Shape, ...]:
        if cache_shape.rows == 1:
            return self.single_chunks[:1] if self.fixed_shapes else self.single_chunks
        packed = self.packed_scoring if scoring else self.packed_prefill
        if not self.in_place:
            packed = packed._replace(rows=min(packed.rows, cache_shape.rows))
        if self.fixed_shapes:
            return (packed,)
        short, long = self.single_chunks
        # Beside other sequences, a short chunk would save too little to be worth compiling.
        return (short, long, packed) if running == 1 else (long, packed)

    def wraps(self, tokens: int) -> bool:
        """Whether a sliding-window layer has overwritten anything after so many tokens."""
        return self.window is not None and tokens > self.window + self.spare_slots

    def can_resume(self, length: int, furthest: int) -> bool:
        """Whether a row that once held `furthest` tokens can still be continued from `length`."""
        return not self.wraps(furthest) or furthest - length <= self.spare_slots + 1


def cache_length(tokens: int, context_length: int, rows: int = 1) -> int:
    """A power of two, so that at most half is unused. Many rows may take three quarters of one."""
    length = max(MIN_CACHE_LENGTH, power_of_two(tokens))
    between = length * 3 // 4
    if rows >= 8 and between > MIN_CACHE_LENGTH and tokens <= between:
        length = between
    return min(length, context_length)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


class Segment(NamedTuple):
    """Tokens that continue a row of the KV cache."""

    row: int
    start: int  # The position of the first token.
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
    shared: int = 0  # The length of the prefix that all their rows share.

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
