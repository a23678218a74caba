"""The host's record of the KV cache: what each row holds, and the prefix cache beside it.

A new sequence reuses the longest prefix that any row or snapshot has computed already. A snapshot
is a copy of a row, taken where prompts branch, since a sliding window would later overwrite it.
"""

from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from gemma_jax.engine.buckets import BLOCK, NO_CACHE, SchedulerConfig, Shape
from gemma_jax.engine.sequence import Sequence

MIN_SHARED_PREFIX = 8  # Fewer tokens than this are quicker to prefill than to copy.
_MAX_SNAPSHOTS = 64  # Every new sequence is compared with each.

_HEADROOM = 256  # New tokens that a sequence gets room for at first. Most end sooner.


@dataclass(eq=False)
class CachedPrefix:
    ids: list[int] = field(default_factory=list)
    furthest: int = 0  # The most tokens that it has held. It may have rolled back since.
    adapter: int = 0  # The same ids have other keys and values under another.
    cache_salt: str | None = None

    def reusable(self, ids: list[int], at_least: int, limits: SchedulerConfig) -> int:
        """How many of `ids` it could supply; 0 if fewer than `at_least`."""
        length = shared_length(self.ids, ids, at_least)
        return length if limits.can_resume(length, self.furthest) else 0


@dataclass(eq=False)
class Snapshot(CachedPrefix):
    blocks: abc.Sequence[object] = ()  # Only the runner looks inside them.
    size: int = 0  # Bytes.


@dataclass(eq=False)
class CacheRow(CachedPrefix):
    """A row of the KV cache. When its sequence ends it keeps the tokens, for another to reuse."""

    index: int = 0
    sequence: Sequence | None = None
    # The lengths at which other prompts branch off from this one.
    branch_points: set[int] = field(default_factory=set)

    def extend(self, tokens: list[int]) -> None:
        self.ids += tokens
        self.furthest = max(self.furthest, len(self.ids))


class PrefixCache:
    """The most recently used snapshots, within a bound in bytes."""

    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self._kept: list[Snapshot] = []  # The least recently used comes first.

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._kept)

    @property
    def size(self) -> int:
        return sum(snapshot.size for snapshot in self._kept)

    def make_room(self, size: int) -> bool:
        """Drop old ones until `size` more bytes fit. False if they never would."""
        if size > self.max_bytes:
            return False
        while self.size + size > self.max_bytes or len(self._kept) >= _MAX_SNAPSHOTS:
            del self._kept[0]
        return True

    def use(self, snapshot: Snapshot) -> None:
        """Add a snapshot, or mark it as the most recently used."""
        self._kept = [*(other for other in self._kept if other is not snapshot), snapshot]


def may_share(first: CachedPrefix | Sequence, second: CachedPrefix | Sequence) -> bool:
    """Whether one may use the other's keys and values, where their ids are the same."""
    return first.adapter == second.adapter and first.cache_salt == second.cache_salt


def shared_length(first: list[int], second: list[int], at_least: int = 1) -> int:
    """The length of their common prefix; 0 if that is under `at_least`."""
    low, high = at_least, min(len(first), len(second))
    likeliest_to_differ = slice(max(0, low - MIN_SHARED_PREFIX), low)
    if high < low or first[likeliest_to_differ] != second[likeliest_to_differ]:
        return 0
    if first[:low] != second[:low]:
        return 0
    while low < high:  # Slices compare far faster than a loop over the tokens.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class Storage(Protocol):
    """The part of `Runner` that moves keys and values."""

    def allocate(self, cache_shape: Shape) -> None: ...

    def read(self, row: int, length: int) -> Iterator[object]: ...

    def write(self, row: int, blocks: Iterable[object]) -> None: ...


