"""The steps of `repro`: measure the rate, shrink the run, and try amplifiers."""

import os
from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from crashsite.analysis.exact import rate
from crashsite.analysis.shrink import runs_needed
from crashsite.config import load_knowledge
from crashsite.diagnose import advice_for
from crashsite.diagnose.same_bug import MEMORY_KINDS
from crashsite.errors import UserError
from crashsite.experiments.repro.amplifiers import amplify, under_valgrind
from crashsite.experiments.repro.reproducer import plain, shell_line
from crashsite.experiments.trials.leftovers import Leftovers, shown_path
from crashsite.experiments.trials.outcome import Outcome
from crashsite.experiments.trials.reduction import Baseline, Reduction, planned
from crashsite.experiments.trials.runner import OutOfBudget, SearchOptions, Trial, TrialRunner
from crashsite.experiments.trials.stored import choose_target, save
from crashsite.experiments.trials.target import Verdict
from crashsite.model import Environment, Reproduction, Tally
from crashsite.redact import Redactor
from crashsite.store import remember_run

_MOST_RUNS, _ENOUGH_CRASHES, _CERTAIN = 60, 8, 3
_VOID_RUNS = 3
_RARE = 0.25
_FURTHER_RUNS = 500


def repro(
    options: SearchOptions, runs: int | None, budget: int | None, amplifiers: bool | None
) -> Reproduction:
    """`runs` measure the rate. `amplifiers`: None tries them where they may help."""
    search = ReproSearch(options)
    result = search.result
    with TrialRunner.open(options, budget or (runs or _MOST_RUNS) + _FURTHER_RUNS) as runner:
        runner.leftovers = search.leftovers
        try:
            search.measure(runner, runs)
            search.reduce(runner)
            if amplifiers is not False:
                search.amplify(runner, forced=bool(amplifiers))
        except OutOfBudget:
            result.notes.append(f"The budget of {runner.budget} runs is spent; --budget raises it.")
        result.total_runs = runner.runs
    if search.first and result.crash:
        if not options.store:
            findings = replace(search.first[0].findings, crashes=[result.crash])
            remember_run(Redactor().record(findings), load_knowledge())
        result.crash = replace(result.crash, advice=advice_for(result.crash, result.tests))
        result.command = Redactor().command(options.command)  # Its runs have shown more secrets.
        save(options, search.group or result.crash.group, "repro", result)
    return result


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" * (len(names) > 5)
    return Redactor().text(", ".join(names[:5])) + more


