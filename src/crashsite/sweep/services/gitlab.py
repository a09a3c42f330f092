"""List the pipelines and jobs of GitLab CI, on gitlab.com and on self-managed servers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import quote, urlsplit

from msgspec import UNSET, Struct, UnsetType, structs

from crashsite.analysis.history import iso
from crashsite.errors import UserError
from crashsite.model import Job
from crashsite.sweep.filters import Filters, seconds
from crashsite.sweep.job_log import Missing
from crashsite.sweep.services import http
from crashsite.sweep.services.base import CiRun, Id, ListedJob, Service
from crashsite.sweep.services.http import Api, FetchError

T = TypeVar("T")
_ADDRESSES = ("GITLAB_API_URL", "GITLAB_URL", "GITLAB_HOST", "CI_API_V4_URL", "CI_SERVER_URL")
_TOKENS = ("GITLAB_TOKEN", "GITLAB_ACCESS_TOKEN", "GITLAB_PRIVATE_TOKEN", "GL_TOKEN")
_OVER = (None, "success", "failed", "canceled", "skipped")
_NEVER_RAN = ("skipped", "manual", "created", "scheduled")
_CHILD = "parent_pipeline"
"""The `source` of a child pipeline."""
_GENERATIONS = 2
"""GitLab allows children and grandchildren."""


class _Pipeline(Struct):
    id: int
    project_id: int | None = None
    sha: str | None = None
    ref: str | None = None
    status: str | None = None
    source: str | None = None
    name: str | None = None
    created_at: str | None = None
    updated_at: str | None = None
    web_url: str | None = None


class _Runner(Struct):
    description: str | None = None


class _GitLabJob(Struct):
    id: int
    name: str | None = None
    status: str | None = None
    started_at: str | UnsetType | None = UNSET
    erased_at: str | None = None
    runner: _Runner | None = None
    tag_list: list[str] | None = None
    web_url: str | None = None


class _Bridge(Struct):
    downstream_pipeline: _Pipeline | None = None


def connect(project: str, address: str | None) -> "GitLab":
    if not re.fullmatch(r"\d+|[\w.+-]+(?:/[\w.+-]+)+", project):
        raise UserError(f"gitlab:{project} is not of the form gitlab:GROUP/PROJECT")
    address = address or http.first_variable(*_ADDRESSES) or "gitlab.com"
    url = http.api_address(address if "://" in address else f"https://{address}")
    url = url.removesuffix("/api/v4") + "/api/v4"
    ask = ["glab", "config", "get", "token", "--host", urlsplit(url).netloc]
    token, variable = http.find_token(_TOKENS, _TOKENS[0], ask)
    advice = f"Set {variable} to one with the scope read_api."
    return GitLab(Api(url, token, advice), project)


class GitLab(Service):
    @property
    def _path(self) -> str:
        return f"/projects/{quote(self.project, safe='')}"

    def _list(self, path: str, form: type[list[T]], **query: str) -> list[T]:
        pages = self.api.all_pages(self._path + path, form, **query)
        return [each for page in pages for each in page]

    def runs(self, filters: Filters) -> Iterator[CiRun | FetchError]:
        # Asking by the last change also finds a job that was retried in an older pipeline.
        asked = {
            "updated_after": filters.since and iso(filters.since - 1),
            "created_before": filters.until and iso(filters.until + 1),
            "ref": filters.branch,
        }
        query = {name: value for name, value in asked.items() if value}
        try:
            pipelines = self._list("/pipelines", list[_Pipeline], **query)
        except FetchError as error:
            yield error
            return
        try:
            children = self._list("/pipelines", list[_Pipeline], **query, source=_CHILD)
        except FetchError:
            children = []
        # Servers before 17.0 list no child pipelines, so each parent has to be asked.
        bridges = not {child.id for child in children} - {parent.id for parent in pipelines}
        wanted: set[Id] = {p.id for p in pipelines + children if filters.wants_workflow(p.name)}
        others = [] if bridges else [child for child in children if child.id not in wanted]
        try:
            wanted.update(self._descendants(others, pipelines + children, filters))
        except FetchError as error:
            yield error
        for pipeline in pipelines + children:
            created, since = seconds(pipeline.created_at), filters.since or 0
            late = not filters.in_window(created)
            in_time = not late or created < since <= seconds(pipeline.updated_at)
            if in_time and filters.wants_branch(pipeline.ref) and pipeline.id in wanted:
                yield structs.replace(self._run(pipeline), late=late, bridges=bridges)

    def _descendants(
        self, children: list[_Pipeline], listed: list[_Pipeline], filters: Filters
    ) -> Iterator[Id]:
        """The ids of those `children` that a wanted pipeline started, directly or not.

        A child does not name its parent, but it has the same commit. So parents are asked for
        their children only where both wanted and unwanted pipelines ran on that commit.
        """
        ran, started = defaultdict(list), defaultdict(set)
        for pipeline in listed:
            ran[pipeline.sha].append(pipeline)
        for child in children:
            started[child.sha].add(child.id)
        for commit, ids in started.items():
            parents = [each for each in ran[commit] if each.id not in ids]
            if commit and not any(p.id < min(ids) and p.source != _CHILD for p in parents):
                # A job of the child was retried, and its parent is older than the window.
                older = self._list("/pipelines", list[_Pipeline], sha=commit)
                parents += [each for each in older if each.sha == commit]
            wanted = [each for each in parents if filters.wants_workflow(each.name)]
            if wanted and len(wanted) == len(parents):
                yield from ids
                continue
            runs = [*map(self._run, wanted)]
            for _ in range(_GENERATIONS):
                runs = [child for run in runs for child in self._children(run)]
                yield from (run.id for run in runs)

    def _run(self, pipeline: _Pipeline) -> CiRun:
        request = re.match(r"refs/merge-requests/(\d+)", pipeline.ref or "")
        proposed = request or "_request" in (pipeline.source or "")
        project, found, _ = (pipeline.web_url or "").partition("/-/")
        project = project if found else f"{self.api.base.removesuffix('/api/v4')}/{self.project}"
        template = Job(
            key=f"{self.key}/run/{pipeline.id}",
            name=pipeline.name or f"pipeline {pipeline.id}",
            url=pipeline.web_url,
            project=f"{project}/-",
            workflow=pipeline.name,
            commit=pipeline.sha,
            branch=pipeline.ref,
            event=pipeline.source,
            pull_request=int(request[1]) if request else None,
            on_branch=not proposed,
            created=seconds(pipeline.created_at),
            started=seconds(pipeline.created_at),
        )
        version = pipeline.updated_at if pipeline.status in _OVER else None
        return CiRun(id=pipeline.id, template=template, version=version)

    def jobs(self, run: CiRun, depth: int = 0) -> list[ListedJob]:
        jobs = self._list(f"/pipelines/{run.id}/jobs", list[_GitLabJob], include_retried="true")
        attempts: dict[str | None, int] = {}
        listed = []
        for _, job in sorted({job.id: job for job in jobs}.items()):
            if job.status in _NEVER_RAN or (job.status == "canceled" and job.started_at is None):
                continue
            attempts[job.name] = attempts.get(job.name, 0) + 1
            record = self.job_of(run, job.id, job.name, job.started_at or None)
            record.url = job.web_url or f"{record.project}/jobs/{job.id}"
            record.attempt, record.conclusion = attempts[job.name], job.status
            record.labels = job.tag_list or []
            record.runner = job.runner.description if job.runner else None
            missing = None if job.status in _OVER else Missing.UNFINISHED
            listed.append(ListedJob(job.id, record, Missing.EXPIRED if job.erased_at else missing))
        for child in self._children(run) if run.bridges and depth < _GENERATIONS else ():
            listed += self.jobs(child, depth + 1)
        return listed

    def _children(self, run: CiRun) -> Iterator[CiRun]:
        try:
            bridges = self._list(f"/pipelines/{run.id}/bridges", list[_Bridge])
        except FetchError as error:
            if error.status != 404:
                raise
            return
        for child in filter(None, (bridge.downstream_pipeline for bridge in bridges)):
            found = self._run(child)
            # Any other is another project's pipeline, or one that is listed in its own right.
            same_project = found.template.project == run.template.project
            if same_project and child.sha in (None, run.template.commit):
                yield structs.replace(run, id=child.id)

    def log_url(self, job: Id) -> str:
        return f"{self.api.base}{self._path}/jobs/{job}/trace"
