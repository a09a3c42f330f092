"""One pytest session: which process runs its tests now, and which is to take over.

The successor is a copy of the snapshot if there is one, else a spare that has warmed up, else
a fresh process from the keeper. Each must get further than the last, so no crash can loop.
"""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

from crashsite.agent import position
from crashsite.runner._processes import Process
from crashsite.runner._server import Line, Message

if TYPE_CHECKING:
    from crashsite.runner._run import Run

_SPARES = 2
_STALLS = 3
FROM_OUTSIDE = (9, 15)
"""SIGKILL and SIGTERM, which the next process need not meet."""


class Session:
    def __init__(self, run: Run, number: int, first: Process, request: Message) -> None:
        self._run = run
        self.number = number
        self.launch: dict[str, Any] = request["launch"]
        self.script: str | None = request["script"]
        """Where the user's program called pytest."""
        self.in_place = first if request["in_place"] else None
        """The program's own process, where it has to run the tests itself."""
        self.interpreter: dict[str, Any] = request["interpreter"]
        self.began = monotonic()
        self.options: dict[str, Any] = {}
        self.obstacle: str | None = request["obstacle"]
        self.active = self.in_place
        self.keeper: Process | None = None if self.in_place else first
        self.snapshot: Process | None = None
        self.crashes: list[dict[str, Any]] = []
        """Those that a successor must know: the last one, and each outside a test's own code."""
        self.crashed_tests: list[str] = []
        self.cases: dict[str, dict[str, str]] = {}
        """The parameters of each case of those tests' functions."""
        self.gpu_streak: list[str] = []
        self.workers: dict[str, Process] = {}
        self.lost_workers = 0
        self.dead_workers: list[Process] = []
        """Those that no replacement has taken over from."""
        self.incomplete_plugins: dict[str, str] = {}
        self.stalls = 0
        self.finished = self.resumed = self.doomed = False
        self.can_resume = True
        self._lines: dict[str, Line] = {}
        self._orders: dict[Line, deque[str]] = {}
        self._spares: dict[Process, Line | None] = {}
        self._use_spares = True
        self._may_snapshot = True
        self._salvage = False
        self._progress = 0

    def connect(self, role: str, line: Line) -> None:
        role = "snapshot" if role == "snapshot" else "keeper"
        self._lines[role], self._orders[line] = line, deque()
        line.on_close = lambda: self._disconnect(role, line)
        if role == "keeper" and not self.in_place:
            self._order(line, "active")

    def _disconnect(self, role: str, line: Line) -> None:
        if self._lines.get(role) is not line:
            return
        del self._lines[role]
        unmet = "active" in self._orders.pop(line)
        if role == "keeper":
            self.abandon()
        else:
            self.snapshot, self._may_snapshot = None, False
            if unmet:
                self._start_successor()

    def _order(self, line: Line, role: str) -> None:
        self._orders[line].append(role)
        line.send({"start": role})

    def started(self, line: Line, process: Process) -> None:
        process.session = self
        if self._orders[line].popleft() == "active":
            self.active = process
        elif self.finished or self.doomed:
            self._run.dismiss(process)
        else:
            process.excused, self._spares[process] = True, None

    def admit(self, process: Process) -> Message:
        process.joined = monotonic()
        return {
            "session": self.number,
            "crashes": self.crashes,
            "resumed": self.resumed,
            "may_snapshot": self._may_snapshot and not self.snapshot and not self._salvage,
            "spare": process in self._spares,
            "salvage": self._salvage,
            "options": self.options,
        }

    def await_turn(self, process: Process, line: Line) -> None:
        if process in self._spares:
            self._spares[process] = line
        else:
            line.send({"crashes": self.crashes})

    def remember(self, crash: dict[str, Any]) -> None:
        kept = [
            c for c in self.crashes if c["phase"] == "collection" or c["hooks"] or not c["test"]
        ]
        self.crashes = [*(c for c in kept if c["text"] != crash["text"]), crash]

    def ended(self, process: Process, status: int, place: position.Position | None) -> None:
        if process is self.keeper:
            self.abandon()
        elif process in self._spares:
            del self._spares[process]
            self._use_spares = False
        elif process is self.active:
            self.active = None
            # With neither a crash nor an excuse, it finished or was interrupted.
            died = process.crash is not None or process.excused
            if self.finished or self.doomed or not died or not self._can_go_on(status, place):
                self.close(status or int(died and not self.finished))
                return
            if process is self.in_place:
                self._run.note(
                    f"The program that called pytest at {self.script} died with the test. The "
                    f"tests were finished in a new process, but what follows that call did not "
                    f"run, and plugin objects were lost: no copy could be kept, as {self.obstacle}."
                )
            self.resumed = True
            self._run.end_leftovers(process, self._start_successor)

    def _can_go_on(self, status: int, place: position.Position | None) -> bool:
        size = self._run.workspace.journal_size(self.number)
        stage = place.stage if place else position.STARTING
        skippable = stage == position.COLLECTION and place is not None and place.node is not None
        self.stalls = 0 if size > self._progress or skippable else self.stalls + 1
        self._progress = size
        if stage == position.FINISHING or (stage <= position.COLLECTION and not skippable):
            # Only a fresh process can leave out the hook or conftest file that did it.
            self.dismiss_helpers()
            self._use_spares = self._may_snapshot = False
            own_fault = size == 0 and -status not in FROM_OUTSIDE
            self._salvage = stage != position.FINISHING and (own_fault or self.stalls > 1)
        if self.stalls >= _STALLS:
            self._run.note("Each new process died before it got further, so the tests ended early.")
        return self.can_resume and self.stalls < _STALLS and not self._run.interrupted()

    def _start_successor(self) -> None:
        def reachable() -> bool:
            return self.doomed or ("snapshot" if self.snapshot else "keeper") in self._lines

        self._run.loop.when(reachable, self._hand_over, 100)

    def _hand_over(self) -> None:
        keeper = self._lines.get("keeper")
        if self.doomed or keeper is None:
            if not self._run.interrupted():
                self._run.note("No process could be started for the remaining tests.")
            self.close(1)
        elif "snapshot" in self._lines:
            self._order(self._lines["snapshot"], "active")
        else:
            if self._spares:
                self.active = next(iter(self._spares))
                self.active.excused = False
                if waiting := self._spares.pop(self.active):
                    waiting.send({"crashes": self.crashes})
            else:
                self._order(keeper, "active")
            # A spare would take memory on the GPU from the tests.
            if self._use_spares and self.obstacle and "GPU" not in self.obstacle:
                for _ in range(_SPARES - len(self._spares) - self._orders[keeper].count("spare")):
                    self._order(keeper, "spare")

    def finish(self, process: Process) -> None:
        """pytest has returned."""
        self.finished = True
        self.dismiss_helpers()
        if process is self.in_place:
            self.close(0)

    def abandon(self) -> None:
        """The process that the user's shell knows is gone, and the tests go with it."""
        self.doomed = True
        if self.active is None or self.active is self.in_place:
            self.close(1)
        else:
            self._run.watcher.kill(self.active.pid)

    def dismiss_helpers(self) -> None:
        self._lines.pop("snapshot", None)
        for helper in (*self._spares, *filter(None, [self.snapshot])):
            self._run.dismiss(helper)
        self._spares, self.snapshot = {}, None

    def close(self, status: int) -> None:
        self.doomed = True
        self.dismiss_helpers()
        if keeper := self._lines.pop("keeper", None):
            keeper.send({"exit": status})
        elif self.in_place and self.keeper:
            self._run.dismiss(self.keeper)
        if self.in_place:
            self._run.watcher.release(self.in_place.pid)
        self._run.sessions.pop(self.number, None)

    def is_due(self) -> bool:
        """Whether the run must wait for this session, though the command has ended."""
        return self.doomed or (self.in_place is not None and not self.finished)
