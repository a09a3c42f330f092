"""Count the jobs that have each trait."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crashsite.analysis._peers import Peers
from crashsite.analysis.history import Column, History, Mask

_STATED = ("job", "label", "matrix", "gpu", "cuda", "arch", "runner")
"""A job without one of these differs from a job with it. Of any other trait, it may only have
said nothing: some logs list their packages only after a crash, or only after a pass."""


class Census(NamedTuple):
    """Of one pool. The arrays are indexed by word."""

    mask: Mask
    having: Column
    knowing: Column
    """How many jobs are known to have the trait or to lack it."""
    pattern: NDArray[np.float64]
    """Equal for traits that the same jobs have."""
    tried: int


class Traits:
    def __init__(self, history: History, peers: Peers) -> None:
        self._history, self._peers = history, peers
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
        self.census = lru_cache(16)(self._census)
        self.having = lru_cache(64)(self._having)
        self._knowing = lru_cache(32)(self._knowing_topic)

    def _census(self, cells: bytes) -> Census:
        mask = self._peers.jobs(cells)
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
        return Census(mask, having, knowing, pattern, max(tried, 1))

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
