"""Answer the agent. Each method is named for the request that it serves."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from itertools import count
from typing import Any

from crashsite.agent import position, protocol
from crashsite.capture import is_running
from crashsite.runner._processes import Process
from crashsite.runner._run import Run
from crashsite.runner._server import Line, Message
from crashsite.runner._session import Session

_LAUNCHERS = re.compile(r"(?:tox|nox|hatch|pdm|poetry|pipenv|pip[\d.x]*|conda|spin|uv)(?:\.exe)?")
_WORKER_STALLS = 3
_LATER: Any = object()


class Requests:
    def __init__(self, run: Run, relay: Callable[[int, Process | None], None]) -> None:
        self._run = run
        self._relay = relay
        self._numbers = count(1)

    def handle(self, line: Line, message: Message) -> None:
        self._line, self._message = line, message
        answer = None
        try:
            known = "session" not in message or message["session"] in self._run.sessions
            if message["version"] == protocol.VERSION and known:
                answer = getattr(self, message["kind"])(message)
            elif message["kind"] == "keep":
                answer = {"exit": 1}
        finally:
            if answer is not _LATER:
                line.send(answer)

    @property
    def _session(self) -> Session:
        return self._run.sessions[self._message["session"]]

    @property
    def _sender(self) -> Process:
        return self._run.processes[self._message["pid"]]

    def _answer_when(self, ready: Callable[[], bool], answer: Callable[[], Any]) -> Any:
        line = self._line
        self._run.loop.when(ready, lambda: line.send(answer()), protocol.TIMEOUT / 2)
        return _LATER

    def hello(self, request: Message) -> None:
        process, living = self._sender, self._run.processes
        if not process.parent and not process.is_root:
            process.parent = living.get(request["parent"]) or living.get(int(request["owner"] or 0))
        inherited = process.parent.interpreter if process.parent else None
        process.interpreter = request.get("interpreter") or inherited or {"path": []}
        names = [os.path.basename(word) for word in request.get("argv", ())]
        process.is_launcher = any(_LAUNCHERS.fullmatch(name) for name in names)
        self._run.locate(process)
        if process.role() == "main" and not self._run.sessions:
            self._run.interpreter = process.interpreter
            self._run.variables.main = process.pid

    def begin(self, request: Message) -> int | None:
        process = self._sender
        owner = process.owner()
        place = self._run.workspace.position(owner.pid) if owner else None
        if place and place.stage != position.DONE:
            return None
        for ancestor in process.ancestors():
            ancestor.is_launcher = True
        session = Session(self._run, next(self._numbers), process, request)
        self._run.sessions[session.number] = session
        self._run.interpreter = session.interpreter
        self._run.variables.main = process.pid
        if session.in_place:
            process.session = session
        else:
            process.excused = True
        return session.number

    def keep(self, request: Message) -> Any:
        self._session.connect(request["role"], self._line)
        return _LATER

    def started(self, request: Message) -> Any:
        process = self._run.processes[request["child"]]
        process.parent = self._sender
        self._session.started(self._line, process)
        return _LATER

    def ended(self, request: Message) -> Any:
        self._run.ended(request["child"], request["status"])
        return _LATER

    def signal(self, request: Message) -> Any:
        self._relay(request["number"], None if request["to_group"] else self._session.active)
        return _LATER

    def join(self, request: Message) -> Any:
        process, session = self._sender, self._session
        return self._answer_when(lambda: process.session is session, lambda: session.admit(process))

    def turn(self, request: Message) -> Any:
        self._session.await_turn(self._sender, self._line)
        return _LATER

    def launch(self, request: Message) -> dict[str, Any]:
        return {**self._session.launch, "script": self._session.script}

    def options(self, request: Message) -> None:
        self._session.options = request["options"]

    def head_start(self, request: Message) -> float:
        return self._sender.joined - self._session.began

    def snapshot(self, request: Message) -> None:
        session = self._session
        for process in self._run.processes.below(session.active) if session.active else ():
            process.outlives_tests = True
        session.snapshot = self._helper(request["child"], session.keeper)

    def standby(self, request: Message) -> None:
        self._session.keeper = self._helper(request["child"], None)

    def _helper(self, pid: int, parent: Process | None) -> Process:
        helper = self._run.processes[pid]
        helper.excused, helper.parent = True, parent
        return helper

    def no_snapshot(self, request: Message) -> None:
        self._session.obstacle = request["obstacle"]

    def no_journal(self, request: Message) -> None:
        self._session.can_resume = False
        self._run.note(f"Results could not be kept ({request['reason']}): a crash ends the run.")

    def note(self, request: Message) -> None:
        self._run.note(request["text"])

    def finished(self, request: Message) -> None:
        if self._sender is self._session.active:
            self._run.console.take()
            self._session.finish(self._sender)

    def give_up(self, request: Message) -> None:
        self._run.note(f"crashsite cannot resume this pytest after a crash: {request['reason']}.")
        process = self._sender
        process.joined = 0
        if process.session and not process.worker:
            process.session.can_resume = False

    def leaving(self, request: Message) -> bool:
        self._sender.excused = True
        return True

    def worker(self, request: Message) -> Message:
        process, session = self._sender, self._session
        process.session, process.worker = session, request["name"]
        session.workers[request["name"]] = process
        dead = session.dead_workers.pop(0) if session.dead_workers else None
        process.lineage = dead.lineage if dead else f"{request['name']}-{process.pid}"
        return {
            "session": session.number,
            "crashes": session.crashes,
            "lineage": process.lineage,
            "replaces": dead is not None,
            "inherited_crash": dead.crash if dead else None,
        }

    def worker_died(self, request: Message) -> Any:
        session = self._session
        process = session.workers.pop(request["name"], None)
        if process is None:
            return None
        self._run.ended(process.pid, request["status"])

        def answer() -> Message | None:
            if not process.crash and not process.excused:
                return None
            session.lost_workers += 1
            session.dead_workers.append(process)
            session.stalls = (
                session.stalls + 1 if process.crash and not process.crash["test"] else 0
            )
            return {
                "crash": process.crash,
                "lineage": process.lineage,
                "hopeless": session.stalls >= _WORKER_STALLS,
            }

        return self._answer_when(lambda: process.settled, answer)

    def lost_workers(self, request: Message) -> Message | None:
        session = self._session
        incomplete = None if session.dead_workers else session.incomplete_plugins
        return {"incomplete": incomplete} if session.lost_workers else None

    def handed_over(self, request: Message) -> None:
        self._session.incomplete_plugins |= request["incomplete"]

    def files_kept(self, request: Message) -> None:
        from crashsite.runner._kept_files import keep_files

        for text in keep_files(request["losses"], self._run.out):
            self._run.note(text)

    def runs_test(self, request: Message) -> None:
        child, parent = self._sender, self._run.processes[request["parent"]]
        child.parent, child.runs_test, parent.delegate = parent, True, child
        child.interpreter = self._session.interpreter

    def child_crash(self, request: Message) -> Any:
        child, self._sender.delegate = self._sender.delegate, None
        if child is None or is_running(child.pid):
            return None
        return self._answer_when(lambda: child.settled, lambda: child.crash)

    def crashed_functions(self, request: Message) -> list[str]:
        return list({test.partition("[")[0] for test in self._session.crashed_tests if "[" in test})

    def failure(self, request: Message) -> Any:
        """`what` names one of the questions about failures that are no death."""
        from crashsite.runner import _failures

        return getattr(_failures, request["what"])(self._run, self._session, self._sender, request)
