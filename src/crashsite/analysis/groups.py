"""A history in; groups and families out, with only the conclusions that it supports."""

from collections import Counter
from typing import Any

import numpy as np

from crashsite.analysis._factors import Search
from crashsite.analysis._families import Link, joined, links
from crashsite.analysis._peers import Peers
from crashsite.analysis._regression import Onset, Timeline
from crashsite.analysis._traits import Traits
from crashsite.analysis.exact import rate
from crashsite.analysis.history import History, Hit, distinct, iso
from crashsite.model import Family, Group

FAMILY = "f-"
"""A family's id is this and the id of its oldest group."""


class _Case:
    """The crashes of one group or family."""

    def __init__(self, hits: list[Hit], history: History, peers: Peers, timeline: Timeline) -> None:
        self.hits, self._history = hits, history
        jobs = distinct(np.array([hit.job for hit in hits]))
        self.times = history.started[jobs].tolist()
        self.crashed = jobs[history.counted[jobs]]
        self.tests = Counter(hit.test for hit in hits if hit.test)
        self.pool = peers.pool(self.crashed, self.tests)
        self.onset: Onset | None = None
        if np.count_nonzero(history.line[self.crashed]) > 1:
            groups = {hit.group for hit in hits}
            self.onset = timeline.onset(self.crashed, peers.jobs(self.pool.cells), groups)

    @property
    def weight(self) -> int:
        """One crash can show no factor, so it takes no share of the risk."""
        return len(self.crashed) if len(self.crashed) > 1 else 0

    def trend(self, traits: Traits, total_weight: int) -> dict[str, Any]:
        history, onset, factors = self._history, self.onset, []
        if self.weight:
            since = None
            if onset:
                since = (onset.first_bad.commit or "")[:10], history.created >= onset.since
            share = self.weight / total_weight
            factors = Search(history, traits, self.pool.cells, self.crashed, share).factors(since)
        return {
            "count": len(self.hits),
            "tests": dict(sorted(self.tests.items(), key=lambda pair: (-pair[1], pair[0]))),
            "first_seen": iso(min(filter(None, self.times), default=0)),
            "last_seen": iso(max(self.times)),
            "rate": rate(len(self.crashed), self.pool.size) if len(self.crashed) else None,
            "compared_with": self.pool.basis,
            "factors": factors,
            "first_bad": onset and onset.first_bad,
            "last_good": onset and onset.last_good,
            "regression": onset and onset.regression,
        }


def analyse(history: History, dependency_urls: dict[str, str]) -> tuple[list[Group], list[Family]]:
    """Each list has the commonest first."""
    hits: dict[str, list[Hit]] = {}
    for hit in history.hits:
        hits.setdefault(hit.group, []).append(hit)
    hits = dict(sorted(hits.items(), key=lambda pair: (-len(pair[1]), pair[0])))
    peers, timeline = Peers(history), Timeline(history, dependency_urls)
    cases = {group: _Case(found, history, peers, timeline) for group, found in hits.items()}

    related = {}
    for members, reasons in joined([*_successions(cases, history), *links(history, hits)]):
        family = FAMILY + min(members, key=lambda group: (min(cases[group].times), group))
        ordered = sorted(members, key=lambda group: (-len(hits[group]), group))
        related[family] = ordered, reasons
        cases[family] = _Case(
            [h for group in ordered for h in hits[group]], history, peers, timeline
        )

    traits, total = Traits(history, peers), sum(case.weight for case in cases.values())
    # In this order, each pool is counted once.
    by_pool = sorted(cases.items(), key=lambda pair: pair[1].pool.cells)
    trends = {name: case.trend(traits, total) for name, case in by_pool}
    family_of = {group: family for family, (members, _) in related.items() for group in members}
    groups = [
        Group(
            id=group,
            kind=first.kind,
            signature=first.signature,
            strength=first.strength,
            family=family_of.get(group),
            **trends[group],
        )
        for group, (first, *_) in hits.items()
    ]
    families = [
        Family(id=family, groups=members, reasons=reasons, **trends[family])
        for family, (members, reasons) in related.items()
    ]
    return groups, sorted(families, key=lambda family: (-family.count, family.id))


def _successions(cases: dict[str, _Case], history: History) -> list[Link]:
    """One crash that began after the last good run, and ended when another began."""
    found = []
    for group, case in cases.items():
        if not (onset := case.onset):
            continue
        for earlier in onset.succeeds:
            jobs = cases[earlier].crashed
            jobs = jobs[history.line[jobs] > 0]
            began, ended = history.started[jobs].min(), history.created[jobs].max()
            clean = onset.regression.latest_clean.time or ""
            if (iso(int(began)) or "") >= clean and ended <= onset.since:
                commit = (onset.first_bad.commit or "")[:10]
                reason = f"{group} took over from {earlier} in the same jobs, at {commit}"
                found.append(([earlier, group], reason))
    return found
