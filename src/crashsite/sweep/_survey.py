"""Read one job's log: its crashes, and what a comparison with other jobs needs besides."""

import re
import threading
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

from msgspec import Struct, structs

from crashsite.diagnose import Knowledge
from crashsite.logs import NOT_TEXT, Log, NotText, Source, read_logs
from crashsite.model import CUT_SHORT, Job
from crashsite.sweep._filters import seconds
from crashsite.sweep._fingerprint import Fingerprint, Fingerprinter

EMPTY = "empty log"
AT_ONCE = threading.Semaphore(2)
"""More readers than this would only take turns at the GIL, each holding its buffers."""

_NAMED = re.compile(
    rb"\.py(?=::| (?:s|\x1b\[\d+m)*[.FxXER](?![a-wyz]))(?<=(?=(.{6}\.py(?:::[\w:]+)?)).{9})",
    re.DOTALL,
)
"""A test or a file of tests, with the end of the file's name. To start at `.py` keeps it fast."""
_CASE = re.compile(
    rb'<testcase (?=[^>]*?classname="([^"]*?)(?:\.[A-Z]\w*)*")(?:[^>]*? )?name="(\w+)'
    rb"(?![^>]*>\s*<skipped)"
)
_SUMMARY = re.compile(rb"\d (?:passed|failed)\b|Ran \d+ tests?|test session starts|%\]")
_TIME = re.compile(rb"20\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)?")
_RUNNER = re.compile(rb"Runner name: '([^'\n]{1,100})'")
_HEAD = _TAIL = 8192


class Settings(NamedTuple):
    knowledge: Knowledge
    patterns: dict[str, str]
    """For the commit of each dependency."""


class Findings(Struct):
    """Not yet redacted, so that a cluster's workers need none of the user's secrets for it."""

    job: Job
    missing: str | None = None
    log: Log | None = None
    tests: bytes = b""
    fingerprint: Fingerprint | None = None


class _Survey:
    def __init__(self, patterns: dict[str, str]) -> None:
        self._patterns = {n: re.compile(p.encode(), re.MULTILINE) for n, p in patterns.items()}
        self._tests: dict[bytes, None] = {}
        self._listed = False
        self._dependencies: dict[str, str] = {}
        self._head = self._tail = b""
        self._tested = False
        self._fingerprinter = Fingerprinter()

    def watch(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        rest = b""
        for chunk in chunks:
            self._fingerprinter.update(chunk)
            self._head += chunk[: _HEAD - len(self._head)]
            self._tail = (self._tail + chunk[-_TAIL:])[-_TAIL:]
            end = chunk.rfind(b"\n") + 1 or len(chunk)
            self._look(b"".join((b"      ", rest, memoryview(chunk)[:end])))
            rest = chunk[end:]
            yield chunk
        self._look(b"      " + rest)

    def _look(self, lines: bytes) -> None:
        for name in self._patterns.keys() - self._dependencies.keys():
            if match := self._patterns[name].search(lines, 6):
                commit = match[match.lastindex or 0]
                self._dependencies[name] = commit[:100].decode(errors="replace").strip()
        if b"<testsuite" in self._head:
            for module, name in _CASE.findall(lines):
                self._tests[module.replace(b".", b"/") + b".py::" + name] = None
                self._listed = True
            return
        *skipping, last = lines.split(b"SKIPPED")
        lines = b"".join([*(part[: part.rfind(b"\n") + 1] for part in skipping), last])
        self._tests.update(zip(names := _NAMED.findall(lines), repeat(None)))
        if names and not self._listed:
            # A quiet run names its failures, but only a list of all tells what did not run.
            self._listed = b"PASSED" in lines or any(name.endswith(b".py") for name in names)
        if not self._listed and not self._tested:
            self._tested = any(word in lines for word in (b" passed in ", b" passed, ", b"\nOK"))

    def findings(self, job: Job, log: Log) -> Findings:
        tested = self._tested or (not log.stops and _SUMMARY.search(self._tail))
        if not self._listed and (tested or any(each.test for each in log.evidence)):
            self._tests[b"?"] = None
        time, runner = _TIME.search(self._head), _RUNNER.search(self._head)
        job = structs.replace(
            job,
            dependencies=dict(sorted(self._dependencies.items())),
            started=job.started or seconds(time and time[0].decode()),
            runner=job.runner or (runner and runner[1].decode(errors="replace")),
        )
        missing = log.unread or (None if (self._head + self._tail).strip() else EMPTY)
        return Findings(job, missing, log, b"\n".join(self._tests), self._fingerprinter.result(log))


def survey(source: Source, job: Job, settings: Settings) -> Iterator[Findings]:
    """Each text in `source`, as a job like `job`; `Log.name` tells them apart.

    Raises UserError where the rest cannot be read.
    """
    surveys: list[_Survey] = []

    def tap(chunks: Iterator[bytes]) -> Iterator[bytes]:
        surveys.append(_Survey(settings.patterns))
        return surveys[-1].watch(chunks)

    told = False
    try:
        for log in read_logs(source, job.name, settings.knowledge, tap):
            told, last = True, surveys.pop() if surveys else None
            surveys.clear()  # Any before it were of files that could not be read.
            if last and log.unread in (None, CUT_SHORT):
                yield last.findings(job, log)
            else:
                yield Findings(job, log.unread, log)
    except NotText:
        if not told:
            yield Findings(job, NOT_TEXT)
