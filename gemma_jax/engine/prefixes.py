"""Tokens that are in a cache already: in a row of the pool, or in a snapshot of one."""

from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass, field

from gemma_jax.engine.limits import SchedulerConfig
from gemma_jax.engine.sequence import Sequence

MIN_SHARED_PREFIX = 8  # Fewer tokens than this are quicker to prefill than to copy.
_MAX_SNAPSHOTS = 64  # Every new sequence is compared with each.


@dataclass(eq=False)
class CachedPrefix:
    ids: list[int] = field(default_factory=list)
    furthest: int = 0  # The most tokens that its rings were given. It may have gone back since.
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
    """A row of the pool. When its sequence ends it keeps the tokens, which another may want."""

    index: int = 0
    sequence: Sequence | None = None
    branch_points: set[int] = field(
        default_factory=set
    )  # Lengths at which other prompts leave this one.

    def extend(self, tokens: list[int]) -> None:
        self.ids += tokens
        self.furthest = max(self.furthest, len(self.ids))


class PrefixCache:
    """The most recently used, within a bound in bytes."""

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
        """Keep it as the most recent."""
        self._kept = [*(other for other in self._kept if other is not snapshot), snapshot]


def may_share(first: CachedPrefix | Sequence, second: CachedPrefix | Sequence) -> bool:
    """Whether one may use the other's keys and values, where their ids are the same."""
    return first.adapter == second.adapter and first.cache_salt == second.cache_salt


def shared_length(first: list[int], second: list[int], at_least: int = 1) -> int:
    """The length of their common start; 0 if that is under `at_least`."""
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
