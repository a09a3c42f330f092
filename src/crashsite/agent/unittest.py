"""Follow the tests that unittest runs."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from typing import Any

from . import connection, host, position, protocol

_OUTCOMES = {
    "addError": "failed",
    "addFailure": "failed",
    "addSubTest": "failed",
    "addExpectedFailure": "xfailed",
    "addSkip": "skipped",
}
"""The methods through which a result hears that a test has not passed."""


def follow_unittest(result_class: Any) -> None:
    """Name the running test, so that a crash or a time limit is laid on it."""
    start_test, stop_test = result_class.startTest, result_class.stopTest
    markers: dict[int, position.PositionWriter] = {}

    def move(stage: int, test: Any) -> None:
        if host.in_pytest:
            return
        with suppress(OSError, AttributeError):
            if os.getpid() not in markers:
                markers[os.getpid()] = position.PositionWriter(connection.own_file("position"))
            markers[os.getpid()].enter(stage, test.id() if stage == position.CALL else "")

    def startTest(self: Any, test: Any) -> None:
        move(position.CALL, test)
        start_test(self, test)

    def stopTest(self: Any, test: Any) -> None:
        stop_test(self, test)
        move(position.BETWEEN, test)

    result_class.startTest, result_class.stopTest = startTest, stopTest
    if connection.settings.get("trial") and protocol.OWNER not in os.environ:
        _tell_outcomes(result_class)


def _tell_outcomes(result_class: Any) -> None:
    """In a trial, say which tests really ran, as the plugin does under pytest."""
    from . import trial

    unpassed: set[str] = set()
    tracing = ExitStack()

    def follow(name: str) -> None:
        original = getattr(result_class, name)

        def method(self: Any, test: Any, *args: Any, **keywords: Any) -> Any:
            if not host.in_pytest and hasattr(test, "id"):
                heard(name, str(test.id()), [*args, *keywords.values()])
            return original(self, test, *args, **keywords)

        setattr(result_class, name, method)

    def heard(name: str, node: str, details: list[Any]) -> None:
        if name == "startTest":
            unpassed.discard(node)
            trial.begin_test(trial.UNITTEST, node, {})
            tracing.enter_context(trial.traced(node))
        elif name == "stopTest":
            tracing.close()
            if node not in unpassed:
                trial.tell(trial.UNITTEST, trial.RESULT, node, "call", "passed", "")
        elif details[-1] is not None:
            unpassed.add(node)
            error = details[-1]
            said = f"{error[0].__name__}: {error[1]}" if isinstance(error, tuple) else "skipped"
            first_line = said.partition("\n")[0][:500]
            trial.tell(trial.UNITTEST, trial.RESULT, node, "call", _OUTCOMES[name], first_line)

    for name in ("startTest", "stopTest", *_OUTCOMES):
        follow(name)
