"""What one run showed: its crashes, and the tests that were collected and really ran."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from crashsite.agent import protocol, trial
from crashsite.model import Crash, Findings


class Launch(Struct):
    """How a pytest session was started."""

    program: list[str]
    args: list[str]
    targets: list[str]
    """Those of `args` that name files and tests."""
    in_order: list[str]
    """The options that would make it run its targets in order, in one process."""
    folder: str
    environ: dict[str, str]


class Result(NamedTuple):
    node: str
    phase: str
    outcome: str
    said: str


class Session(Struct):
    number: int
    launch: Launch | None = None
    files: dict[str, str] = {}
    """The node id of each test file that was imported, by its path, in order."""
    collected: dict[str, str] = {}
    """The path of each test's file."""
    started: dict[int, list[str]] = {}
    """For each process, the tests that it began."""
    parameters: dict[str, dict[str, str]] = {}


class Outcome(Struct):
    findings: Findings
    seconds: float
    last_line: str
    sessions: dict[int, Session] = {}
    results: list[Result] = []
    """Each call, and each other phase that did not pass."""
    logs: list[str] = []
    secrets: list[str] = []
    """What the run knew to be secret. The ids of tests here are not masked, so that they run."""

    @property
    def status(self) -> int | None:
        """None if the command could not be started."""
        return self.findings.exit_status

    @property
    def crashes(self) -> list[Crash]:
        """Without the children of tests that passed, which were meant to die."""
        failed = {r.node for r in self.results if r.outcome == "failed"}
        failed |= {c.test for c in self.findings.crashes if c.test and c.role != "child"}
        passed = {r.node for r in self.results} - failed
        return [c for c in self.findings.crashes if c.role != "child" or c.test not in passed]

    def session_of(self, test: str | None, pid: int | None) -> Session | None:
        def fit(session: Session) -> tuple[bool, bool, int]:
            known = test in session.collected or test in session.files.values()
            return pid in session.started, known, session.number

        return max((s for s in self.sessions.values() if s.launch), key=fit, default=None)

    def read_tests(self, folder: Path) -> None:
        for path in sorted(folder.glob(f"*{trial.SEEN}"), key=lambda path: int(path.stem)):
            for (number, kind, *fields), _ in protocol.unpack(path.read_bytes()):
                session = self.sessions.setdefault(number, Session(number))
                started = session.started.setdefault(int(path.stem), [])
                if kind == trial.SESSION:
                    session.launch = session.launch or msgspec.convert(fields[0], Launch)
                elif kind == trial.FILE:
                    session.files[fields[1]] = fields[0]
                elif kind == trial.COLLECTED:
                    session.collected |= fields[0]
                elif kind == trial.START:
                    started.append(fields[0])
                    if fields[1]:
                        session.parameters[fields[0]] = fields[1]
                else:
                    self.results.append(Result(*fields))
