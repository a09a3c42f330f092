"""What we know of each process of the command."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crashsite.agent.position import Position
    from crashsite.model import Evidence, Role
    from crashsite.runner._session import Session


class Process:
    def __init__(self, pid: int, parent: Process | None) -> None:
        self.pid = pid
        self.parent = parent
        self.is_root = False
        self.interpreter: dict[str, Any] | None = None
        """Set once its agent has spoken."""
        self.is_launcher = False
        """It builds environments or starts pytest, and has no time limit of its own."""
        self.session: Session | None = None
        """The session whose tests it runs, or is about to."""
        self.worker: str | None = None
        self.lineage = ""
        """Shared by a worker and its replacements, which take over its plugins' state."""
        self.runs_test = False
        """A plugin has forked it to run a test, so its death is that test's."""
        self.delegate: Process | None = None
        """The child that runs its current test."""
        self.joined = 0.0
        self.excused = False
        """Its end is no crash: it only keeps others, or we asked for that end."""
        self.outlives_tests = False
        """It was there before the snapshot, whose copies count on it."""
        self.expired: float | None = None
        """The time limit that it passed."""
        self.echoes: set[int] = set()
        """How its descendants crashed. Wrappers pass a status on by dying alike."""
        self.evidence: Evidence | None = None
        self.fatal_status: int | None = None
        self.test_place: Position | None = None
        """For a child of a test: where the tests were when it was last seen alive."""
        self.crash: dict[str, Any] | None = None
        """As the agent reports it."""
        self.settled = False
        """It has ended, and `crash` is final."""

    def ancestors(self) -> Iterator[Process]:
        process = self.parent
        while process:
            yield process
            process = process.parent

    def owner(self) -> Process | None:
        """The nearest ancestor that runs tests."""
        return next((p for p in self.ancestors() if p.session and not p.excused), None)

    def role(self) -> Role:
        if self.session:
            return "worker" if self.worker else "main"
        started_by_python = any(p.interpreter and not p.is_launcher for p in self.ancestors())
        if self.is_root or (self.interpreter and not started_by_python and not self.owner()):
            return "main"
        return "child"


class Processes(dict[int, Process]):
    """The living ones."""

    def __missing__(self, pid: int) -> Process:
        self[pid] = Process(pid, None)
        return self[pid]

    def below(self, process: Process) -> list[Process]:
        return [each for each in self.values() if process in each.ancestors()]
