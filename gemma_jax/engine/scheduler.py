"""Decides what runs next. It is plain Python, reads no clock, and never touches a device.

A row holds all of its sequence's tokens but the last, which the next step feeds in. So prefill
needs no logits, and the first token is drawn by the same code as the rest.
"""

import collections
import itertools
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gemma_jax.engine.buckets import Chunk, SchedulerConfig, Segment, next_chunk
from gemma_jax.engine.prefix_cache import (
    MIN_SHARED_PREFIX,
    CacheRow,
    KVCacheManager,
    Storage,
    may_share,
    shared_length,
)
from gemma_jax.engine.sequence import MAX_STEPS, SampledToken, Sequence

LOOKAHEAD = 256  # Waiting sequences that are considered, for shared prefixes and the cache's size.
_PREFILL_PER_STEP = 128  # Tokens of prefill for each step that running sequences will go unseen.
_TURN_STEPS = 4  # Where more rows are ready than a step takes, they take turns of this many.
_MIN_SAVED_ROW_STEPS = 256  # For a narrower step at the end of the work, which must be compiled.


class Decode(NamedTuple):
    """One call of decode steps."""

    sequences: dict[int, Sequence]  # By their rows.
    width: int
    steps: int
    min_live: int  # It ends early once no more rows than this are live.
    shared: int  # So many first tokens are the same in all the rows.
    top_logprobs: int
    in_scan: bool = False  # Whether the steps are one program, or each runs stage by stage.


Result = Callable[
    [], list[list[SampledToken]]
]  # Waits for a call. The picks of each row or segment.


class Device(Storage, Protocol):
    """What the scheduler asks of `Runner`."""

    def prefill(self, chunk: Chunk) -> Result: ...

    def score(self, chunk: Chunk, top_logprobs: int) -> Result: ...

    def decode(self, call: Decode) -> Result: ...

    def verify_draft(
        self, row: int, sequence: Sequence, draft_tokens: list[int]
    ) -> list[SampledToken]: ...


@dataclass
class Counters:
    prefill_tokens: int = 0
    reused_tokens: int = 0
    new_tokens: int = 0
    row_steps: int = 0  # Idle rows included.


