"""Sweep a CI service.

Whatever is known to exist is recorded as missing before it is fetched: a run until its jobs are
listed, a job until its log is read. So the coverage is true wherever the sweep is cut off.
"""

import io
import struct
import threading
import zipfile
from collections import Counter, deque
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from tempfile import SpooledTemporaryFile
from typing import IO

from crashsite.errors import UserError
from crashsite.logs import Unread
from crashsite.model import Job
from crashsite.sweep.filters import Filters
from crashsite.sweep.job_log import READER_SLOTS, JobResult, Missing, ScanSettings, scan_jobs
from crashsite.sweep.recorder import JobRecorder
from crashsite.sweep.services.base import CiRun, ListedJob, Service
from crashsite.sweep.services.http import FetchError, calls_made
from crashsite.sweep.tasks import SweepTask, run_tasks

_FINAL = (None, Missing.EXPIRED, Unread.CUT_SHORT, Unread.NOT_TEXT)
_FEW_LOGS = 100
"""A sweep of up to this many asks for each job's own log, which cannot be taken for another's."""
_WORTH_AN_ARCHIVE = 2
_BAD_ARCHIVES = 5
_IN_MEMORY = 2 << 20
_ARCHIVES = threading.Semaphore(6)
"""Each brings many logs, so these keep the readers busy. More only take turns at the GIL."""
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_ZIP_ERRORS = (zipfile.BadZipFile, struct.error, RuntimeError, ValueError, OSError)


@dataclass
class _RunProgress:
    run: CiRun
    waiting: int = 0
    whole: bool = True


