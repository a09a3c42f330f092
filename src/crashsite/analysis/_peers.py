"""Which jobs could have had a crash: those that ran the same tests."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from crashsite.analysis.history import Column, History, Mask, distinct


class Pool(NamedTuple):
    cells: bytes
    """Which cells its jobs are in. Many groups have the same pool, and this names it."""
    size: int
    basis: str


class Peers:
    """Works on cells: the jobs of one purpose that ran one suite."""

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