class KVCacheManager:
    """Gives sequences their rows, copies cached prefixes into them, and resizes the cache."""

    def __init__(self, storage: Storage, limits: SchedulerConfig) -> None:
        self._storage, self._limits = storage, limits
        self.shape = NO_CACHE
        self.running: list[CacheRow] = []
        self.free: list[CacheRow] = []  # The least recently used comes first.
        self.snapshots = PrefixCache(limits.snapshot_bytes)

    def holders(self, sequence: Sequence) -> list[CachedPrefix]:
        """The rows and snapshots that `sequence` may take a prefix from, the cheapest first."""
        everyone = [*reversed(self.free), *self.snapshots, *self.running]
        return [holder for holder in everyone if may_share(holder, sequence)]

    def best_source(self, ids: list[int], sequence: Sequence) -> tuple[CachedPrefix | None, int]:
        """Where the longest usable prefix of `ids` is, and its length."""
        best, longest = None, 0
        for holder in self.holders(sequence):
            worthwhile = 1 if _is_free(holder) else MIN_SHARED_PREFIX
            if length := holder.reusable(ids, max(worthwhile, longest + 1), self._limits):
                best, longest = holder, length
        # A free row is reused where it lies, but not at the price of most of what it holds.
        if best and _is_free(best) and longest < min(MIN_SHARED_PREFIX, len(best.ids) // 2):
            return None, 0
        return best, longest

    def occupy(self, sequence: Sequence, source: CachedPrefix | None, length: int) -> CacheRow:
        """A row for `sequence`, which holds the first `length` tokens of `source`."""
        row = source if isinstance(source, CacheRow) and _is_free(source) else self.free[0]
        if isinstance(source, Snapshot):
            self.snapshots.use(source)
            self._storage.write(row.index, source.blocks[: -(-length // BLOCK)])
        elif isinstance(source, CacheRow) and source is not row:
            self._storage.write(row.index, self._storage.read(source.index, length))
        row.ids, row.furthest = (source.ids[:length], source.furthest) if source else ([], 0)
        row.sequence, row.adapter, row.cache_salt = sequence, sequence.adapter, sequence.cache_salt
        self.free.remove(row)
        self.running.append(row)
        return row

    def release(self, row: CacheRow) -> None:
        assert row.sequence
        row.sequence.proposer = row.sequence.constraint = None  # Either may hold much memory.
        row.sequence, row.branch_points = None, set()
        self.running.remove(row)
        self.free.append(row)

    def move_to_back(self, rows: list[CacheRow]) -> None:
        """Put rows that have had their turn behind the other running rows."""
        self.running = [row for row in self.running if row not in rows] + rows

    def take_snapshot(self, row: CacheRow) -> None:
        size = self._copy_bytes(row)
        if self.snapshots.make_room(size):
            blocks = list(self._storage.read(row.index, len(row.ids)))
            kept = Snapshot(list(row.ids), row.furthest, row.adapter, row.cache_salt, blocks, size)
            self.snapshots.use(kept)

    def resize(self, shape: Shape) -> None:
        """Reallocate, keeping the running rows and the last one freed, which a chat will reuse."""
        self.snapshots.max_bytes = self._limits.snapshot_bytes_beside(shape)
        self.snapshots.make_room(0)
        last_freed = [row for row in self.free[-1:] if len(row.ids) <= shape.length]
        kept = (self.running + last_freed)[: shape.rows]
        room = self._limits.memory - max(map(self._limits.cache_bytes, (self.shape, shape)))
        if sum(map(self._copy_bytes, kept)) > room - self.snapshots.size:
            for row in kept:  # They will be prefilled again.
                row.ids, row.furthest = [], 0
        contents = [list(self._storage.read(row.index, len(row.ids))) for row in kept]
        self._storage.allocate(shape)
        for index, row in enumerate(kept):
            row.index = index
            self._storage.write(index, contents.pop(0))
        empty = [CacheRow(index=index) for index in range(len(kept), shape.rows)]
        self.shape, self.free = shape, empty + kept[len(self.running) :]

    def wanted_shape(self, active: abc.Sequence[Sequence], queued: abc.Sequence[Sequence]) -> Shape:
        """The shape for the `active` sequences, with room for the `queued` ones if it is cheap."""
        limits = self._limits
        longest = max(sequence.final_length for sequence in active)
        rows = limits.cache_rows(len(active) + len(queued), longest)
        length = max(map(self._room_for, active))
        if limits.in_place and queued:  # Length costs only memory, so grow once.
            later = max(map(self._room_for, queued))
            if limits.fitting_rows(later) >= rows:
                length = max(length, later)
        length = limits.cache_length(length, rows)
        fits = rows <= limits.reserved_shape.rows and length <= limits.reserved_shape.length
        return limits.reserved_shape if fits else Shape(rows, length)

    def _room_for(self, sequence: Sequence) -> int:
        if self._limits.fixed_shapes or sequence.forced is not None:
            return sequence.final_length - 1
        return min(sequence.final_length - 1, sequence.length + _HEADROOM)

    def _copy_bytes(self, row: CacheRow) -> int:
        return self._limits.row_bytes(len(row.ids) + -len(row.ids) % BLOCK)


def _is_free(holder: CachedPrefix) -> bool:
    return isinstance(holder, CacheRow) and holder.sequence is None
