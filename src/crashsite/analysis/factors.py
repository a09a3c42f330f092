"""Find the traits that crashed jobs have more often than chance explains.

Each trait, and each pair, gets a one-sided Fisher test. A 5% risk of naming any false factor is
shared out beforehand (weighted Bonferroni): among groups by their size, and within a group among
all traits of its pool, whether or not a crashed job has them. What passes is then thinned, since
a trait that merely goes along with the real one passes too.
"""

from collections import Counter
from itertools import combinations
from typing import NamedTuple

import numpy as np

from crashsite.analysis.exact import fisher, upper_bound
from crashsite.analysis.history import Column, History, Mask, count
from crashsite.analysis.pools import Traits
from crashsite.model import Factor

RISK = 0.05
_FOR_PAIRS = 0.2
_CLEAR = 0.01
"""Below this, one of two supported explanations is better than the other."""
_PAIRED, _WEIGHED, _RIVALS = 8, 24, 6
_PLAINEST = ("os", "python", "free-threaded", "gpu", "cuda", "arch", "driver", "matrix", "job")
_FINER = ("python release", "label")
"""Where the same jobs have one of these and a plainer trait, it is that trait again."""


class _Hypothesis(NamedTuple):
    """A trait, or a pair of traits, that may explain the crashes."""

    p: float
    tries: float
    words: tuple[int, ...]
    has: Mask
    known: Mask


