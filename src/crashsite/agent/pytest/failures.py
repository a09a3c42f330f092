"""Failures that are no death: a sticky GPU error, and an exception that hides another."""

from __future__ import annotations

import os
import re
import threading
import traceback
from collections.abc import Generator
from contextlib import suppress
from subprocess import SubprocessError
from typing import Any

import pytest

from .. import compat, connection, host
from ..process import forking
from .wrapping import outermost_wrapper

_OUTPUT_LIMIT = 1 << 18


class Failures:
    def __init__(self, session: int) -> None:
        self._session = session
        self._sticky: re.Pattern[str] | None = None
        self._gpu_fault: dict[str, Any] | None = None
        self._passed_any = False
        self.close = compat.on_thread_error(_note_thread_error)

    def _ask(self, what: str, **fields: Any) -> Any:
        return connection.ask("failure", session=self._session, what=what, **fields)

    @outermost_wrapper
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo is None:
            self._passed_any |= call.when == "call"
        elif self._gpu_fault is None:
            with suppress(Exception):
                self._examine(call.excinfo.value, report)
        return report

    def _examine(self, error: BaseException, report: pytest.TestReport) -> None:
        if report.skipped and not hasattr(report, "wasxfail"):
            return
        place = {"test": report.nodeid, "phase": report.when}
        crash = None
        if sticky := self._sticky_error(error):
            frames = reversed(list(traceback.walk_tb(sticky.__traceback__)))
            stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]
            crash = self._gpu_fault = self._ask(
                "gpu_fault", message=str(sticky), stack=stack, first=not self._passed_any, **place
            )
        elif report.failed:
            output = "".join([report.capstderr[-_OUTPUT_LIMIT:], *host.thread_errors[:20]])
            if "Traceback (most recent call last)" in output:
                failure = "".join(traceback.format_exception_only(type(error), error)).strip()
                crash = self._ask("hidden", failure=failure, output=output, **place)
        if crash and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("crashsite", crash["text"])  # type: ignore[union-attr]

    def _sticky_error(self, error: BaseException | None) -> BaseException | None:
        self._sticky = self._sticky or re.compile(self._ask("sticky_errors"))
        for _ in range(10):
            if error is None:
                break
            # These quote the errors of other processes, or text that was compared.
            quotes = isinstance(error, (AssertionError, SubprocessError))
            if not quotes and self._sticky.search(str(error)):
                return error
            error = error.__cause__ or error.__context__
        return None

    def spoiled_process(self, item: pytest.Item) -> bool:
        """Called after each test: whether the next one needs a new process."""
        host.thread_errors.clear()
        if self._gpu_fault and self._gpu_fault["stop"]:
            item.session.shouldstop = self._gpu_fault["stop"]
            return False
        return self._gpu_fault is not None

    def leave(self, item: pytest.Item) -> None:
        if connection.ask("leaving", session=self._session):
            with suppress(BaseException):
                compat.tear_down_all(item.session)
            forking.flush(set())
            os._exit(1)

    def report_parameters(self, session: pytest.Session) -> None:
        """Give the supervisor each case of the parametrized tests that crashed."""
        functions = connection.ask("crashed_functions", session=self._session)
        if not functions:
            return
        cases = {
            item.nodeid: {name: label(value) for name, value in item.callspec.params.items()}
            for item in getattr(session, "items", ())
            if hasattr(item, "callspec") and item.nodeid.partition("[")[0] in functions
        }
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        stats = terminal.stats if terminal else {}
        ran = [str(r.nodeid) for kind in ("passed", "failed") for r in stats.get(kind, ())]
        self._ask("cases", cases=cases, ran=[x for x in ran if x.partition("[")[0] in functions])


def _note_thread_error(thread: threading.Thread) -> None:
    with suppress(Exception):
        host.thread_errors.append(f"Exception in thread {thread.name}:\n{traceback.format_exc()}")


def label(value: object) -> str:
    try:
        return str(getattr(value, "__name__", value))[:80]
    except Exception:
        return type(value).__name__
