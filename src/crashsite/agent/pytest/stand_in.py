"""Take the test that died through pytest's hooks, so that each plugin sees it fail.

Its fixtures and its body are not run again. What the hooks append or print is dropped for the
phases that had already begun.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import pytest

from .. import compat
from ..messages import CrashReport
from ..process.muting import muted
from .reports import PHASES, fail_with, last_try
from .third_party import home_of, is_framework


class Crashed(AssertionError):
    """The process that ran this test has died."""


def can_stand_in(crash: CrashReport) -> bool:
    """Not if one of the hooks themselves was running, which may crash again."""
    hooks = {f"pytest_runtest_{name}" for name in (*PHASES, "makereport")}
    return not any(name in hooks and "_pytest" not in file for file, name in crash.frames)


class StandIn:
    def __init__(
        self,
        crash: CrashReport,
        logged: list[pytest.TestReport],
        closing: list[pytest.TestReport],
        log: Callable[[pytest.TestReport], None],
        steps: int,
    ) -> None:
        """`log` is called with each report. `steps` of a pytest-bdd scenario had begun."""
        self._crash, self._closing, self._log, self._steps = crash, closing, log, steps
        self._waiting = [*logged, *closing]
        self._failure = next(report for report in closing if report.failed)
        self._by_phase = {report.when: report for report in (*last_try(logged), *closing)}
        self._report: pytest.TestReport | None = None
        self._entering = ExitStack()

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        manager, option = item.config.pluginmanager, item.config.option
        runxfail, option.runxfail = getattr(option, "runxfail", False), True
        manager.register(self)
        try:
            with suppress(Exception), self._entering:
                self._entering.enter_context(muted(forked=False))
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        finally:
            manager.unregister(self)
            option.runxfail = runxfail
        while self._waiting:  # A plugin has raised, or has taken over the protocol.
            self._log(self._waiting.pop(0))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        self._entering.close()
        with _stubbed(item) as stubs:
            while self._waiting:
                report = self._waiting[0]
                if self._by_phase.get(report.when) is report:
                    self._run_phase(item, nextitem, report, stubs)
                self._log(self._waiting.pop(0))
        return True

    def _run_phase(
        self, item: Any, nextitem: Any, report: pytest.TestReport, stubs: dict[str, Any]
    ) -> None:
        when: Any = report.when
        is_new = any(report is each for each in self._closing)
        had_begun = PHASES.index(when) <= PHASES.index(self._failure.when)
        stubs[when] = end = partial(self._end_as, report)
        if report is self._failure and when == "call" and self._steps:
            stubs[when] = partial(_run_scenario, item)
        arguments = {"nextitem": nextitem} if when == "teardown" else {}
        with _repeated() if had_begun else ExitStack(), suppress(*_OUTCOMES):
            getattr(item.ihook, f"pytest_runtest_{when}")(item=item, **arguments)

        self._report = report if is_new else copy.copy(report)
        self._report.sections = list(report.sections)
        self._report.user_properties = list(report.user_properties)
        call = pytest.CallInfo.from_call(end, when)
        with ExitStack() if is_new else _repeated(), suppress(*_OUTCOMES):
            item.ihook.pytest_runtest_makereport(item=item, call=call)
        if report is self._failure and not report.failed:
            fail_with(self._crash, report)
        if report is self._failure:
            # Not pytest's own implementations, of which one starts the debugger.
            manager = item.config.pluginmanager
            own = [each for each in manager.get_plugins() if is_framework(home_of(each))]
            with suppress(*_OUTCOMES):
                interact = manager.subset_hook_caller("pytest_exception_interact", own)
                interact(node=item, call=call, report=report)

    def _end_as(self, report: pytest.TestReport) -> None:
        __tracebackhide__ = True
        if report is self._failure:
            raise Crashed(self._crash.summary)
        if report.failed:
            raise AssertionError(report.longreprtext)
        if report.skipped:
            pytest.skip(report.longreprtext)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        outcome = yield
        if self._report and outcome.excinfo is None:
            self._report.keywords = outcome.get_result().keywords
        outcome.force_result(self._report)

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_bdd_before_scenario(self, request: Any, feature: Any, scenario: Any) -> None:
        """Tell of the steps that had begun, and end the scenario before any of them runs."""
        hook, error = request.config.hook, Crashed(self._crash.summary)
        for number, step in enumerate(scenario.steps[: self._steps], 1):
            about = {"request": request, "feature": feature, "scenario": scenario, "step": step}
            about |= {"step_func": _run_scenario, "step_func_args": {}}
            hook.pytest_bdd_before_step(**about)
            if number < self._steps:
                hook.pytest_bdd_after_step(**about)
            else:
                hook.pytest_bdd_step_error(exception=error, **about)
        raise error


_OUTCOMES = (Exception, pytest.skip.Exception, pytest.fail.Exception)


def _run_scenario(item: Any) -> None:
    """pytest-bdd makes its report inside the test's function."""
    example = getattr(getattr(item, "callspec", None), "params", {}).get(compat.BDD_EXAMPLE, {})
    item.obj(request=compat.fixture_request(item), **{compat.BDD_EXAMPLE: example})


@contextmanager
def _repeated() -> Iterator[None]:
    with muted(forked=False), warnings.catch_warnings(record=True):
        yield


@contextmanager
def _stubbed(item: pytest.Item) -> Iterator[dict[str, Any]]:
    """Replace what an item does in each phase by the function that is put into the result."""
    stubs: dict[str, Any] = {}
    methods = dict(zip(("setup", "runtest", "teardown"), PHASES))
    for method, when in methods.items():
        setattr(item, method, lambda when=when: stubs.get(when, type(None))())
    try:
        yield stubs
    finally:
        for method in methods:
            vars(item).pop(method, None)