class ServiceSweep:
    def __init__(self, service: Service, filters: Filters, recorder: JobRecorder) -> None:
        self._service, self._filters, self._recorder = service, filters, recorder
        self._store, self._counts = recorder.store, recorder.counts
        self._urgent: deque[SweepTask] = deque()
        self._archive_credit = _BAD_ARCHIVES

    def sweep(self, executor: Executor) -> None:
        try:
            runs = self._new_runs()
            self._recorder.add_missing((run.template for run in runs), f"run {Missing.NOT_YET}")
            run_tasks(executor, self._store, map(self._listing, runs), self._urgent)
        finally:
            self._service.api.limiter.stop()

    def _new_runs(self) -> list[CiRun]:
        runs: dict[str, CiRun] = {}
        problems, _ = [], calls_made()
        for run in self._service.runs(self._filters):
            if isinstance(run, FetchError):
                problems.append(run)
            else:
                runs[run.template.key] = run
                self._counts.runs = len(runs)
                self._recorder.show()
        self._counts.api_calls += calls_made()
        if problems and not runs:
            raise self._refusal(problems[0])
        project = self._service.project
        gap = Job(key=f"{self._service.key}/{project}/runs/{self._filters[:3]}", name=project)
        if problems:
            self._recorder.add_missing([gap], f"runs not listed: {problems[0].reason}")
        else:
            self._store.forget(gap.key)
        stamps = self._store.stamps([f"{key}/done" for key in runs])
        done = {key for key, run in runs.items() if stamps.get(f"{key}/done") in self._stamps(run)}
        new = [run for key, run in runs.items() if key not in done or not run.version]
        self._counts.runs_done = len(runs) - len(new)
        return new

    def _refusal(self, error: FetchError) -> UserError:
        api, project = self._service.api, self._service.project
        if error.status in (403, 404):
            who = "with this token" if api.token else "without a token"
            return UserError(f"{api.base} shows no runs of {project} {who}. {api.advice}")
        return UserError(f"cannot list the runs of {project} at {api.base}: {error.reason}")

    def _stamps(self, run: CiRun) -> tuple[str, str]:
        """Return the stamps of a run that is done: in full, and as far as this sweep wants."""
        full = f"{self._recorder.stamp} {run.version}"
        part = (*self._filters.jobs, *(self._filters[:2] if run.late else ()))
        return full, f"{full} {part}" if part else full

    def _listing(self, run: CiRun) -> SweepTask:
        return SweepTask(list_jobs, (self._service, run), partial(self._listed, _RunProgress(run)))

    def _listed(
        self, progress: _RunProgress, result: tuple[list[ListedJob] | FetchError, int]
    ) -> None:
        run, (jobs, calls) = progress.run, result
        self._counts.api_calls += calls
        if isinstance(jobs, FetchError):
            self._counts.runs_done += 1
            why = "not found" if jobs.status == 404 else jobs.reason
            self._recorder.add_missing([run.template], f"a run's jobs not listed: {why}")
            return
        self._store.forget(run.template.key)
        stamps = self._store.stamps([listed.job.key for listed in jobs])
        wanted = [
            listed
            for listed in jobs
            if stamps.get(listed.job.key) != self._recorder.stamp
            and self._filters.wants_job(listed.job.name)
            and (not run.late or self._filters.in_window(listed.job.started))
        ]
        self._counts.jobs += len(wanted)
        progress.waiting = len(wanted)
        asked = [listed for listed in wanted if not listed.missing]
        self._recorder.add_missing((listed.job for listed in asked), Missing.NOT_YET)
        self._record(progress, [JobResult(x.job, x.missing) for x in wanted if x.missing])
        for attempt, each in groupby(asked, lambda listed: listed.job.attempt):
            together = list(each)
            url = self._service.archive_url(run.id, attempt)
            others = sum(listed.job.attempt == attempt for listed in jobs) - len(together)
            if url and run.version and self._wants_archive(together, others):
                named = [listed for listed in together if listed.member]
                arguments = self._service, url, named, self._recorder.settings
                then = partial(self._unpacked, progress, together)
                self._urgent.append(SweepTask(read_archive, arguments, then))
            else:
                self._ask_each(progress, together)

    def _wants_archive(self, jobs: list[ListedJob], others: int) -> bool:
        """Tell whether to fetch all logs in one call: calls are scarce, and most are wanted."""
        named, counts = sum(bool(listed.member) for listed in jobs), self._counts
        expected = max(counts.jobs, (counts.runs - counts.runs_done) * len(jobs))
        remaining = self._service.api.limiter.remaining
        scarce = expected > min(_FEW_LOGS, _FEW_LOGS if remaining is None else remaining // 4)
        return scarce and self._archive_credit > 0 and named >= max(_WORTH_AN_ARCHIVE, others)

    def _ask_each(self, progress: _RunProgress, jobs: list[ListedJob]) -> None:
        for listed in jobs:
            arguments = self._service, listed, self._recorder.settings
            self._urgent.append(SweepTask(read_job, arguments, partial(self._read, progress)))

    def _unpacked(
        self, progress: _RunProgress, jobs: list[ListedJob], result: tuple[list[JobResult], int]
    ) -> None:
        got = {found.job.key for found in result[0]}
        self._archive_credit += 1 if got else -1
        self._read(progress, result)
        self._ask_each(progress, [listed for listed in jobs if listed.job.key not in got])

    def _read(self, progress: _RunProgress, result: tuple[list[JobResult], int]) -> None:
        self._counts.api_calls += result[1]
        self._record(progress, result[0])

    def _record(self, progress: _RunProgress, results: list[JobResult]) -> None:
        stamps = [self._recorder.stamp if _is_final(found) else None for found in results]
        progress.waiting -= len(results)
        progress.whole = progress.whole and all(stamps)
        if not progress.waiting:
            self._counts.runs_done += 1
            if progress.whole and (run := progress.run).version:
                self._store.finish(f"{run.template.key}/done", self._stamps(run)[1])
        self._recorder.add(zip(results, stamps, strict=True))


def _is_final(found: JobResult) -> bool:
    """Whether to ask again would be a waste."""
    cancelled = found.job.conclusion in ("cancelled", "canceled")
    no_log = found.missing in (Missing.NO_LOG, Missing.EMPTY)
    return found.missing in _FINAL or (cancelled and no_log)


# The tasks below may run on another machine, so they record nothing.


def list_jobs(service: Service, run: CiRun) -> tuple[list[ListedJob] | FetchError, int]:
    """The jobs, or why they could not be listed; and the API calls that it took."""
    try:
        return service.jobs(run), calls_made()
    except FetchError as error:
        return error, calls_made()


def read_job(
    service: Service, listed: ListedJob, settings: ScanSettings
) -> tuple[list[JobResult], int]:
    with SpooledTemporaryFile(_IN_MEMORY) as file:
        try:
            service.api.fetch(service.log_url(listed.id), file)
            with READER_SLOTS:
                found = _read_log(file, listed.job, settings)
        except FetchError as error:
            found = JobResult(listed.job, error.reason)
    return [found], calls_made()


def read_archive(
    service: Service, url: str, jobs: list[ListedJob], settings: ScanSettings
) -> tuple[list[JobResult], int]:
    """Read those of `jobs` that the archive surely has. The others are fetched one by one."""
    found = []
    with _ARCHIVES, suppress(FetchError, *_ZIP_ERRORS), SpooledTemporaryFile(_IN_MEMORY) as file:
        service.api.fetch(url, file, tries=2)
        with READER_SLOTS, zipfile.ZipFile(file) as archive:
            named = [(service.member(entry.filename), entry) for entry in archive.infolist()]
            entries, copies = dict(named), Counter(member for member, _ in named)
            for listed in jobs:
                if copies[listed.member] == 1:
                    with _member(archive, file, entries[listed.member]) as member:
                        found.append(_read_log(member, listed.job, settings))
    return [each for each in found if not each.missing], calls_made()


def _member(archive: zipfile.ZipFile, file: IO[bytes], entry: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member as gzip, because isal inflates it 2.5 times as fast as zipfile."""
    if entry.compress_type != zipfile.ZIP_DEFLATED or entry.compress_size > _IN_MEMORY:
        return archive.open(entry)
    file.seek(entry.header_offset)
    file.seek(sum(struct.unpack("<26xHH", file.read(30))), io.SEEK_CUR)
    check = struct.pack("<II", entry.CRC, entry.file_size & 0xFFFFFFFF)
    return io.BytesIO(_GZIP_HEADER + file.read(entry.compress_size) + check)


def _read_log(file: IO[bytes], job: Job, settings: ScanSettings) -> JobResult:
    try:
        first, *others = [*scan_jobs(file, job, settings)] or [JobResult(job, Missing.EMPTY)]
    except UserError:
        return JobResult(job, Unread.UNREADABLE)
    for other in others:  # The log came packed.
        first.missing = first.missing or other.missing
        if first.log and other.log:
            first.log.evidence += other.log.evidence
    return first
