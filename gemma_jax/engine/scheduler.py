"""Decides what runs next. It is plain Python, reads no clock, and never touches a device.

A row holds all of its request's tokens but the last, which the next step feeds in. So prefill needs
no logits, and the first token is drawn by the same code as the rest.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gemma_jax.engine.chunks import Chunk, Segment, next_chunk
from gemma_jax.engine.limits import Limits
from gemma_jax.engine.pool import Pool, Storage
from gemma_jax.engine.prefixes import LEAST_SHARED, Row, may_share, shared_length
from gemma_jax.engine.request import MOST_STEPS, Pick, Request

LOOKAHEAD = 256  # Waiting requests that are looked at, for shared starts and for the pool's size.
_PREFILL_PER_STEP = 128  # Tokens of prefill for each step that running requests will go unseen.
_TURN_STEPS = 4  # Where more rows are ready than a step takes, they take turns of this many.
_LEAST_SAVED_ROW_STEPS = 256  # For a narrower step at the end of the work, which must be compiled.


class Decode(NamedTuple):
    """One call of decode steps."""

    requests: dict[int, Request]  # By their rows.
    width: int
    steps: int
    fewest: int  # It ends early once no more rows than this are live.
    shared: int  # So many first tokens are the same in all the rows.
    top_logprobs: int


Result = Callable[[], list[list[Pick]]]  # Waits for a call. The picks of each row or segment.


class Device(Storage, Protocol):
    """What the scheduler asks of `Runner`."""

    def prefill(self, chunk: Chunk) -> Result: ...

    def score(self, chunk: Chunk, top_logprobs: int) -> Result: ...

    def decode(self, call: Decode) -> Result: ...

    def check(self, row: int, request: Request, guesses: list[int]) -> list[Pick]: ...


@dataclass
class Counters:
    prefill_tokens: int = 0
    reused_tokens: int = 0
    new_tokens: int = 0
    row_steps: int = 0  # Idle rows included.


class Scheduler:
    def __init__(self, device: Device, limits: Limits, *, keep_prompts: bool = False) -> None:
        """`keep_prompts` takes a snapshot of each prompt that its ring would lose."""
        self._device, self.limits, self._keep_prompts = device, limits, keep_prompts
        self.pool = Pool(device, limits)
        self.waiting: collections.deque[Request] = collections.deque()
        self.counters = Counters()
        self._record: Callable[[], None] | None = None  # Takes in the call that is in flight.
        self._prefilled = 0  # Tokens, since the last decode.
        self._oversized_steps = 0
        self._top_logprobs = 0
        self._width = 0  # Of the last decode call.

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.pool.running)

    def submit(self, request: Request) -> None:
        if request.finish_reason is None:
            self.waiting.append(request)

    def step(self) -> None:
        """Take in the last call, and start the next. The caller's own work then overlaps it."""
        self.collect()
        self._admit()
        if self.pool.running:
            self._dispatch()
        else:
            self._top_logprobs = self._width = 0

    def collect(self) -> None:
        """Wait for the call that is in flight, and free the rows whose requests have ended."""
        if self._record:
            record, self._record = self._record, None
            record()
        for row in list(self.pool.running):
            if _request(row).finish_reason:
                self.pool.release(row)

    def _admit(self) -> None:
        ahead = [self.waiting.popleft() for _ in range(min(LOOKAHEAD, len(self.waiting)))]
        queue = [request for request in ahead if request.finish_reason is None]
        active = [_request(row) for row in self.pool.running]
        longest = max((request.final_length for request in active), default=0)
        next_up: list[Request] = []
        for request in queue:  # Strictly in order, so that a long one isn't passed over for ever.
            if request.after and request.after.finish_reason is None:
                continue
            longest = max(longest, request.final_length)
            if len(active) + len(next_up) >= self.limits.running_rows(longest):
                break
            next_up.append(request)
        if active or next_up:
            self._fit_pool(active + next_up, [each for each in queue if each not in next_up])
        # It never falls while there is work, since each value compiles the model again.
        self._top_logprobs = max([self._top_logprobs, *(r.sampling.top_logprobs for r in queue)])
        for request in next_up:
            if self._start(request, queue):
                queue.remove(request)
        self.waiting.extendleft(reversed(queue))

    def _fit_pool(self, active: list[Request], queued: list[Request]) -> None:
        shape, wanted = self.pool.shape, self.pool.wanted_shape(active, queued)
        needed = max(request.length - 1 + _next_tokens(request) for request in active)
        too_small = len(active) > shape.rows or needed > shape.length
        # Where unused rows and slots cost only memory, a new shape is rarely worth compiling.
        excess, patience = (4, 256) if self.limits.in_place else (2, 32)
        if self.limits.steady or wanted.size * excess > shape.size:
            self._oversized_steps = 0
        idle_and_long = not self.pool.running and wanted.length * excess <= shape.length
        if (
            too_small
            or self._oversized_steps >= patience
            or (idle_and_long and not self.limits.steady)
        ):
            self.pool.resize(wanted)
            self._oversized_steps = 0

    def _start(self, request: Request, queue: Sequence[Request]) -> bool:
        """Give it a row, unless another row is about to compute much of its prompt."""
        ids = request.ids[:-1]
        source, reused = self.pool.best_source(ids, request)
        for row in filter(_needs_prefill, self.pool.running):
            if not may_share(row, request):
                continue
            at_least = max(reused + LEAST_SHARED, len(row.ids) + 1)
            if fork := shared_length(_request(row).prompt, ids, at_least):
                row.forks.add(min(fork, _request(row).length - 1))
                return False

        alike = [other for other in queue if may_share(other, request)]
        others = [other.prompt for other in alike if other is not request]
        others += [holder.ids for holder in self.pool.holders(request)]
        forks = {shared_length(ids, other, reused + LEAST_SHARED) for other in others} - {0}
        if self._keep_prompts and self.limits.wraps(request.final_length):
            forks |= {len(ids)} if len(ids) >= reused + LEAST_SHARED else set()
        self.pool.occupy(request, source, reused).forks = forks
        request.cached_tokens = reused
        self.counters.reused_tokens += reused
        return True

    def _dispatch(self) -> None:
        filling = [row for row in self.pool.running if _needs_prefill(row)]
        ready = [row for row in self.pool.running if not _needs_prefill(row)]
        scoring = [row for row in ready if _request(row).forced is not None]
        writing = [row for row in ready if _request(row).forced is None]
        pace = min((_request(row).pace for row in writing), default=MOST_STEPS)
        if writing and self._prefilled >= pace * _PREFILL_PER_STEP:
            self._decode(writing)
        elif filling:
            self._prefill(filling)
        elif scoring:
            self._score(scoring)
        else:
            self._decode(writing)

    def _prefill(self, rows: list[Row]) -> None:
        def wanted(row: Row) -> Segment:
            request = _request(row)
            stop = min(row.forks, default=request.length - 1)
            return Segment(row.index, len(row.ids), request.ids[len(row.ids) : stop], row.adapter)

        def record() -> None:
            result()
            for row in rows:
                if len(row.ids) in row.forks:
                    row.forks.remove(len(row.ids))
                    self.pool.take_snapshot(row)

        chunk = self._feed(rows, list(map(wanted, rows)), scoring=False)
        result, self._record = self._device.prefill(chunk), record

    def _score(self, rows: list[Row]) -> None:
        def wanted(row: Row) -> Segment:
            request = _request(row)
            targets = (request.forced or [])[len(request.tokens) :]
            tokens = [request.last_token, *targets[:-1]]
            return Segment(row.index, len(row.ids), tokens, row.adapter, targets)

        def record() -> None:
            requests = {row.index: _request(row) for row in rows}
            for segment, picks in zip(chunk.segments, result(), strict=True):
                _add(requests[segment.row], picks)

        chunk = self._feed(rows, list(map(wanted, rows)), scoring=True)
        result, self._record = self._device.score(chunk, self._top_logprobs), record

    def _feed(self, rows: list[Row], wanted: list[Segment], scoring: bool) -> Chunk:
        shapes = self.limits.chunk_shapes(self.pool.shape, scoring, len(self.pool.running))
        chunk = next_chunk(wanted, shapes, self.limits)
        by_index = {row.index: row for row in rows}
        fed = [by_index[segment.row] for segment in chunk.segments]
        chunk = chunk._replace(shared=_shared_start(fed))
        for segment in chunk.segments:
            by_index[segment.row].extend(segment.tokens)
        self.counters.prefill_tokens += chunk.tokens
        self._prefilled += chunk.tokens
        return chunk

    def _decode(self, ready: list[Row]) -> None:
        self._prefilled = 0
        rows = [row for row in ready if not self._speculate(row)]
        if not rows:
            return
        self._width = width = self._next_width(rows)
        rows, left_out = rows[:width], rows[width:]
        self.pool.move_to_back(rows)
        requests = {row.index: _request(row) for row in rows}
        steps = min(map(_steps_unseen, requests.values()))
        if left_out:
            steps = min(steps, _TURN_STEPS)
        if self.waiting or left_out:  # Refill a few rows at once, so that they share a prefill.
            fewest = len(rows) - max(1, len(rows) // 8)
        else:
            fewest = self._fewest_for(width, len(rows))
        call = Decode(requests, width, steps, fewest, _shared_start(rows), self._top_logprobs)

        def record() -> None:
            found = result()
            for row, picks in zip(rows, found, strict=True):
                request = _request(row)
                row.extend([request.last_token, *(pick.token for pick in picks[:-1])])
                self.counters.new_tokens += _add(request, picks)
            taken = max(map(len, found))
            self.counters.row_steps += taken * width
            self._oversized_steps += taken

        result, self._record = self._device.decode(call), record

    def _next_width(self, rows: list[Row]) -> int:
        best = self.limits.best_width(self.pool.shape, len(rows))
        last = self._width
        if last not in self.limits.widths(self.pool.shape) or best >= last:
            return best
        steps_left = max(_request(row).remaining for row in rows)
        worth_compiling = self.waiting or (last - best) * steps_left >= _LEAST_SAVED_ROW_STEPS
        return best if worth_compiling else last

    def _fewest_for(self, width: int, live: int) -> int:
        """The count of live rows at which a narrower step would be better."""
        counts = range(live - 1, 0, -1)
        return next((n for n in counts if self.limits.best_width(self.pool.shape, n) < width), 0)

    def _speculate(self, row: Row) -> bool:
        """Check the row's guesses, if it has any. They stand as far as they equal what is drawn."""
        request = _request(row)
        if request.guesser is None or not request.tokens or request.remaining == 1:
            return False
        guesses = request.guesser.guess(request, min(request.guesser.most, request.remaining - 1))
        if not guesses:
            return False
        picks = self._device.check(row.index, request, guesses)
        row.extend([request.last_token, *guesses])
        right = shared_length(guesses, [pick.token for pick in picks])
        self.counters.new_tokens += _add(request, picks[: right + 1])
        self.counters.row_steps += 1
        del row.ids[request.length - 1 :]
        return True


def _request(row: Row) -> Request:
    assert row.request is not None
    return row.request


def _needs_prefill(row: Row) -> bool:
    return len(row.ids) < _request(row).length - 1


def _next_tokens(request: Request) -> int:
    """The most that one call may add to its row, once the prompt is in."""
    return request.remaining if request.forced is not None else min(request.remaining, MOST_STEPS)


def _steps_unseen(request: Request) -> int:
    """A watched request's first token is shown at once. Some look at every token."""
    first_of_watched = request.pace < MOST_STEPS and not request.tokens
    return 1 if first_of_watched or request.guesser or request.constraint else request.pace


def _shared_start(rows: list[Row]) -> int:
    if not all(may_share(row, rows[0]) for row in rows):
        return 0
    start = rows[0].ids
    for row in itertools.islice(rows, 1, None):
        if row.ids[: len(start)] != start:
            start = start[: shared_length(start, row.ids)]
    return len(start)


def _add(request: Request, picks: list[Pick]) -> int:
    """Add picks until the request ends, and say how many it took."""
    before = len(request.tokens)
    for pick in picks:
        if request.finish_reason is None:
            request.add(pick)
    return len(request.tokens) - before
