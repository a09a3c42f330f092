"""Which nodes of a history descend from which, in a form that sums over all of them at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Ancestry:
    """Nodes are numbered parents first, and each is its own ancestor.

    A node's ancestors are kept as runs of consecutive numbers: one in a straight history, and
    one more for each branch that is still open.
    """

    def __init__(self, parents: Sequence[Sequence[int]]) -> None:
        runs: list[list[tuple[int, int]]] = []
        for node, own in enumerate(parents):
            merged: list[tuple[int, int]] = []
            for start, end in sorted([*(r for p in own for r in runs[p]), (node, node + 1)]):
                if merged and start <= merged[-1][1]:
                    merged[-1] = merged[-1][0], max(end, merged[-1][1])
                else:
                    merged.append((start, end))
            runs.append(merged)
        self.size = len(runs)
        self._counts = np.array([len(own) for own in runs])
        self._first = np.cumsum(self._counts) - self._counts
        self._starts, self._ends = np.array([run for own in runs for run in own]).T

    def of(self, node: int) -> NDArray[np.bool_]:
        found = np.zeros(self.size, bool)
        for run in range(self._first[node], self._first[node] + self._counts[node]):
            found[self._starts[run] : self._ends[run]] = True
        return found

    def over_ancestors(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each node, the sum of its ancestors' rows."""
        totals = np.zeros((self.size + 1, *values.shape[1:]))
        np.cumsum(values, axis=0, out=totals[1:])
        return np.add.reduceat(totals[self._ends] - totals[self._starts], self._first)

    def over_descendants(self, values: NDArray[Any]) -> NDArray[Any]:
        steps, spread = np.zeros(self.size + 1, values.dtype), np.repeat(values, self._counts)
        np.add.at(steps, self._starts, spread)
        np.subtract.at(steps, self._ends, spread)
        return np.cumsum(steps)[:-1]


def chain(size: int) -> list[list[int]]:
    """The parents of a straight history."""
    return [[node - 1] if node else [] for node in range(size)]
