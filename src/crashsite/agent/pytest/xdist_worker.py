"""The plugin of a pytest-xdist worker, through which it takes over from a dead one."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pytest

from .. import compat
from .plugin import Watch, Wrapper
from .reports import PHASES, closing_reports


class Worker:
    def __init__(self, watch: Watch, order: dict[str, Any]) -> None:
        self._watch = watch
        self._crash: dict[str, Any] | None = order["inherited_crash"]
        if order["replaces"]:
            watch.begin_handover()

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Wrapper:
        self._watch.checkpoints.take_baseline(session, replayed=False)
        if handover := self._watch.handover:
            handover.take_over(session, self._crash)
            self._show_crash(session)
        self._watch.checkpoints.start()
        yield

    def _show_crash(self, session: pytest.Session) -> None:
        """The controller has reported the test that died. Tell the plugins here too."""
        crash, manager = self._crash, session.config.pluginmanager
        if not crash or crash["phase"] not in PHASES or not self._watch.handover:
            return
        links = [plugin for plugin in manager.get_plugins() if compat.is_worker_link(plugin)]
        hook = manager.subset_hook_caller("pytest_runtest_logreport", links)

        def log(report: pytest.TestReport) -> None:
            with suppress(Exception):
                hook(report=report)

        for item in session.items:
            if item.nodeid == crash["test"] and links:
                earlier = PHASES[: PHASES.index(crash["phase"])]
                logged = [
                    pytest.TestReport(item.nodeid, item.location, {}, "passed", None, when)  # type: ignore[arg-type]
                    for when in earlier
                ]
                closing = list(closing_reports(crash, item.nodeid, item.location, logged))
                if not self._watch.handover.stand_in(item, None, crash, (logged, closing), log):
                    for report in (*logged, *closing):
                        log(report)
                return
