"""Texts to embed, laid one after another in rows of a few lengths. Plain Python."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Each length is a program to compile.
LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 3072, 4096, 6144, 8192)
ONE_ROW = 2048  # A job of so many tokens or fewer takes the shortest row that holds it all.
_USUAL = 1024
_FULL_ENOUGH = 0.85


class PackedRow(NamedTuple):
    length: int
    texts: list[int]  # Indices.


def max_texts(length: int) -> int:
    """In a row. BOS, a word and EOS are three tokens."""
    return min(length, LENGTHS[-1]) // 3


def packed_rows(counts: Sequence[int]) -> Iterator[PackedRow]:
    """Rows that hold each text once, the longest first, given how many tokens each has."""
    waiting = _Waiting(counts)
    least = _holding(sum(counts)) if sum(counts) <= ONE_ROW else _USUAL
    while waiting.lengths:
        shortest = max(least, _holding(waiting.lengths[-1]))
        # Texts of 600 tokens would leave much of a row of 1,024 empty, so try a longer one.
        longer = [length for length in LENGTHS if shortest < length <= 2 * shortest]
        tried = {length: waiting.filling(length) for length in (shortest, *longer)}
        length = max(tried, key=lambda length: min(sum(tried[length]) / length, _FULL_ENOUGH))
        yield PackedRow(length, [waiting.take(count) for count in tried[length]])


def _holding(tokens: int) -> int:
    beyond_the_list = tokens + -tokens % LENGTHS[-1]
    return next((length for length in LENGTHS if length >= tokens), beyond_the_list)


class _Waiting:
    """The texts that have no row yet, by their count of tokens."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._texts: dict[int, list[int]] = {}
        for index, count in enumerate(counts):
            self._texts.setdefault(count, []).append(index)
        self.lengths = sorted(self._texts)

    def filling(self, length: int) -> list[int]:
        """The counts of the texts for a row: again and again, the longest that still fits."""
        chosen: list[int] = []
        room, end = length, len(self.lengths)
        while end := bisect.bisect(self.lengths, room, hi=end):
            end -= 1
            count = self.lengths[end]
            copies = min(len(self._texts[count]), room // count)
            chosen += [count] * copies
            room -= count * copies
        return chosen[: max_texts(length)]

    def take(self, count: int) -> int:
        index = self._texts[count].pop()
        if not self._texts[count]:
            self.lengths.remove(count)
        return index
