"""The plugin of a pytest-xdist controller: fail the test that killed a worker, and no other."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from functools import partial
from subprocess import TimeoutExpired
from typing import Any

import pytest

from .. import compat, connection
from . import unfinished
from .journal import Journal
from .reports import PHASES, closing_reports, collection_failure


class Workers:
    def __init__(self, controller: Any, session: int) -> None:
        self._controller = controller
        self._session = session
        self._current: dict[Any, tuple[str, Any, list[pytest.TestReport]]] = {}
        self._replacing = False
        self._reported: set[str] = set()
        for event in compat.CONTROLLER_EVENTS:
            name = f"worker_{event}"
            setattr(controller, name, self._around(getattr(self, name), getattr(controller, name)))

    @staticmethod
    def _around(ours: Any, theirs: Any) -> Any:
        return lambda node, *args, **fields: ours(theirs, node, *args, **fields)

    def pytest_testnodeready(self, node: Any) -> None:
        """Tests that are sent to a worker just dead come back with the news of its death."""
        send = node.sendcommand

        def sendcommand(*args: Any, **fields: Any) -> None:
            with suppress(OSError):
                send(*args, **fields)

        node.sendcommand = sendcommand

    def worker_logstart(self, original: Any, node: Any, nodeid: str, location: Any) -> None:
        self._current[node] = nodeid, location, []
        original(node, nodeid, location)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if current := self._current.get(getattr(report, "node", None)):
            current[2].append(report)

    def worker_collectreport(self, original: Any, node: Any, rep: pytest.CollectReport) -> None:
        """Each worker reports a crash in collection, and pytest-xdist cannot tell them equal."""
        if getattr(rep, "crashed", False):
            if rep.nodeid in self._reported:
                return
            self._reported.add(rep.nodeid)
        original(node, rep)

    def worker_collectionfinish(self, original: Any, node: Any, **fields: Any) -> None:
        admit = partial(original, node, **fields)
        if self._replacing:
            compat.admit_replacement(self._controller.sched, node, fields["ids"], admit)
        else:
            admit()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_testnodedown(self, error: object) -> Generator[None, Any, None]:
        """A plugin that reads the output of a dead worker must not end the run."""
        outcome = yield
        if error and outcome.excinfo and issubclass(outcome.excinfo[0], (AttributeError, KeyError)):
            outcome.force_result([])

    def worker_errordown(self, original: Any, node: Any, error: object) -> None:
        status = None
        with suppress(AttributeError, TimeoutExpired):
            status = compat.worker_process(node).wait(5) if error != "keyboard-interrupt" else None
        answer = status is not None and connection.ask(
            "worker_died", session=self._session, name=node.gateway.id, status=status
        )
        if not answer:
            original(node, error)
            return

        controller, crash = self._controller, answer["crash"]
        self._replacing = True
        self._settle(node, crash, answer["lineage"])
        if answer["hopeless"] or controller.config.option.maxworkerrestart is None:
            compat.limit_restarts(controller, allow=not answer["hopeless"])
        # Its own report would name no cause, and pytest-rerunfailures would retry on it.
        controller.handle_crashitem = lambda nodeid, worker: None
        try:
            original(node, crash["summary"] if crash else "restarting after a GPU fault")
        finally:
            del controller.handle_crashitem
        compat.restore_order(controller.sched)
        compat.excuse_from_coverage(controller.config, node)

    def _settle(self, node: Any, crash: dict[str, Any] | None, lineage: str) -> None:
        """Report the crash, and leave only tests that never began in the worker's queue."""
        controller = self._controller
        nodeid, location, logged = self._current.get(node, ("", None, []))
        in_test = crash is not None and crash["phase"] in PHASES
        if crash and in_test:
            if not nodeid.startswith(crash["test"]):
                nodeid, logged = crash["test"], []
                location = (nodeid.partition("::")[0], None, nodeid.partition("::")[2])
            closing = list(closing_reports(crash, nodeid, location, list(logged)))
            saved = Journal(self._session, lineage)
            unfinished.complete(controller.config, saved, closing)
            saved.close()
            for report in closing:
                controller.worker_testreport(node, report)
            controller.worker_logfinish(node, nodeid, location)
        elif crash and not crash["test"]:
            controller.worker_collectreport(node, collection_failure(crash))
        self._current.pop(node, None)

        compat.unschedule(controller.sched, node, nodeid)
