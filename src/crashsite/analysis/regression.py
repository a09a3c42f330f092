"""Find when a crash began, where the clean jobs before it are too many to be luck."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import ceil, log
from typing import NamedTuple

import numpy as np

from crashsite.analysis.exact import fisher, rate
from crashsite.analysis.history import Column, History, Hit, Mask, count, distinct, iso
from crashsite.model import DependencyWindow, Point, Regression, Symptom

_TRUNKS = ("main", "master", "trunk", "develop")
_RISK = 0.01
_RISK_IF_CONSTANT = 0.051
"""For a crash in every job since the first, which chance hardly ever produces."""
_GAPS = 2
"""How many of the longest clean stretches are tried."""
_MISS = 0.05
"""The accepted chance that `last_good` was bad already."""
_NO_SYMPTOM = ("exception",)


class Onset(NamedTuple):
    last_good: Point
    first_bad: Point
    regression: Regression
    since: int
    """When the first bad run was created."""
    succeeds: list[str]
    """The groups that the same jobs had from `last_good` until this one took over."""


class Timeline:
    def __init__(self, history: History, links: dict[str, str]) -> None:
        self._history, self._links = history, links
        self._hits: dict[int, list[Hit]] = {}
        for hit in history.hits:
            if hit.kind not in _NO_SYMPTOM:
                self._hits.setdefault(hit.job, []).append(hit)
        self._ordered = lru_cache(8)(self._order)
        self._troubled = lru_cache(8)(self._with_other_crashes)

    def _with_other_crashes(self, usual: frozenset[str]) -> Mask:
        jobs = [job for job, hits in self._hits.items() if any(h.group not in usual for h in hits)]
        return self._history.mask(np.array(jobs, np.int64))

    def _order(self, line: int) -> tuple[Column, Column]:
        """A branch's jobs, and each one's step: commits as first seen, then runs of a commit."""
        history = self._history
        jobs = np.flatnonzero(history.line == line)
        commit, created = history.commit[jobs], history.created[jobs]
        first = np.full(commit.max() + 1, created.max())
        np.minimum.at(first, commit, created)
        order = np.lexsort((history.started[jobs], created, commit, first[commit]))
        jobs, commit, created = jobs[order], commit[order], created[order]
        new = (commit[1:] != commit[:-1]) | (created[1:] != created[:-1])
        return jobs, np.concatenate([[0], np.cumsum(new)])

    def onset(self, crashed: Column, pool: Mask, groups: set[str]) -> Onset | None:
        history = self._history
        lines = Counter(filter(None, history.line[crashed].tolist()))
        if not lines:
            return None
        line = max(lines, key=lambda x: (history.words[x][1].split()[-1] in _TRUNKS, lines[x]))
        if lines[line] < 2:
            return None
        jobs, step = self._ordered(line)
        # Only a job that can have the crash is a witness against it, unless names never recur.
        names = np.zeros(history.name.max() + 1, bool)
        names[history.name[crashed]] = True
        alike = names[history.name[jobs]]
        if count(alike) > len(distinct(history.name[crashed])):
            jobs, step = jobs[alike], step[alike]
        bad = history.mask(crashed)[jobs]
        # A crash that came back, or had one stray forerunner, begins after a long clean stretch.
        at = np.flatnonzero(bad)
        risk = _RISK / 2 / len(at)
        for crash in _before_gaps(at, risk):
            later = step > step[crash]
            if count(bad[later]) > 1 and (
                found := self._onset(jobs[later], step[later], bad[later], pool, groups, risk)
            ):
                return found
        return self._onset(jobs, step, bad, pool, groups)

    def _onset(
        self,
        jobs: Column,
        step: Column,
        bad: Mask,
        pool: Mask,
        groups: set[str],
        risk: float | None = None,
    ) -> Onset | None:
        history = self._history
        first, last = step[bad][[0, -1]]
        if first == step[0]:
            return None
        # A job that died of something else says nothing either way, unless it always has.
        earliest = jobs[step == step[0]].tolist()
        usual = frozenset(hit.group for job in earliest for hit in self._hits.get(job, ()))
        troubled = self._troubled(usual)[jobs]
        clean = pool[jobs] & ~bad & ~troubled
        seen = bad | clean
        before = np.flatnonzero(clean & (step < first))
        crashes, good = count(bad), len(before)
        after, span = count(seen & (step >= first)), count(seen & (step >= first) & (step <= last))
        # It may have been fixed since. The last crash is in the span by definition.
        p = min(
            fisher(crashes, after, crashes, good + after),
            fisher(crashes - 1, span - 1, crashes - 1, good + span - 1),
        )
        if p > (risk or (_RISK_IF_CONSTANT if crashes == after else _RISK)):
            return None
        chance = (crashes - 1) / (span - 1)
        needed = 1 if chance == 1 else ceil(log(_MISS) / log(1 - chance))
        # Those of the last good run count too, so the latest of its jobs stands for it.
        good_step = step[before[max(0, good - needed)]]
        good_at = before[step[before] == good_step][-1]
        bad_at = int(bad.argmax())
        last_good, first_bad = self._point(jobs[good_at]), self._point(jobs[bad_at])
        firsts: dict[str, Hit] = {}
        earlier = troubled & (step > step[before[-1]]) & (step < first)
        shown = earlier | bad
        for job, is_bad in zip(jobs[shown].tolist(), bad[shown].tolist(), strict=True):
            for hit in self._hits.get(job, ()):
                if hit.group in groups or not (is_bad or hit.group in usual):
                    firsts.setdefault(hit.group, hit)
        project = history.job(int(jobs[bad_at])).project
        regression = Regression(
            branch=history.job(int(jobs[bad_at])).branch,
            p=p,
            rate=rate(crashes, span),
            clean_since=after - span,
            compare_url=_compare(project, last_good.commit, first_bad.commit),
            latest_clean=self._point(jobs[before[-1]]),
            dependencies=[
                DependencyWindow(name, was, now, _compare(self._links.get(name), was, now))
                for name, now in first_bad.dependencies.items()
                if (was := last_good.dependencies.get(name))
            ],
            symptoms=[
                Symptom(hit.group, hit.kind, hit.signature, self._point(hit.job))
                for hit in (firsts.values() if len(firsts) > 1 else ())
            ],
        )
        since = int(history.created[jobs[bad_at]])
        return Onset(last_good, first_bad, regression, since, sorted(firsts.keys() - groups))

    def _point(self, index: int) -> Point:
        job = self._history.job(int(index))
        return Point(
            commit=job.commit,
            time=iso(job.started),
            url=job.url,
            commit_url=f"{job.project}/commit/{job.commit}" if job.project else None,
            dependencies=job.dependencies,
        )


def _before_gaps(at: Column, risk: float) -> Iterator[int]:
    """Of the crashes at these places, latest first, each after which too long a pause begins."""
    gaps = np.diff(at) - 1
    for gap in sorted(np.argsort(gaps, kind="stable")[-_GAPS:].tolist(), reverse=True):
        crashes, span = len(at) - gap - 1, int(at[-1] - at[gap + 1]) + 1
        if fisher(crashes, span, crashes, span + int(gaps[gap])) <= risk:
            yield int(at[gap])


def _compare(project: str | None, good: str | None, bad: str | None) -> str | None:
    return f"{project.rstrip('/')}/compare/{good}...{bad}" if project and good != bad else None
