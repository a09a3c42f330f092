"""Find the jobs that could have had a crash, and count the traits that they have."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crashsite.analysis.history import Column, History, Mask, distinct

_STATED = ("job", "label", "matrix", "gpu", "cuda", "arch", "runner")
"""A job without one of these differs from a job with it. Of any other trait, it may only have
said nothing: some logs list their packages only after a crash, or only after a pass."""


class Pool(NamedTuple):
    cells: bytes
    """Which cells its jobs are in. Many groups have the same pool, and this names it."""
    size: int
    basis: str


class Pools:
    """Finds the jobs to compare a crash with. A cell is the jobs of one purpose and one suite."""

    def __init__(self, history: History) -> None:
        self._history = history
        step = int(history.purpose.max(initial=0)) + 1
        cells, self._cell = np.unique(history.suite * step + history.purpose, return_inverse=True)
        self._suite, self._purpose = np.divmod(cells, step)
        self._size = np.bincount(self._cell[history.usable], minlength=len(cells))
        self._unnamed = (history.suites[:, 0] & 1).astype(bool)[self._suite]
        self._testing = history.suites.max(axis=1)[self._suite] > 0

    def pool(self, crashed: Column, tests: Iterable[str]) -> Pool:
        """The closest comparison in which some job is clean. It includes `crashed`."""
        history = self._history
        own = self._cell[crashed[history.usable[crashed]]]
        for cells, basis in self._comparisons(self._cell[crashed], tests):  # noqa: B007
            inside = int(np.count_nonzero(cells[own]))
            if (clean := int(self._size[cells].sum()) - inside) > 0:
                break
        return Pool(cells.tobytes(), clean + len(crashed), basis)

    def jobs(self, cells: bytes) -> Mask:
        jobs: Mask = np.frombuffer(cells, bool).take(self._cell) & self._history.usable
        return jobs

    def _comparisons(self, own: Column, tests: Iterable[str]) -> Iterator[tuple[Mask, str]]:
        suites = self._history.suites
        alike = np.zeros(len(self._suite), bool)
        for purpose in distinct(self._purpose[own]):
            alike |= self._purpose == purpose
        if bits := {bit for test in tests for bit in self._history.test_bits(test)}:
            ran = np.zeros(len(suites), bool)
            for bit in bits:
                if bit >> 3 < suites.shape[1]:
                    ran |= (suites[:, bit >> 3] >> (bit & 7) & 1).astype(bool)
            yield ran[self._suite] | (alike & self._unnamed), "jobs that ran the same tests"
        if self._testing[own].all():
            named = np.bitwise_or.reduce(suites[distinct(self._suite[own])])
            named[0] &= 0xFE
            columns = np.flatnonzero(named)
            shared = (suites[:, columns] & named[columns]).any(axis=1)[self._suite]
            yield shared | (alike & self._unnamed), "jobs that ran some of the same tests"
            yield alike & self._testing, "jobs of the same kind that ran tests"
        yield alike, "jobs of the same kind"


class TraitCounts(NamedTuple):
    """How many jobs of one pool have each trait. The arrays are indexed by word."""

    mask: Mask
    having: Column
    knowing: Column
    """How many jobs are known to have the trait or to lack it."""
    pattern: NDArray[np.float64]
    """Equal for traits that the same jobs have."""
    tried: int


class Traits:
    def __init__(self, history: History, pools: Pools) -> None:
        self._history, self._pools = history, pools
        rows = history.setups
        self._setups, self._words = max(rows, default=0) + 1, max(history.words, default=0) + 1
        self._words = max(self._words, int(history.runner.max(initial=0)) + 1)
        self._word = np.concatenate([np.zeros(0, np.int64), *rows.values()])
        self._owner = np.repeat(np.array(list(rows), np.int64), [len(r) for r in rows.values()])
        # Traits of one name share a topic; topic 0 is known of every job.
        topics = dict.fromkeys(_STATED, 0)
        self.topic = np.zeros(self._words, np.int64)
        self.topic[list(history.words)] = [
            topics.setdefault(name, len(topics)) for name, _ in history.words.values()
        ]
        self._salt = np.sin(np.arange(1, self._setups + 1, dtype=float) ** 1.5)
        self.counts = lru_cache(16)(self._count)
        self.having = lru_cache(64)(self._having)
        self._knowing = lru_cache(32)(self._knowing_topic)

    def _count(self, cells: bytes) -> TraitCounts:
        mask = self._pools.jobs(cells)
        jobs = np.bincount(self._history.setup[mask], minlength=self._setups)
        having = np.bincount(self._word, jobs[self._owner], self._words).astype(np.int64)
        sums = np.bincount(self._word, (jobs * self._salt)[self._owner], self._words)
        runners = np.bincount(self._history.runner[mask], minlength=self._words)
        runners[0] = 0
        having += runners
        pattern = np.where(runners > 0, np.arange(self._words) + 0.5, sums).astype(np.float64)
        by_topic = np.bincount(self.topic, having).astype(np.int64)
        by_topic[0] = jobs.sum()
        knowing = by_topic[self.topic]
        tried = len(set(pattern[(having > 1) & (having < knowing)].tolist()))
        return TraitCounts(mask, having, knowing, pattern, max(tried, 1))

    def among(self, jobs: Column) -> Counter[int]:
        found = Counter(filter(None, self._history.runner[jobs].tolist()))
        for setup, times in Counter(self._history.setup[jobs].tolist()).items():
            for word in self._history.setups[setup].tolist():
                found[word] += times
        return found

    def _having(self, word: int) -> Mask:
        if self._history.words[word][0] == "runner":
            return np.equal(self._history.runner, word)
        return self._with(self._word == word)

    def knowing(self, word: int) -> Mask:
        return self._knowing(int(self.topic[word]))

    def _knowing_topic(self, topic: int) -> Mask:
        if not topic:
            return np.ones(len(self._history.setup), bool)
        return self._with(self.topic[self._word] == topic)

    def _with(self, entries: Mask) -> Mask:
        setups = np.zeros(self._setups, bool)
        setups[self._owner[entries]] = True
        return setups.take(self._history.setup)
