"""Follow the tests that unittest runs."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import connection, host, position


def follow_unittest(result_class: Any) -> None:
    """Name the running test, so that a crash or a time limit is laid on it."""
    start_test, stop_test = result_class.startTest, result_class.stopTest
    markers: dict[int, position.Marker] = {}

    def move(stage: int, test: Any) -> None:
        if host.in_pytest:
            return
        with suppress(OSError, AttributeError):
            if os.getpid() not in markers:
                markers[os.getpid()] = position.Marker(connection.own_file("position"))
            markers[os.getpid()].enter(stage, test.id() if stage == position.CALL else "")

    def startTest(self: Any, test: Any) -> None:
        move(position.CALL, test)
        start_test(self, test)

    def stopTest(self: Any, test: Any) -> None:
        stop_test(self, test)
        move(position.BETWEEN, test)

    result_class.startTest, result_class.stopTest = startTest, stopTest