class FactorSearch:
    """Finds the factors of one group or family, which gets `share` of the risk."""

    def __init__(
        self, history: History, traits: Traits, cells: bytes, crashed: Column, share: float
    ) -> None:
        self._history, self._traits, self._crashed, self._share = history, traits, crashed, share
        self._counts = traits.counts(cells)
        self._outside = crashed[~self._counts.mask[crashed]]
        self._pool = self._counts.mask | history.mask(crashed)

    def factors(self, since: tuple[str, Mask] | None) -> list[Factor]:
        """`since` names and marks the jobs after a regression, which is an explanation too."""
        hypotheses = [each for each in self._hypotheses() if each.p * each.tries <= RISK]
        if since:
            hypotheses = [
                hypothesis
                for hypothesis in hypotheses
                if self._beyond(hypothesis.has, since[1]) <= _CLEAR
                or self._beyond(since[1], hypothesis.has) > _CLEAR
            ]
        factors = []
        for cluster in self._thinned(sorted(hypotheses, key=self._rank)[:_WEIGHED]):
            for hypothesis in cluster:
                factor = self._factor(
                    hypothesis, [other for other in cluster if other is not hypothesis]
                )
                if since and self._beyond(hypothesis.has, since[1]) > _CLEAR:
                    factor.confounded_with.insert(0, f"the commits since {since[0]}")
                    factor.separate_by = f"{since[0]} without {self._label(hypothesis)}"
                factors.append(factor)
        return factors

    def _hypotheses(self) -> list[_Hypothesis]:
        counts, traits = self._counts, self._traits
        crashed, extra = traits.among(self._crashed), traits.among(self._outside)
        crashed_knowing: Counter[int] = Counter()
        extra_knowing: Counter[int] = Counter()
        for word, times in crashed.items():
            crashed_knowing[traits.topic[word]] += times
            extra_knowing[traits.topic[word]] += extra[word]
        crashed_knowing[0], extra_knowing[0] = len(self._crashed), len(self._outside)
        scored = []
        for word, times in crashed.items():
            topic = traits.topic[word]
            having = int(counts.having[word]) + extra[word]
            knowing = int(counts.knowing[word]) + extra_knowing[topic]
            if times > 1 and times * knowing > having * crashed_knowing[topic]:
                scored.append((fisher(times, having, crashed_knowing[topic], knowing), word))
        scored.sort(key=lambda pair: (pair[0], self._plainness((pair[1],))))
        if not scored or scored[0][0] > _CLEAR:
            return []
        # A crashed job outside the pool can make a trait testable that the pool did not count.
        tried = counts.tried + sum(
            not 1 < counts.having[word] < counts.knowing[word] for _, word in scored
        )
        tries = tried / (self._share * (1 - _FOR_PAIRS))
        alike: Counter[float] = Counter()
        singles: list[_Hypothesis] = []
        parts: list[_Hypothesis] = []
        for p, word in scored:
            alike[counts.pattern[word]] += 1
            copies = alike[counts.pattern[word]]
            if copies > 1 and self._history.words[word][0] in _FINER:
                continue
            single = p * tries <= RISK and copies <= _RIVALS and len(singles) < _WEIGHED
            part = p < RISK and copies == 1 and len(parts) < _PAIRED
            if single or part:
                known = traits.knowing(word) & self._pool
                hypothesis = _Hypothesis(p, tries, (word,), traits.having(word) & known, known)
                singles += [hypothesis] * single
                parts += [hypothesis] * (part and self._history.words[word][0] != "job")
        tries = max(1, tried * (tried - 1) / 2) / (self._share * _FOR_PAIRS)
        for a, b in combinations(parts, 2):
            has = a.has & b.has
            if max(self._test(has, a.has), self._test(has, b.has)) <= _CLEAR:
                known = a.known & b.known
                words = tuple(sorted(a.words + b.words, key=lambda w: self._plainness((w,))))
                singles.append(_Hypothesis(self._test(has, known), tries, words, has, known))
        return singles

    def _thinned(self, hypotheses: list[_Hypothesis]) -> list[list[_Hypothesis]]:
        """Clusters of hypotheses that the data cannot tell apart, each with its best first."""
        clusters: list[list[_Hypothesis]] = []
        explained = np.zeros_like(self._pool)
        for hypothesis in hypotheses:
            others = [explained, *(cluster[0].has for cluster in clusters)]
            # What every crash has is worth naming on less evidence than a second cause.
            covers_the_rest = (
                len(hypothesis.words) == 1
                and hypothesis.has[self._crashed].all()
                and self._test(hypothesis.has, self._pool & ~explained) <= RISK
            )
            rivals = next((c for c in clusters if self._rivals(c[0], hypothesis)), None)
            if rivals is not None:
                rivals += [hypothesis] * (len(rivals) < _RIVALS)
            elif (
                not clusters
                or covers_the_rest
                or all(
                    self._beyond(hypothesis.has, other) * hypothesis.tries <= RISK
                    for other in others
                )
            ):
                clusters.append([hypothesis])
                explained = explained | hypothesis.has
        return clusters

    def _rivals(self, best: _Hypothesis, hypothesis: _Hypothesis) -> bool:
        narrow = len(hypothesis.words) > 1 or self._history.words[hypothesis.words[0]][0] == "job"
        if narrow and count(hypothesis.has[self._crashed]) < count(best.has[self._crashed]):
            return False
        return self._beyond(best.has, hypothesis.has) > _CLEAR

    def _test(self, has: Mask, among: Mask) -> float:
        has = has & among
        crashed = self._crashed
        return fisher(count(has[crashed]), count(has), count(among[crashed]), count(among))

    def _beyond(self, has: Mask, other: Mask) -> float:
        """How surely `has` matters among jobs that are alike in `other`."""
        return min(self._test(has, self._pool & other), self._test(has, self._pool & ~other))

    def _plainness(self, words: tuple[int, ...]) -> tuple[object, ...]:
        name, value = self._history.words[words[0]]
        place = _PLAINEST.index(name) if name in _PLAINEST else len(_PLAINEST)
        return len(words), place, name, value

    def _rank(self, hypothesis: _Hypothesis) -> tuple[object, ...]:
        return hypothesis.p, self._plainness(hypothesis.words)

    def _named(self, hypothesis: _Hypothesis) -> tuple[str, str]:
        names, values = zip(*(self._history.words[word] for word in hypothesis.words), strict=True)
        return " + ".join(names), " + ".join(values)

    def _label(self, hypothesis: _Hypothesis) -> str:
        return " ".join(self._named(hypothesis))

    def _factor(self, hypothesis: _Hypothesis, rivals: list[_Hypothesis]) -> Factor:
        name, value = self._named(hypothesis)
        crashed, jobs = count(hypothesis.has[self._crashed]), count(hypothesis.has)
        without = count(hypothesis.known[self._crashed]) - crashed, count(hypothesis.known) - jobs
        return Factor(
            name=name,
            value=value,
            crashed=crashed,
            jobs=jobs,
            p=hypothesis.p * hypothesis.tries,
            crashed_without=without[0],
            jobs_without=without[1],
            bound_without=upper_bound(*without),
            confounded_with=[self._label(rival) for rival in rivals],
            separate_by=self._separation(hypothesis, rivals[0]) if rivals else None,
        )

    def _separation(self, a: _Hypothesis, b: _Hypothesis) -> str:
        for one, other in ((a, b), (b, a)):
            if (only := one.has & ~other.has).any():
                job = self._history.job(int(only.argmax())).name
                return f"more of {job}, which has {self._label(one)} but not {self._label(other)}"
        if self._named(a)[0] == "job":
            a, b = b, a
        return f"a job with {self._label(a)} but without {self._label(b)}"
