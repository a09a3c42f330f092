"""The state of one run, and what follows from each death in it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from crashsite.agent import position, protocol
from crashsite.capture import Loop, family, is_running, open_watcher
from crashsite.runner._console import Console
from crashsite.runner._options import Options
from crashsite.runner._output import Output
from crashsite.runner._processes import Process, Processes
from crashsite.runner._session import FROM_OUTSIDE, Session
from crashsite.runner._variables import Variables
from crashsite.runner._workspace import Workspace

if TYPE_CHECKING:
    from crashsite.model import Evidence
    from crashsite.runner._ledger import Ledger


def signals(*names: str) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


INTERRUPTS = signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
_FAULTS = signals("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS")
_KILL = signals("SIGKILL")
_INTERRUPT_SECONDS = 15
"""How long after an interrupt a death is taken for its effect."""


class Run:
    def __init__(self, options: Options, workspace: Workspace, out: Output) -> None:
        self.options, self.workspace, self.out = options, workspace, out.folder
        self._output = out
        self.loop = Loop(self._own_fault)
        self.console = Console()
        self.marker = workspace.boot
        dumps = out.folder if options.dump else None
        self.trial = None
        if options.trial:
            from crashsite.runner._trial import Trial

            self.trial = Trial(options.trial)
        self.emulation = None
        if options.cpu:
            from crashsite.runner._emulation import emulate

            self.emulation = emulate(options.cpu)
        qemu = self.emulation.command if self.emulation else []
        self.watcher = open_watcher(self.loop, self, trace=options.trace, dumps=dumps, qemu=qemu)
        self.processes = Processes()
        self.sessions: dict[int, Session] = {}
        self.notes: list[str] = []
        self.interpreter: dict[str, object] = {}
        self.variables = Variables(workspace.path)
        self.interrupts: dict[int, float] = {}
        self.root = Process(0, None)
        self.status: int | None = None
        self.unsettled = 0
        self.crashed = False
        """Whether a supervised process has, and not just a child of one."""
        self._warming = threading.Thread(target=self._import_diagnosis, daemon=True)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _own_fault(self, error: Exception) -> None:
        import traceback

        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename.rpartition('crashsite')[2][1:]}:{frame.lineno}"
        self.note(f"A fault in crashsite itself may have cost detail: {error!r} at {place}.")

    def warm_up(self) -> None:
        """These imports would delay the start, or the first diagnosis."""
        self._warming.start()

    def _import_diagnosis(self) -> None:
        self.loop.call(lambda: __import__("crashsite.runner._ledger"))
        self.loop.call(self.watcher.warm_up)

    @cached_property
    def ledger(self) -> Ledger:
        from crashsite.runner._ledger import Ledger

        return Ledger(self, self._output)

    def interrupted(self) -> bool:
        return any(monotonic() - when < _INTERRUPT_SECONDS for when in self.interrupts.values())

    def dismiss(self, process: Process) -> None:
        process.excused = True
        if self.processes.get(process.pid) is process:
            self.watcher.kill(process.pid)

    def born(self, pid: int, parent: int) -> None:
        self.processes[pid].parent = self.processes.get(parent)

    def needs_agent(self, pid: int) -> bool:
        return self.processes[pid].owner() is None

    def is_crash(self, pid: int, status: int, *, own: bool) -> bool:
        process = self.processes.get(pid)
        crashed = process is not None and self._is_crash(process, status, own)
        if crashed and self._warming.is_alive():
            self._warming.join()  # A capture may fork.
        return crashed

    def _is_crash(self, process: Process, status: int, own: bool) -> bool:
        if process.excused:
            return False
        if process.expired:
            return True
        if -status in _FAULTS or protocol.is_exception_code(status):
            return process.session is not None or status not in process.echoes
        if self.interrupted() or (process.worker and self._is_winding_up(process)):
            return False
        if process.session or process.interpreter:
            place = self.workspace.position(process.pid)
            stage = place.stage if place else position.STARTING
            begun = process.session and (process.joined or process.worker or status < 0)
            if stage in position.IN_TEST or (begun and stage != position.DONE):
                return True
        return -status in _KILL and (own or process.is_root or process.session is not None)

    def _is_winding_up(self, worker: Process) -> bool:
        """pytest-xdist ends the workers that are still there at the end."""
        controller = worker.session.active if worker.session else None
        place = self.workspace.position(controller.pid) if controller else None
        return place is None or place.stage >= position.FINISHING

    def dying(
        self, pid: int, status: int, evidence: Evidence, variables: dict[str, str] | None = None
    ) -> None:
        process = self.processes[pid]
        process.evidence, process.fatal_status = evidence, status
        self.variables.note_dying(pid, variables)
        self.locate(process)
        if process.session and process is process.session.in_place and not process.session.finished:
            self.watcher.hold(pid, status)

    def locate(self, process: Process) -> None:
        """Note which test a child is running under."""
        owner = process.owner() or next((p for p in process.ancestors() if p.interpreter), None)
        process.test_place = self.workspace.position(owner.pid) if owner else None

    def ended(self, pid: int, status: int) -> None:
        if pid == self.root.pid and self.status is None:
            self.status = status
        if process := self.processes.pop(pid, None):
            self.unsettled += 1
            if process.session and -status in INTERRUPTS and not self.interrupted():
                # If its keeper got the signal too, word of that is on its way.
                self.loop.later(0.1, lambda: self._settle(process, status))
            else:
                self._settle(process, status)

    def _settle(self, process: Process, status: int) -> None:
        self.unsettled -= 1
        known = process.session or process.interpreter
        place = self.workspace.position(process.pid) if known else None
        if place and -status in FROM_OUTSIDE and _is_in_folder(place):
            place = place._replace(node=None)  # Or all its tests would be left out.
        starved = -status in _KILL and self.watcher.ran_out_of_memory()
        # On Windows, faulthandler ends a process with status 3 whatever it died of.
        dumped = self.workspace.dumped_signal(process.pid) if known and status == 3 else None
        cause = process.fatal_status or status
        if dumped and cause == status:
            cause = -dumped
        if self._is_crash(process, cause, own=process.evidence is not None or starved):
            self.crashed |= process.role() != "child" or process.runs_test
            for ancestor in process.ancestors():
                ancestor.echoes.add(status)
            # Should the diagnosis fail, the test must fail all the same.
            process.crash = _undiagnosed(place, status)
            self.loop.call(lambda: self.ledger.add_death(process, cause, place, starved))
            if process.session:
                process.session.remember(process.crash)
        process.settled = True
        for session in list(self.sessions.values()):
            session.ended(process, status, place)
        if process.expired or (process.worker and (process.crash or process.excused)):
            self.end_leftovers(process, lambda: None)
        if known:
            self.workspace.clear(process.pid)

    def end_leftovers(self, process: Process, then: Callable[[], None]) -> None:
        """A dead process's children hold the ports and locks that its successor needs."""
        left = [p for p in self.processes.below(process) if p.owner() in (process, process.owner())]
        if not self.watcher.traced:
            environs = family(self.workspace.boot).items()
            owned = [pid for pid, env in environs if env.get(protocol.OWNER) == str(process.pid)]
            left += [self.processes[pid] for pid in owned]
        left = [p for p in left if not p.outlives_tests and not p.excused]
        for child in left:
            child.excused = True
            self.watcher.signal(child.pid, signal.SIGTERM)

        def finish() -> None:
            for child in left:
                if is_running(child.pid):
                    self.dismiss(child)
            then()

        self.loop.when(lambda: not any(is_running(child.pid) for child in left), finish, 1)


def _is_in_folder(place: position.Position) -> bool:
    return (
        place.stage == position.COLLECTION
        and not os.path.splitext((place.node or "").partition("::")[0])[1]
    )


def _undiagnosed(place: position.Position | None, status: int) -> dict[str, object]:
    text = f"crashsite: the process died with status {status}"
    return {
        "test": place.node if place else None,
        "phase": position.phase(place),
        "text": text,
        "summary": text,
        "output": {},
        "files": [],
        "frames": [],
        "hooks": [],
    }