class ReproSearch:
    """The state that the steps share. Each step adds to `result`."""

    def __init__(self, options: SearchOptions) -> None:
        self._options = options
        self._target, subject = choose_target(options)
        self.group = subject.id if subject else None
        self.result = Reproduction(command=Redactor().command(options.command))
        self.first: tuple[Outcome, Verdict] | None = None
        self._environment = Environment()
        self._trial = Trial(options.command).changed(stop_at=self._target.stop_at)
        """The least that is known to crash."""
        self._usual = Tally()
        """Its runs."""
        self.leftovers = Leftovers(self.result.notes, os.getcwd())
        self._crashed_at_once = False

    def baseline(self, runner: TrialRunner) -> Baseline:
        """What a step after `reduce` needs to plan runs of its own."""
        return Baseline(runner, self._trial, self._target, self._environment, self._usual)

    def measure(self, runner: TrialRunner, runs: int | None) -> None:
        usual, result = self._usual, self.result
        others, void = Counter[str](), 0
        examples: dict[tuple[str, str], str] = {}

        def enough() -> bool:
            certain = usual.crashed == usual.runs >= _CERTAIN
            return runs is None and (certain or usual.crashed >= _ENOUGH_CRASHES)

        with suppress(OutOfBudget):
            for outcome in runner.repeat(self._trial, runs or _MOST_RUNS, enough):
                verdict = self._target.judge(outcome)
                if verdict.state == "void" and self.group and (crashes := outcome.crashes):
                    # The command does crash, though not with the crash that --match names.
                    verdict = Verdict("other", crashes[0].signature, crashes[0].signature)
                self._trial.plan.stop_at = self._target.stop_at
                self._environment = outcome.findings.environment or self._environment
                void += verdict.state == "void"
                if not usual.runs and (outcome.status is None or void >= _VOID_RUNS):
                    raise UserError(f"the command shows nothing: {verdict.why}")
                usual.runs += verdict.state != "void"
                usual.crashed += verdict.state == "crash"
                if verdict.state == "crash":
                    self.first = self.first or (outcome, verdict)
                    self._crashed_at_once |= usual.runs + void == 1
                elif verdict.why:
                    kind = "counted for nothing" if verdict.state == "void" else "failed otherwise"
                    what = examples.setdefault((kind, verdict.form), f"{kind}: {verdict.why}")
                    others[what] += 1
                runner.progress(f"measuring: {usual.crashed} of {usual.runs} runs crashed")
        if not usual.runs:
            raise UserError(f"the command shows nothing: {verdict.why}")
        measured = rate(usual.crashed, usual.runs)
        result.runs, result.crashed, result.rate = usual.runs, usual.crashed, measured.value
        result.interval = measured.low, measured.high
        result.notes += [f"{count} of the runs {what}" for what, count in others.most_common(5)]
        result.crash = self.first[1].crash if self.first else None

    def reduce(self, runner: TrialRunner) -> None:
        if self.first is None:
            return
        result, command, whole = self.result, self._options.command, self._trial
        result.reproducer = shell_line(whole)
        # A program that is not shrunk has nothing left to show once its first run has crashed.
        shown = self._crashed_at_once and not self.first[0].ran_pytest
        independent = shown or self._hide_leftovers(runner)
        outcome, hit = self.first
        session = outcome.session_of(hit.test, hit.pid)
        if session is None or not (session.files or session.collected):
            result.tests = [hit.test] if hit.test else []
            return
        reduction = Reduction(runner, whole, self._target, session, hit)
        result.minimal = False
        try:
            reduction.shrink(self._usual)
            result.minimal = True
        finally:
            steps = reduction.steps
            tested = {step.path for step in steps if not step.is_import}
            steps = [step for step in steps if not (step.is_import and step.path in tested)]
            result.tests = [step.node for step in steps]
            result.imports = [step.node for step in steps if step.is_import]
            failing = {r.node for r in outcome.results if r.outcome in ("failed", "xfailed")}
            result.failing = [x for x in result.tests if x in failing and x != hit.test]
            short = plain(command, session, steps)
        changed = self.leftovers.changed_in_place()
        self._trial = planned(whole, session, steps, self._target.stop_at)
        if not independent:
            # What made the files is no longer in the list, so the list says too little.
            result.minimal = False
        elif short and self._confirm(runner, short):
            result.reproducer, self._trial = shell_line(short), short
        else:
            result.notes.append(
                "These tests crashed within your command, but not when named on pytest's command "
                "line, so the whole command stands as the reproducer."
            )
        if changed:
            result.notes.append(
                f"The runs changed or removed {_some(changed)}, which cannot be undone. If the "
                "crash depends on that, a test that it needs may be missing from the list."
            )
        result.parameters = reduction.parameters()

    def _hide_leftovers(self, runner: TrialRunner) -> bool:
        """Have each run begin without the files of earlier ones, if it crashes without them."""
        left = self.leftovers
        left.hide_created = left.hide_rewritten = True
        if left.rewritten and self._crashes_without_leftovers(runner):
            return True
        left.hide_rewritten = False  # They may be input as well.
        if self._crashed_at_once or not left.created or self._crashes_without_leftovers(runner):
            return True
        left.hide_created = False
        files = [path for path in left.created if not os.path.isdir(path)] or left.created
        self.result.notes.append(
            "It crashed only with files that its own earlier runs had left, so no command is "
            f"confirmed. They are: {_some(sorted(map(shown_path, files)))}."
        )
        return False

    def _crashes_without_leftovers(self, runner: TrialRunner) -> bool:
        runner.progress("running without the files that earlier runs have left")
        for outcome in runner.repeat(self._trial, self._runs_to_crash()):
            if (verdict := self._target.judge(outcome)).state == "crash":
                self.first = outcome, verdict
                return True
        return False

    def _runs_to_crash(self) -> int:
        return runs_needed(self._usual.crashed / (self._usual.runs + 1), 0.01)

    def _confirm(self, runner: TrialRunner, trial: Trial) -> bool:
        trial.plan.stop_at = self._target.stop_at
        tally, usual, times = Tally(), self._usual, max(10, self._runs_to_crash())
        for outcome in runner.repeat(trial, times, lambda: tally.crashed >= _CERTAIN - 1):
            tally.runs += 1
            tally.crashed += self._target.judge(outcome).state == "crash"
            runner.progress(f"confirming: {tally.crashed} of {tally.runs} runs crashed")
        if tally.crashed:
            self.result.confirmed = tally
            # Fewer tests may crash at another rate, and no amplifier gets the credit for that.
            faster = tally.crashed * usual.runs > 2 * usual.crashed * tally.runs
            both = Tally(tally.crashed + usual.crashed, tally.runs + usual.runs)
            self._usual = tally if faster else both
        return bool(tally.crashed)

    def amplify(self, runner: TrialRunner, *, forced: bool) -> None:
        result, usual = self.result, self._usual
        kind = result.crash.kind if result.crash else None
        rare = kind is not None and (result.rate or 0) < _RARE
        if not (forced or rare or kind == "heap-corruption"):
            return
        times = _CERTAIN if usual.crashed == usual.runs else min(20, max(10, usual.runs))
        suspect = kind == "heap-corruption" or (forced and kind in (None, *MEMORY_KINDS))
        for found, checks_heap in amplify(baseline := self.baseline(runner), times):
            result.amplifiers.append(found)
            suspect |= checks_heap and found.raises_rate
        if suspect and not self._options.cpu and (checked := under_valgrind(baseline)):
            result.amplifiers.append(checked)
