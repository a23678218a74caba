"""Decides what runs next. It is plain Python, reads no clock, and never touches a device.

A row holds all of its sequence's tokens but the last, which the next step feeds in. So prefill
needs no logits, and the first token is drawn by the same code as the rest.
"""

import collections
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
_PREFILL_PER_STEP = 128  # Prefill yields to decoding after this many tokens x `stream_interval`.
_TURN_STEPS = 4  # Where more rows are ready than a step takes, they take turns of this many.
_MIN_SAVED_ROW_STEPS = 256  # What a narrower step must save to be worth compiling.
# The KV cache shrinks once it has been so many times too large for so many steps. Where unused rows
# and slots cost only memory, a new shape is rarely worth compiling.
_SHRINK_AFTER, _SHRINK_IN_PLACE_AFTER = (2, 32), (4, 256)


class Decode(NamedTuple):
    """One call of decode steps."""

    sequences: dict[int, Sequence]  # By their rows.
    width: int
    steps: int
    min_live: int  # It ends early once no more rows than this are live.
    shared: int  # The length of the prefix that all the rows share.
    top_logprobs: int
    in_scan: bool = False  # Whether the steps are one program, or each runs stage by stage.


# Waits for a call that has started, and returns the tokens of each of its rows or segments.
Result = Callable[[], list[list[SampledToken]]]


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
        self._record: Callable[[], None] | None = None  # Records the results of the call in flight.
        self._prefilled = 0  # Tokens prefilled since the last decode call.
        self._oversized_steps = 0
        self._top_logprobs = 0
        self._width = 0  # The rows in the last decode call.

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.cache.running)

    def submit(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            self.waiting.append(sequence)

    def step(self) -> None:
        """Record the last call's results and start the next, which overlaps the caller's work."""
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
        """Start as many waiting sequences as fit."""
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
        self._top_logprobs = max([self._top_logprobs, *(s.sampling.top_logprobs for s in queue)])
        for sequence in next_up:
            if self._start(sequence, queue):
                queue.remove(sequence)
        self.waiting.extendleft(reversed(queue))

    def _fit_cache(self, active: list[Sequence], queued: list[Sequence]) -> None:
        shape, wanted = self.cache.shape, self.cache.wanted_shape(active, queued)
        needed = max(sequence.length - 1 + _next_tokens(sequence) for sequence in active)
        too_small = len(active) > shape.rows or needed > shape.length
        excess, patience = _SHRINK_IN_PLACE_AFTER if self.limits.in_place else _SHRINK_AFTER
        if self.limits.fixed_shapes or wanted.size * excess > shape.size:
            self._oversized_steps = 0
        idle_and_long = not self.cache.running and wanted.length * excess <= shape.length
        shrinks_now = idle_and_long and not self.limits.fixed_shapes
        if too_small or shrinks_now or self._oversized_steps >= patience:
            self.cache.resize(wanted)
            self._oversized_steps = 0

    def _start(self, sequence: Sequence, queue: abc.Sequence[Sequence]) -> bool:
        """Give it a row, unless another row is about to compute much of its prompt."""
        ids = sequence.ids[:-1]
        source, reused = self.cache.best_source(ids, sequence)
        worthwhile = reused + MIN_SHARED_PREFIX
        for row in filter(_needs_prefill, self.cache.running):
            if not may_share(row, sequence):
                continue
            at_least = max(worthwhile, len(row.ids) + 1)
            if branch_point := shared_length(_sequence(row).prompt, ids, at_least):
                row.branch_points.add(min(branch_point, _sequence(row).length - 1))
                return False

        alike = [other for other in queue if may_share(other, sequence)]
        others = [other.prompt for other in alike if other is not sequence]
        others += [holder.ids for holder in self.cache.holders(sequence)]
        branch_points = {shared_length(ids, other, worthwhile) for other in others} - {0}
        would_be_lost = self._cache_prompts and self.limits.wraps(sequence.final_length)
        if would_be_lost and len(ids) >= worthwhile:
            branch_points.add(len(ids))
        self.cache.occupy(sequence, source, reused).branch_points = branch_points
        sequence.cached_tokens = reused
        self.counters.reused_tokens += reused
        return True

    def _dispatch(self) -> None:
        """Start one call. Prefill goes first, unless decoding rows have waited long enough."""
        prefilling = [row for row in self.cache.running if _needs_prefill(row)]
        ready = [row for row in self.cache.running if not _needs_prefill(row)]
        scoring = [row for row in ready if _sequence(row).forced is not None]
        decoding = [row for row in ready if _sequence(row).forced is None]
        interval = min((_sequence(row).stream_interval for row in decoding), default=MAX_STEPS)
        if decoding and self._prefilled >= interval * _PREFILL_PER_STEP:
            self._decode(decoding)
        elif prefilling:
            self._prefill(prefilling)
        elif scoring:
            self._score(scoring)
        else:
            self._decode(decoding)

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

        chunk = self._next_chunk(rows, list(map(wanted, rows)), scoring=False)
        result, self._record = self._device.prefill(chunk), record

    def _score(self, rows: list[CacheRow]) -> None:
        def wanted(row: CacheRow) -> Segment:
            sequence = _sequence(row)
            targets = (sequence.forced or [])[len(sequence.tokens) :]
            tokens = [sequence.last_token, *targets[:-1]]
            return Segment(row.index, len(row.ids), tokens, row.adapter, targets)

        def record() -> None:
            sequences = {row.index: _sequence(row) for row in rows}
            for segment, scored in zip(chunk.segments, result(), strict=True):
                sequences[segment.row].extend(scored)

        chunk = self._next_chunk(rows, list(map(wanted, rows)), scoring=True)
        result, self._record = self._device.score(chunk, self._top_logprobs), record

    def _next_chunk(self, rows: list[CacheRow], wanted: list[Segment], scoring: bool) -> Chunk:
        """Pack part of `wanted` into a call, and note its tokens in their rows."""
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
        steps = min(map(_max_steps, sequences.values()))
        if left_out:
            steps = min(steps, _TURN_STEPS)
        if self.waiting or left_out:  # Refill a few rows at once, so that they share a prefill.
            min_live = len(rows) - max(1, len(rows) // 8)
        else:
            min_live = self._min_live_for(width, len(rows))
        longest = max(len(sequence.tokens) for sequence in sequences.values())
        until_scan = self.limits.steps_before_scan(width) - longest
        in_scan = until_scan <= 0
        if not in_scan:  # The two forms round differently, so the change comes at a fixed token.
            steps = int(min(steps, until_scan))
        shared = _shared_prefix(rows)
        call = Decode(sequences, width, steps, min_live, shared, self._top_logprobs, in_scan)

        def record() -> None:
            found = result()
            for row, sampled in zip(rows, found, strict=True):
                sequence = _sequence(row)
                row.extend([sequence.last_token, *(each.token for each in sampled[:-1])])
                self.counters.new_tokens += sequence.extend(sampled)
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
        """Verify the row's draft tokens, if any. Those that equal the sampled ones are accepted."""
        sequence = _sequence(row)
        if sequence.proposer is None or not sequence.tokens or sequence.remaining == 1:
            return False
        count = min(sequence.proposer.max_tokens, sequence.remaining - 1)
        draft_tokens = sequence.proposer.propose(sequence, count)
        if not draft_tokens:
            return False
        sampled = self._device.verify_draft(row.index, sequence, draft_tokens)
        row.extend([sequence.last_token, *draft_tokens])
        accepted = shared_length(draft_tokens, [each.token for each in sampled])
        self.counters.new_tokens += sequence.extend(sampled[: accepted + 1])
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


def _max_steps(sequence: Sequence) -> int:
    """A stream's first token is delivered at once, and a proposer or a constraint needs each."""
    starts_stream = sequence.stream_interval < MAX_STEPS and not sequence.tokens
    if starts_stream or sequence.proposer or sequence.constraint:
        return 1
    return sequence.stream_interval


def _shared_prefix(rows: list[CacheRow]) -> int:
    if not all(may_share(row, rows[0]) for row in rows):
        return 0
    prefix = rows[0].ids
    for row in rows[1:]:
        if row.ids[: len(prefix)] != prefix:
            prefix = prefix[: shared_length(prefix, row.ids)]
    return len(prefix)
