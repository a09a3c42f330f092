"""`crashsite verify`: run until a crash that is still there would have shown."""

import shlex
from collections import defaultdict

from crashsite.analysis.exact import upper_bound
from crashsite.analysis.machines import obstacles
from crashsite.analysis.shrink import runs_needed
from crashsite.errors import UserError
from crashsite.experiments._bench import Bench, Options, Plan, Spent, Trial, open_bench
from crashsite.experiments._outcome import Outcome
from crashsite.experiments._records import choose_target, existing_store, save
from crashsite.experiments._target import Target, Verdict, among
from crashsite.model import Environment, Reproduction, Subject, Verification
from crashsite.redact import Redactor

_UNKNOWN_RATE = 0.1
"""What the runs rule out where no rate is known."""
_BUDGET = 10_000
_VOID_RUNS = 3


def verify(options: Options, rate: float | None, runs: int | None) -> Verification:
    """`runs` is the budget or, where no rate is known, the number to make."""
    check = _Check(options, rate)
    with open_bench(options, runs or _BUDGET) as bench:
        try:
            check.run(bench, runs)
        except Spent:
            check.spent = True
    result = check.conclude()
    save(options, result.group, "verify", result)
    return result


class _Check:
    def __init__(self, options: Options, rate: float | None) -> None:
        self._options = options
        self._target, self._subject = choose_target(options)
        if options.match is None:
            self._target.mode = "crash"
        self._result = Verification(rate=rate)
        self._here = Environment()
        self._void = self._other = ""
        self._voids = 0
        self._skipped: list[str] = []
        self._needed: list[str] = []
        self.spent = False

    def run(self, bench: Bench, runs: int | None) -> None:
        result = self._result
        trial = Trial(self._options.command, plan=Plan(stop_at=self._target.stop_at))
        # The first run shows which tests there are, and so which recorded crash is meant.
        (first,) = bench.run(trial, 1)
        if first.status is None:
            raise UserError(first.last_line)
        self._here = first.findings.environment or self._here
        self._recall(first)
        self._count(first)
        wanted = runs_needed(result.rate) if result.rate else runs or runs_needed(_UNKNOWN_RATE)
        while result.fixed is None and result.runs < wanted:
            if self._voids >= _VOID_RUNS + 3 * result.runs:
                return
            bench.progress(f"{result.runs} of {wanted} clean runs")
            for outcome in bench.run(trial, wanted - result.runs):
                self._count(outcome)
        if result.fixed is None:
            result.fixed = True

    def _recall(self, outcome: Outcome) -> None:
        subject = self._subject = self._subject or _meant(self._options, outcome)
        if subject is None:
            return
        result = self._result
        result.group = subject.id
        self._target.expect(subject)
        result.differences = obstacles(subject, self._here)
        repro = subject.result("repro", Reproduction)
        same_command = repro and repro.command == Redactor().command(self._options.command)
        self._needed = [] if same_command else self._target.needs
        if result.rate is None:
            result.rate, source = _recorded_rate(subject, repro, alone=bool(same_command))
            if result.rate:
                result.notes.append(f"The rate is the low end of the 95% interval of {source}.")

    def _count(self, outcome: Outcome) -> None:
        result = self._result
        verdict = self._target.judge(outcome)
        if verdict.state != "crash" and outcome.crashes:
            # What is asked about may be gone, but "fixed" would mislead.
            verdict = Target("crash").judge(outcome)
            result.notes.append("This is another crash than the one that --match names.")
        elif verdict.state in ("clean", "other") and (absent := _absent(self._needed, outcome)):
            verdict = Verdict("void", f"repro found that it needs {absent}, which never ran")
        if verdict.state == "crash":
            result.runs += 1
            if result.fixed is None:
                result.fixed, result.crash, result.confidence = False, verdict.crash, 1.0
                how = "crashed" if verdict.crash else f"failed: {verdict.why}"
                result.reason = f"run {result.runs} {how}"
        elif verdict.state == "void" or (verdict.state == "other" and not outcome.sessions):
            # A program that fails may never have got to where it used to crash.
            self._voids, self._void = self._voids + 1, verdict.why
        else:
            result.runs += 1
            self._other = verdict.why or self._other
            self._skipped = [r.node for r in outcome.results if r.outcome == "skipped"]

    def conclude(self) -> Verification:
        result = self._result
        result.notes = list(dict.fromkeys(result.notes))
        if self._other:
            result.notes.append(f"A test failed without crashing: {self._other}")
        if result.fixed is False:
            return result
        if self._skipped and not self._target.tests:
            count, first = len(self._skipped), self._skipped[0]
            more = f" and {count - 1} more" * (count > 1)
            result.notes.append(f"Skipped, and so not checked: {first}{more}.")
        if result.runs:
            result.bound = upper_bound(0, result.runs)
            result.confidence = 1 - (1 - result.rate) ** result.runs if result.rate else 0.95
            if self._voids:
                result.notes.append(f"{self._voids} more runs counted for nothing: {self._void}")
        clean = f"{result.runs} clean run{'s' * (result.runs != 1)}"
        if result.differences:
            result.fixed = result.confidence = None
            result.reason = f"{clean}, but this machine may be unable to show the crash"
        elif result.fixed and result.rate:
            result.reason = (
                f"{clean}. A crash at the rate {result.rate:.3g} would have shown with "
                f"{result.confidence:.1%} confidence"
            )
        elif result.fixed:
            result.reason = (
                f"{clean}. No rate is known, so they show only that it is now below "
                f"{result.bound:.1%}, with 95% confidence"
            )
        elif self.spent and result.runs:
            wanted = runs_needed(result.rate or _UNKNOWN_RATE)
            result.reason = f"the budget allowed {clean}, and it takes {wanted}; raise --runs"
        else:
            result.reason = self._void
        return result


