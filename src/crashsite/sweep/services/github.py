"""List the runs and jobs of GitHub Actions, on github.com and on Enterprise Server."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec import Struct

from crashsite.analysis.history import iso
from crashsite.errors import UserError
from crashsite.model import Job
from crashsite.sweep.filters import DAY, Filters, seconds
from crashsite.sweep.job_log import Missing
from crashsite.sweep.services import http
from crashsite.sweep.services.base import CiRun, Id, ListedJob, Service
from crashsite.sweep.services.http import Api, FetchError

_CAP = 1000
_RERUN_LIMIT = 30 * DAY
_FIRST_RUN = 1514764800
"""2018, before the first run of any workflow."""
_PER_MINUTE = 850
"""GitHub's own hosts allow 900 calls a minute to one endpoint."""
_PROPOSALS = ("pull_request", "merge_group", "issue_comment", "workflow_run")
"""Events whose runs test, or may check out, something other than the branch that they name."""
_HEADERS = (("Accept", "application/vnd.github+json"), ("X-GitHub-Api-Version", "2022-11-28"))


class _Pull(Struct):
    number: int | None = None


class _Run(Struct):
    id: int
    name: str | None = None
    path: str | None = None
    workflow_id: int | None = None
    event: str | None = None
    head_branch: str | None = None
    head_sha: str | None = None
    run_attempt: int | None = None
    status: str | None = None
    created_at: str | None = None
    run_started_at: str | None = None
    updated_at: str | None = None
    html_url: str | None = None
    pull_requests: list[_Pull] | None = None


class _Runs(Struct):
    workflow_runs: list[_Run]
    total_count: int = 0


class _GitHubJob(Struct):
    id: int
    name: str | None = None
    run_attempt: int | None = None
    head_sha: str | None = None
    status: str | None = None
    conclusion: str | None = None
    started_at: str | None = None
    completed_at: str | None = None
    labels: list[str] | None = None
    runner_name: str | None = None
    html_url: str | None = None


class _Jobs(Struct):
    jobs: list[_GitHubJob]


def connect(project: str, address: str | None) -> "GitHub":
    if not re.fullmatch(r"\w[\w.-]*/(?!\.+$)[\w.-]+", project, re.ASCII):
        raise UserError(f"github:{project} is not of the form github:OWNER/REPO")
    address = address or http.first_variable("GITHUB_API_URL") or "https://api.github.com"
    url = http.api_address(address)
    host = urlsplit(url).netloc
    hosted = host == "api.github.com" or host.endswith(".ghe.com")
    variables = () if hosted else ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
    ask = ["gh", "auth", "token", "--hostname", host.removeprefix("api.") if hosted else host]
    names = (*variables, "GH_TOKEN", "GITHUB_TOKEN")
    token, variable = http.find_token(names, "GITHUB_TOKEN", ask)
    advice = f"Set {variable} to one that can read Actions, or run: gh auth login"
    return GitHub(Api(url, token, advice, _HEADERS, _PER_MINUTE if hosted else None), project)


