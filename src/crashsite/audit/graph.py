"""Keep a graph of millions of functions and addresses in NumPy arrays."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from crashsite.binaries.image import Addresses, find


class Graph(NamedTuple):
    """Holds edges as pairs of numbers, ordered by their source."""

    sources: Addresses
    targets: Addresses

    @classmethod
    def of(cls, sources: Addresses, targets: Addresses) -> "Graph":
        keep = (sources >= 0) & (targets >= 0) & (targets < 1 << 32)
        pairs = distinct(sources[keep] << 32 | targets[keep])
        return cls(pairs >> 32, pairs & 0xFFFF_FFFF)

    def reversed(self) -> "Graph":
        return Graph.of(self.targets, self.sources)

    def at(self, source: int) -> list[int]:
        low, high = self.sources.searchsorted((source, source + 1))
        targets: list[int] = self.targets[low:high].tolist()
        return targets

    def from_any(self, sources: Iterable[int]) -> set[int]:
        wanted = np.fromiter(sources, np.int64)
        low = self.sources.searchsorted(wanted)
        return set(self.targets[between(low, self.sources.searchsorted(wanted, "right"))].tolist())

    def into_any(self, targets: Iterable[int]) -> set[int]:
        wanted = ordered(targets)
        if not len(wanted):
            return set()
        near = np.flatnonzero((self.targets >= wanted[0]) & (self.targets <= wanted[-1]))
        return set(self.sources[near[find(wanted, self.targets[near]) >= 0]].tolist())

    def closure(self, seeds: Iterable[int]) -> set[int]:
        reached = frontier = set(seeds)
        while frontier := self.from_any(frontier) - reached:
            reached |= frontier
        return reached


def ordered(numbers: Iterable[int]) -> Addresses:
    return np.array(sorted(numbers), np.int64)


def between(lows: Addresses, highs: Addresses) -> Addresses:
    """All the numbers of several ranges."""
    counts = highs - lows
    offsets: Addresses = np.repeat(lows - counts.cumsum() + counts, counts)
    return offsets + np.arange(counts.sum())


def distinct(values: Addresses) -> Addresses:
    """Like np.unique, but by sorting, which is quicker here than hashing."""
    values = np.sort(values)
    return np.concatenate((values[:1], values[1:][values[1:] != values[:-1]]))


def holding(starts: Addresses, ends: Addresses, addresses: Addresses) -> Addresses:
    """Which of some ordered ranges holds each address; -1 where none does."""
    if not len(starts):
        return np.full(len(addresses), -1)
    index = starts.searchsorted(addresses, "right") - 1
    return np.where(addresses < ends[index], index, -1)
