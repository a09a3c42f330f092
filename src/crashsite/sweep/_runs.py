"""Sweep a CI service.

Whatever is known to exist is recorded as missing before it is fetched: a run until its jobs are
listed, a job until its log is read. So the coverage is true wherever the sweep is cut off.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from crashsite.errors import UserError
from crashsite.logs import NOT_TEXT
from crashsite.model import CUT_SHORT, Job
from crashsite.sweep._download import list_jobs, read_archive, read_job
from crashsite.sweep._filters import Filters
from crashsite.sweep._http import EXPIRED, NO_LOG, Unread, calls_made
from crashsite.sweep._recorder import NOT_YET, Recorder
from crashsite.sweep._service import Listed, Run, Service
from crashsite.sweep._survey import EMPTY, Findings
from crashsite.sweep._tasks import Task, work

_FINAL = (None, EXPIRED, CUT_SHORT, NOT_TEXT)
_FEW_LOGS = 100
"""A sweep of up to this many asks for each job's own log, which cannot be taken for another's."""
_WORTH_AN_ARCHIVE = 2
_BAD_ARCHIVES = 5


@dataclass
class _Progress:
    run: Run
    waiting: int = 0
    whole: bool = True


class RunSweep:
    def __init__(self, service: Service, filters: Filters, recorder: Recorder) -> None:
        self._service, self._filters, self._recorder = service, filters, recorder
        self._store, self._tally = recorder.store, recorder.tally
        self._urgent: deque[Task] = deque()
        self._archive_credit = _BAD_ARCHIVES

    def sweep(self, executor: Executor) -> None:
        try:
            runs = self._new_runs()
            self._recorder.add((Findings(run.like, f"run {NOT_YET}"), None) for run in runs)
            work(executor, self._store, self._listings(runs), self._urgent)
        finally:
            self._service.api.gate.stop()

    def _new_runs(self) -> list[Run]:
        runs: dict[str, Run] = {}
        problems, _ = [], calls_made()
        for run in self._service.runs(self._filters):
            if isinstance(run, Unread):
                problems.append(run)
            else:
                runs[run.like.key] = run
                self._tally.runs = len(runs)
                self._recorder.show()
        self._tally.api_calls += calls_made()
        if problems and not runs:
            raise self._refusal(problems[0])
        project = self._service.project
        gap = Job(key=f"{self._service.key}/{project}/runs/{self._filters[:3]}", name=project)
        if problems:
            self._recorder.add([(Findings(gap, f"runs not listed: {problems[0].reason}"), None)])
        else:
            self._store.forget(gap.key)
        stamps = self._store.stamps([f"{key}/done" for key in runs])
        new = [
            run
            for key, run in runs.items()
            if stamps.get(f"{key}/done", "") not in self._stamps(run) or not run.version
        ]
        self._tally.runs_done = len(runs) - len(new)
        return new

    def _refusal(self, error: Unread) -> UserError:
        api, project = self._service.api, self._service.project
        if error.status in (403, 404):
            who = "with this token" if api.token else "without a token"
            return UserError(f"{api.base} shows no runs of {project} {who}. {api.advice}")
        return UserError(f"cannot list the runs of {project} at {api.base}: {error.reason}")

    def _stamps(self, run: Run) -> tuple[str, str]:
        """Of a run that is done: in full, and as far as this sweep wants it."""
        full = f"{self._recorder.stamp} {run.version}"
        part = (*self._filters.jobs, *(self._filters[:2] if run.late else ()))
        return full, f"{full} {part}" if part else full

    def _listings(self, runs: list[Run]) -> Iterator[Task]:
        for run in runs:
            yield Task(list_jobs, (self._service, run), partial(self._listed, _Progress(run)))

    def _listed(self, progress: _Progress, result: tuple[list[Listed] | str, int]) -> None:
        run, (jobs, calls) = progress.run, result
        self._tally.api_calls += calls
        if isinstance(jobs, str):
            self._tally.runs_done += 1
            self._recorder.add([(Findings(run.like, f"a run's jobs not listed: {jobs}"), None)])
            return
        self._store.forget(run.like.key)
        stamps = self._store.stamps([listed.job.key for listed in jobs])
        wanted = [
            listed
            for listed in jobs
            if stamps.get(listed.job.key) != self._recorder.stamp
            and self._filters.wants_job(listed.job.name)
            and (not run.late or self._filters.in_window(listed.job.started))
        ]
        self._tally.jobs += len(wanted)
        progress.waiting = len(wanted)
        asked = [listed for listed in wanted if not listed.missing]
        self._recorder.add((Findings(listed.job, NOT_YET), None) for listed in asked)
        self._record(progress, [Findings(x.job, x.missing) for x in wanted if x.missing])
        for attempt, each in groupby(asked, lambda listed: listed.job.attempt):
            together = list(each)
            url = self._service.archive_url(run.id, attempt)
            others = sum(listed.job.attempt == attempt for listed in jobs) - len(together)
            if url and run.version and self._wants_archive(together, others):
                named = [listed for listed in together if listed.member]
                arguments = self._service, url, named, self._recorder.settings
                then = partial(self._unpacked, progress, together)
                self._urgent.append(Task(read_archive, arguments, then))
            else:
                self._ask_each(progress, together)

    def _wants_archive(self, jobs: list[Listed], others: int) -> bool:
        """One call for all, where calls are scarce and little else would come with it."""
        named, tally = sum(bool(listed.member) for listed in jobs), self._tally
        expected = max(tally.jobs, (tally.runs - tally.runs_done) * len(jobs))
        remaining = self._service.api.gate.remaining
        scarce = expected > min(_FEW_LOGS, _FEW_LOGS if remaining is None else remaining // 4)
        return scarce and self._archive_credit > 0 and named >= max(_WORTH_AN_ARCHIVE, others)

    def _ask_each(self, progress: _Progress, jobs: list[Listed]) -> None:
        for listed in jobs:
            arguments = self._service, listed, self._recorder.settings
            self._urgent.append(Task(read_job, arguments, partial(self._read, progress)))

    def _unpacked(
        self, progress: _Progress, jobs: list[Listed], result: tuple[list[Findings], int]
    ) -> None:
        got = {found.job.key for found in result[0]}
        self._archive_credit += 1 if got else -1
        self._read(progress, result)
        self._ask_each(progress, [listed for listed in jobs if listed.job.key not in got])

    def _read(self, progress: _Progress, result: tuple[list[Findings], int]) -> None:
        self._tally.api_calls += result[1]
        self._record(progress, result[0])

    def _record(self, progress: _Progress, findings: list[Findings]) -> None:
        stamps = [self._recorder.stamp if _is_final(found) else None for found in findings]
        progress.waiting -= len(findings)
        progress.whole = progress.whole and all(stamps)
        if not progress.waiting:
            self._tally.runs_done += 1
            if progress.whole and progress.run.version:
                self._store.finish(f"{progress.run.like.key}/done", self._stamps(progress.run)[1])
        self._recorder.add(zip(findings, stamps, strict=True))


def _is_final(found: Findings) -> bool:
    """Whether to ask again would be a waste."""
    cancelled = found.job.conclusion in ("cancelled", "canceled")
    return found.missing in _FINAL or (cancelled and found.missing in (NO_LOG, EMPTY))
