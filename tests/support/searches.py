"""Seeded stand-ins for a flaky crash, on which the search algorithms are measured."""

import random

import numpy as np

from crashsite.analysis.bisection import Bisector
from crashsite.analysis.boundary import chain


def bisect(parents, outcome, rate=None, build=0):
    """`outcome(node)` is a run's state, or that with its reason and form. Counts every run."""
    course, runs, builds, current = Bisector(parents, rate), 0, 0, None
    while True:
        costs = np.where(np.arange(len(parents)) == current, 0.0, build) if build else None
        if (node := course.next(costs)) is None:
            return course, runs, builds
        state = outcome(node)
        course.record(node, *([state] if isinstance(state, str) else state))
        runs, builds, current = runs + 1, builds + (node != current), node
        assert runs < 5000


def flaky(first_bad, rate, seed):
    chance = random.Random(seed)
    return lambda node: "crash" if node >= first_bad and chance.random() < rate else "clean"


def culprit(seed, commits=256):
    """Each commit is the culprit once in any `commits` seeds in a row."""
    return 1 + seed * 97 % commits


def survey(rate, seeds, *, known=False, build=0):
    """For each search of 256 commits: its runs, its builds, and whether it was right."""
    rows, parents = [], chain(257)
    for seed in seeds:
        outcome = flaky(culprit(seed), rate, seed)
        course, runs, builds = bisect(parents, outcome, rate if known else None, build)
        right = not course.ends_fail and course.search.belief().nodes == [culprit(seed)]
        rows.append((runs, builds, right))
    return np.array(rows).T