def _meant(options: Options, outcome: Outcome) -> Subject | None:
    """The store's commonest crash among those that this command could show."""
    with existing_store(options) as store:
        if store is None:
            return None
        overview, sessions = store.overview(), outcome.sessions.values()
        tests = defaultdict(list)
        for test in (test for session in sessions for test in session.collected):
            tests[_function(test)].append(test)
        files = [file for session in sessions for file in session.files.values()]
        name = shlex.join(Redactor().command(options.command))[:200]

        def closeness(group: str, seen: list[str]) -> tuple[bool, ...]:
            return (
                any(among(test, [each]) for each in seen for test in tests[_function(each)]),
                any(o.job.name == name for o in store.occurrences(group)),
                any(among(file, [test.partition("::")[0] for test in seen]) for file in files),
                len(overview.groups) == 1 and not (sessions and seen),
            )

        ranked = {g.id: closeness(g.id, list(g.tests)[:20]) for g in overview.groups}
        best = max(ranked, key=ranked.__getitem__, default=None)
        return store.subject(best, overview) if best and any(ranked[best]) else None


def _function(test: str) -> str:
    return test.partition("[")[0].rpartition("::")[2]


def _absent(needed: list[str], outcome: Outcome) -> str | None:
    """The first of these tests and test files that the run left out."""
    seen = [result.node for result in outcome.results]
    seen += [file for session in outcome.sessions.values() for file in session.files.values()]
    return next((test for test in needed if not any(among(x, [test]) for x in seen)), None)


def _recorded_rate(
    subject: Subject, repro: Reproduction | None, *, alone: bool
) -> tuple[float | None, str]:
    """`alone`: repro measured this very command, so the swept jobs add nothing."""
    rates = []
    if repro and repro.interval and (low := repro.interval[0]):
        rates.append((low, f"repro's {repro.crashed} crashes in {repro.runs} runs"))
        if alone:
            return rates[0]
    if (jobs := subject.trend.rate) and jobs.low:
        rates.append((jobs.low, f"the store's {jobs.crashed} crashes in {jobs.jobs} jobs"))
    return min(rates) if rates else (None, "")
