"""Programs other than pytest: unittest, and launchers that clean the environment."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import boot, link, position, pythonpath


def follow_unittest(result_class: Any) -> None:
    """Name the running test, so that a crash or a time limit is laid on it."""
    start_test, stop_test = result_class.startTest, result_class.stopTest
    markers: dict[int, position.Marker] = {}

    def move(stage: int, test: Any) -> None:
        if boot.in_pytest:
            return
        with suppress(OSError, AttributeError):
            if os.getpid() not in markers:
                markers[os.getpid()] = position.Marker(link.own_file("position"))
            markers[os.getpid()].enter(stage, test.id() if stage == position.CALL else "")

    def startTest(self: Any, test: Any) -> None:
        move(position.CALL, test)
        start_test(self, test)

    def stopTest(self: Any, test: Any) -> None:
        stop_test(self, test)
        move(position.BETWEEN, test)

    result_class.startTest, result_class.stopTest = startTest, stopTest


def pass_through_launcher() -> None:
    """Keep the agent on PYTHONPATH in the environments that this process builds."""
    import subprocess

    original = subprocess.Popen.__init__

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        if options.get("env") is not None and not boot.in_pytest:
            options["env"] = pythonpath.with_agent(options["env"])
        original(self, *args, **options)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]