class Scheduler:
    def __init__(
        self, device: Device, limits: SchedulerConfig, *, cache_prompts: bool = False
    ) -> None:
        """`cache_prompts` takes a snapshot of each prompt that a sliding window would lose."""
        self._device, self.limits, self._cache_prompts = device, limits, cache_prompts
        self.cache = KVCacheManager(device, limits)
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.counters = Counters()
        self._record: Callable[[], None] | None = None  # Takes in the call that is in flight.
        self._prefilled = 0  # Tokens, since the last decode.
        self._oversized_steps = 0
        self._top_logprobs = 0
        self._width = 0  # Of the last decode call.

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.cache.running)

    def submit(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            self.waiting.append(sequence)

    def step(self) -> None:
        """Take in the last call, and start the next. The caller's own work then overlaps it."""
        self.collect()
        self._admit()
        if self.cache.running:
            self._dispatch()
        else:
            self._top_logprobs = self._width = 0

    def collect(self) -> None:
        """Wait for the call that is in flight, and free the rows whose sequences have ended."""
        if self._record:
            record, self._record = self._record, None
            record()
        for row in list(self.cache.running):
            if _sequence(row).finish_reason:
                self.cache.release(row)

    def _admit(self) -> None:
        ahead = [self.waiting.popleft() for _ in range(min(LOOKAHEAD, len(self.waiting)))]
        queue = [sequence for sequence in ahead if sequence.finish_reason is None]
        active = [_sequence(row) for row in self.cache.running]
        longest = max((sequence.final_length for sequence in active), default=0)
        next_up: list[Sequence] = []
        for sequence in queue:  # Strictly in order, so that a long one isn't passed over for ever.
            if sequence.after and sequence.after.finish_reason is None:
                continue
            longest = max(longest, sequence.final_length)
            if len(active) + len(next_up) >= self.limits.running_rows(longest):
                break
            next_up.append(sequence)
        if active or next_up:
            self._fit_cache(active + next_up, [each for each in queue if each not in next_up])
        # It never falls while there is work, since each value compiles the model again.
        self._top_logprobs = max([self._top_logprobs, *(r.sampling.top_logprobs for r in queue)])
        for sequence in next_up:
            if self._start(sequence, queue):
                queue.remove(sequence)
        self.waiting.extendleft(reversed(queue))

    def _fit_cache(self, active: list[Sequence], queued: list[Sequence]) -> None:
        shape, wanted = self.cache.shape, self.cache.wanted_shape(active, queued)
        needed = max(sequence.length - 1 + _next_tokens(sequence) for sequence in active)
        too_small = len(active) > shape.rows or needed > shape.length
        # Where unused rows and slots cost only memory, a new shape is rarely worth compiling.
        excess, patience = (4, 256) if self.limits.in_place else (2, 32)
        if self.limits.fixed_shapes or wanted.size * excess > shape.size:
            self._oversized_steps = 0
        idle_and_long = not self.cache.running and wanted.length * excess <= shape.length
        if (
            too_small
            or self._oversized_steps >= patience
            or (idle_and_long and not self.limits.fixed_shapes)
        ):
            self.cache.resize(wanted)
            self._oversized_steps = 0

    def _start(self, sequence: Sequence, queue: abc.Sequence[Sequence]) -> bool:
        """Give it a row, unless another row is about to compute much of its prompt."""
        ids = sequence.ids[:-1]
        source, reused = self.cache.best_source(ids, sequence)
        for row in filter(_needs_prefill, self.cache.running):
            if not may_share(row, sequence):
                continue
            at_least = max(reused + MIN_SHARED_PREFIX, len(row.ids) + 1)
            if branch_point := shared_length(_sequence(row).prompt, ids, at_least):
                row.branch_points.add(min(branch_point, _sequence(row).length - 1))
                return False

        alike = [other for other in queue if may_share(other, sequence)]
        others = [other.prompt for other in alike if other is not sequence]
        others += [holder.ids for holder in self.cache.holders(sequence)]
        branch_points = {
            shared_length(ids, other, reused + MIN_SHARED_PREFIX) for other in others
        } - {0}
        if self._cache_prompts and self.limits.wraps(sequence.final_length):
            branch_points |= {len(ids)} if len(ids) >= reused + MIN_SHARED_PREFIX else set()
        self.cache.occupy(sequence, source, reused).branch_points = branch_points
        sequence.cached_tokens = reused
        self.counters.reused_tokens += reused
        return True

    def _dispatch(self) -> None:
        filling = [row for row in self.cache.running if _needs_prefill(row)]
        ready = [row for row in self.cache.running if not _needs_prefill(row)]
        scoring = [row for row in ready if _sequence(row).forced is not None]
        writing = [row for row in ready if _sequence(row).forced is None]
        stream_interval = min(
            (_sequence(row).stream_interval for row in writing), default=MAX_STEPS
        )
        if writing and self._prefilled >= stream_interval * _PREFILL_PER_STEP:
            self._decode(writing)
        elif filling:
            self._prefill(filling)
        elif scoring:
            self._score(scoring)
        else:
            self._decode(writing)

    def _prefill(self, rows: list[CacheRow]) -> None:
        def wanted(row: CacheRow) -> Segment:
            sequence = _sequence(row)
            stop = min(row.branch_points, default=sequence.length - 1)
            return Segment(row.index, len(row.ids), sequence.ids[len(row.ids) : stop], row.adapter)

        def record() -> None:
            result()
            for row in rows:
                if len(row.ids) in row.branch_points:
                    row.branch_points.remove(len(row.ids))
                    self.cache.take_snapshot(row)

        chunk = self._feed(rows, list(map(wanted, rows)), scoring=False)
        result, self._record = self._device.prefill(chunk), record

    def _score(self, rows: list[CacheRow]) -> None:
        def wanted(row: CacheRow) -> Segment:
            sequence = _sequence(row)
            targets = (sequence.forced or [])[len(sequence.tokens) :]
            tokens = [sequence.last_token, *targets[:-1]]
            return Segment(row.index, len(row.ids), tokens, row.adapter, targets)

        def record() -> None:
            sequences = {row.index: _sequence(row) for row in rows}
            for segment, picks in zip(chunk.segments, result(), strict=True):
                _add(sequences[segment.row], picks)

        chunk = self._feed(rows, list(map(wanted, rows)), scoring=True)
        result, self._record = self._device.score(chunk, self._top_logprobs), record

    def _feed(self, rows: list[CacheRow], wanted: list[Segment], scoring: bool) -> Chunk:
        shapes = self.limits.chunk_shapes(self.cache.shape, scoring, len(self.cache.running))
        chunk = next_chunk(wanted, shapes, self.limits)
        by_index = {row.index: row for row in rows}
        fed = [by_index[segment.row] for segment in chunk.segments]
        chunk = chunk._replace(shared=_shared_prefix(fed))
        for segment in chunk.segments:
            by_index[segment.row].extend(segment.tokens)
        self.counters.prefill_tokens += chunk.tokens
        self._prefilled += chunk.tokens
        return chunk

    def _decode(self, ready: list[CacheRow]) -> None:
        self._prefilled = 0
        rows = [row for row in ready if not self._speculate(row)]
        if not rows:
            return
        self._width = width = self._next_width(rows)
        rows, left_out = rows[:width], rows[width:]
        self.cache.move_to_back(rows)
        sequences = {row.index: _sequence(row) for row in rows}
        steps = min(map(_steps_unseen, sequences.values()))
        if left_out:
            steps = min(steps, _TURN_STEPS)
        if self.waiting or left_out:  # Refill a few rows at once, so that they share a prefill.
            min_live = len(rows) - max(1, len(rows) // 8)
        else:
            min_live = self._min_live_for(width, len(rows))
        longest = max(len(sequence.tokens) for sequence in sequences.values())
        by_stages = self.limits.steps_before_scan(width) - longest
        if by_stages > 0:  # The two round differently, so the change comes at a fixed token.
            steps = int(min(steps, by_stages))
        call = Decode(
            sequences,
            width,
            steps,
            min_live,
            _shared_prefix(rows),
            self._top_logprobs,
            by_stages <= 0,
        )

        def record() -> None:
            found = result()
            for row, picks in zip(rows, found, strict=True):
                sequence = _sequence(row)
                row.extend([sequence.last_token, *(pick.token for pick in picks[:-1])])
                self.counters.new_tokens += _add(sequence, picks)
            taken = max(map(len, found))
            self.counters.row_steps += taken * width
            self._oversized_steps += taken

        result, self._record = self._device.decode(call), record

    def _next_width(self, rows: list[CacheRow]) -> int:
        best = self.limits.best_width(self.cache.shape, len(rows))
        last = self._width
        if last not in self.limits.widths(self.cache.shape) or best >= last:
            return best
        steps_left = max(_sequence(row).remaining for row in rows)
        worth_compiling = self.waiting or (last - best) * steps_left >= _MIN_SAVED_ROW_STEPS
        return best if worth_compiling else last

    def _min_live_for(self, width: int, live: int) -> int:
        """The count of live rows at which a narrower step would be better."""
        counts = range(live - 1, 0, -1)
        return next((n for n in counts if self.limits.best_width(self.cache.shape, n) < width), 0)

    def _speculate(self, row: CacheRow) -> bool:
        """Verify the row's draft tokens, if any. They stand as far as they equal what is drawn."""
        sequence = _sequence(row)
        if sequence.proposer is None or not sequence.tokens or sequence.remaining == 1:
            return False
        draft_tokens = sequence.proposer.propose(
            sequence, min(sequence.proposer.max_tokens, sequence.remaining - 1)
        )
        if not draft_tokens:
            return False
        picks = self._device.verify_draft(row.index, sequence, draft_tokens)
        row.extend([sequence.last_token, *draft_tokens])
        right = shared_length(draft_tokens, [pick.token for pick in picks])
        self.counters.new_tokens += _add(sequence, picks[: right + 1])
        self.counters.row_steps += 1
        del row.ids[sequence.length - 1 :]
        return True


def _sequence(row: CacheRow) -> Sequence:
    assert row.sequence is not None
    return row.sequence


def _needs_prefill(row: CacheRow) -> bool:
    return len(row.ids) < _sequence(row).length - 1


def _next_tokens(sequence: Sequence) -> int:
    """The most that one call may add to its row, once the prompt is in."""
    return sequence.remaining if sequence.forced is not None else min(sequence.remaining, MAX_STEPS)


def _steps_unseen(sequence: Sequence) -> int:
    """A watched sequence's first token is shown at once. Some look at every token."""
    first_of_watched = sequence.stream_interval < MAX_STEPS and not sequence.tokens
    return (
        1
        if first_of_watched or sequence.proposer or sequence.constraint
        else sequence.stream_interval
    )


def _shared_prefix(rows: list[CacheRow]) -> int:
    if not all(may_share(row, rows[0]) for row in rows):
        return 0
    start = rows[0].ids
    for row in itertools.islice(rows, 1, None):
        if row.ids[: len(start)] != start:
            start = start[: shared_length(start, row.ids)]
    return len(start)


def _add(sequence: Sequence, picks: list[SampledToken]) -> int:
    """Add picks until the sequence ends, and say how many it took."""
    before = len(sequence.tokens)
    for pick in picks:
        if sequence.finish_reason is None:
            sequence.add(pick)
    return len(sequence.tokens) - before