class GitHub(Service):
    def runs(self, filters: Filters) -> Iterator[CiRun | FetchError]:
        # A re-run keeps its run's date, so it is found only by looking further back.
        start = filters.since and max(1, filters.since - _RERUN_LIMIT)
        for run in self._between(start, filters.until, filters.branch):
            if isinstance(run, FetchError):
                yield run
                continue
            late = not filters.in_window(seconds(run.created_at))
            touched = max(seconds(run.run_started_at), seconds(run.updated_at))
            rerun = (run.run_attempt or 1) > 1 and not 0 < touched < (filters.since or 0)
            path = (run.path or "").partition("@")[0]
            names = run.name, path, path.rpartition("/")[2], str(run.workflow_id)
            wanted = filters.wants_branch(run.head_branch) and filters.wants_workflow(*names)
            if wanted and (rerun or not late):
                yield self._run(run, late)

    def _between(
        self, start: int | None, end: int | None, branch: str | None
    ) -> Iterator[_Run | FetchError]:
        query = {"branch": branch} if branch else {}
        if start and end:
            query["created"] = f"{iso(start)}..{iso(end)}"
        elif start or end:
            query["created"] = f">={iso(start)}" if start else f"<={iso(end or 0)}"
        low, high = start or _FIRST_RUN, end or int(time.time()) + DAY
        found: dict[int, _Run] = {}

        def listing(size: int) -> int:
            total = 0
            for page in self.api.pages(f"/repos/{self.project}/actions/runs", _Runs, size, **query):
                total = max(total, page.total_count)
                found.update((run.id, run) for run in page.workflow_runs)
                if total >= _CAP and low < high:
                    break
            return max(total, len(found))

        try:
            total = http.with_smaller_pages(listing)
        except FetchError as error:
            yield from found.values()
            yield error
            return
        if total >= _CAP and low < high:
            # Where the runs come newest first, the pace of those on page 1 shows where to cut.
            middle, times = (low + high) // 2, [seconds(r.created_at) for r in found.values()]
            if times and low <= (cut := min(times) - 7 * (max(times) - min(times))) < high:
                middle = max(middle, cut)
            yield from self._between(middle + 1, end, branch)
            yield from self._between(start, middle, branch)
            return
        yield from found.values()
        if total > len(found):
            yield FetchError(f"the service left out {total - len(found)}")

    def _run(self, run: _Run, late: bool) -> CiRun:
        event = run.event or ""
        proposed = event.startswith(_PROPOSALS)
        # Some projects test a pull request by copying it to a branch.
        copied = re.match(r"(?:pull-request/|gh-readonly-queue/.*/pr-)(\d+)", run.head_branch or "")
        pulls = [pull.number for pull in run.pull_requests or () if proposed]
        site = self.api.base.removesuffix("/api/v3").replace("://api.", "://")
        project, found, _ = (run.html_url or "").partition("/actions/runs/")
        template = Job(
            key=f"{self.key}/run/{run.id}",
            name=run.name or f"run {run.id}",
            url=run.html_url,
            project=project if found else f"{site}/{self.project}",
            workflow=run.name,
            commit=run.head_sha,
            branch=run.head_branch,
            event=run.event,
            pull_request=int(copied[1]) if copied else next(iter(pulls), None),
            on_branch=not proposed and not copied,
            created=seconds(run.created_at),
            started=seconds(run.created_at),
        )
        over = run.status in (None, "completed")
        version = f"{run.run_attempt} {run.updated_at}" if over else None
        return CiRun(id=run.id, template=template, version=version, late=late)

    def jobs(self, run: CiRun) -> list[ListedJob]:
        path = f"/repos/{self.project}/actions/runs/{run.id}/jobs"
        pages = self.api.all_pages(path, _Jobs, filter="all")
        jobs = {job.id: job for page in pages for job in page.jobs}
        names = Counter((job.run_attempt, _archive_name(job.name)) for job in jobs.values())
        first: dict[tuple[object, ...], int | None] = {}
        listed = []
        for job in sorted(jobs.values(), key=lambda job: (job.run_attempt or 1, job.id)):
            # A job that was not re-run comes back in each later attempt, under a new id.
            same = job.name, job.started_at or job.id, job.completed_at, job.conclusion
            if job.conclusion == "skipped":
                continue
            if first.setdefault(same, job.run_attempt) != job.run_attempt:
                continue
            record = self.job_of(run, job.id, job.name, job.started_at)
            record.url = job.html_url or f"{record.project}/actions/runs/{run.id}/job/{job.id}"
            record.commit, record.attempt = record.commit or job.head_sha, job.run_attempt or 1
            record.conclusion, record.runner = job.conclusion, job.runner_name
            record.labels = job.labels or []
            missing = None if job.status in (None, "completed") else Missing.UNFINISHED
            member = _archive_name(job.name)
            unique = names[job.run_attempt, member] == 1
            listed.append(ListedJob(job.id, record, missing, member if unique else None))
        return listed

    def log_url(self, job: Id) -> str:
        return f"{self.api.base}/repos/{self.project}/actions/jobs/{job}/logs"

    def archive_url(self, run: Id, attempt: int) -> str:
        return f"{self.api.base}/repos/{self.project}/actions/runs/{run}/attempts/{attempt}/logs"

    def member(self, file: str) -> str | None:
        whole = re.fullmatch(r"-?\d+_([^/]*)\.txt", file)
        return whole and _archive_name(whole[1])


def _archive_name(name: str | None) -> str:
    """A job's name as a run's archive spells it."""
    units = re.sub("[/:]", "", name or "").encode("utf-16-le")
    return units[:180].decode("utf-16-le", "replace").strip()
