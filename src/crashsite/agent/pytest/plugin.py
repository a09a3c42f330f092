"""The plugin of each process that collects or runs tests: it says where the process is."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from .. import connection, host, position, protocol
from ..process import forking, pythonpath
from . import deadly_hooks
from .capture import CaptureFiles
from .coverage import SavedCoverage
from .failures import Failures
from .reports import collection_failure
from .wrapping import outermost_wrapper

if TYPE_CHECKING:
    from .recorder import Recorder

Wrapper = Generator[None, Any, None]


class Watch:
    def __init__(self, order: dict[str, Any]) -> None:
        self.session: int = order["session"]
        self.crashes: list[dict[str, Any]] = order["crashes"]
        self.failures = Failures(self.session)
        self.recorder: Recorder | None = None
        self._files = CaptureFiles()
        self._collectors: list[str] = []
        self._take_over()
        host.in_pytest = True
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self.marker.detach())

    def _take_over(self) -> None:
        self.marker = position.Marker(connection.own_file("position"))
        self.coverage = SavedCoverage(self.session, self.marker)
        os.environ[protocol.OWNER] = str(os.getpid())

    def succeed(self, order: dict[str, Any], config: pytest.Config) -> None:
        """In a fork of the snapshot: become a process of our own."""
        self.crashes = order["crashes"]
        self._take_over()
        self.marker.enter(position.BETWEEN)
        deadly_hooks.drop(config, self.crashes)
        self._files.renew()
        self.coverage.save()

    def finish(self) -> None:
        self.marker.enter(position.DONE)
        self._files.close()
        self.failures.close()
        os.environ.pop(protocol.OWNER, None)
        os.environ.pop(protocol.CONTROLLER, None)
        pythonpath.restore()
        host.in_pytest = False
        host.dump_to_file()
        forking.flush(set())
        connection.ask("finished", session=self.session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_addhooks(self, pluginmanager: Any) -> None:
        pluginmanager.register(self.failures)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Wrapper:
        yield
        self.finish()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        host.dump_to_file()
        if not session.config.pluginmanager.has_plugin("dsession"):  # Its workers need us.
            pythonpath.hide()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        self._collectors.append("" if isinstance(collector, pytest.Session) else collector.nodeid)
        self.marker.enter(position.COLLECTION, self._collectors[-1])
        yield
        self._collectors.pop()
        self.marker.enter(position.COLLECTION, self._collectors[-1] if self._collectors else "")

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_make_collect_report_of_crash(self, collector: pytest.Collector) -> Any:
        for crash in self.crashes:
            if crash["phase"] == "collection" and crash["test"] == collector.nodeid:
                return collection_failure(crash)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self.marker.enter(position.COLLECTION)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Wrapper:
        self.marker.enter(position.BETWEEN)
        self.coverage.save()
        yield

    @outermost_wrapper
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        self.marker.enter(position.SETUP, item.nodeid)
        if self.recorder:
            self.recorder.began(item)
        result = yield
        if self.recorder:
            self.recorder.ended(item)
        self.marker.enter(position.BETWEEN)
        restart = self.failures.spoiled_process(item) and nextitem is not None
        self.coverage.save(force=restart)
        if restart:
            self.failures.leave(item)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self.marker.advance(position.SETUP)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.marker.advance(position.CALL)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self.marker.advance(position.TEARDOWN)

    def pytest_enter_pdb(self) -> None:
        self.marker.pause(True)

    def pytest_leave_pdb(self) -> None:
        self.marker.pause(False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_exception_interact(self, node: Any) -> Wrapper:
        debugging = node.config.getoption("usepdb", False)
        if debugging:
            self.marker.pause(True)
        yield
        if debugging:
            self.marker.pause(False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        self.marker.enter(position.FINISHING)
        self.failures.report_parameters(session)
        yield
