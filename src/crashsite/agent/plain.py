"""Programs other than pytest: unittest, and launchers that clean the environment."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import boot, link, position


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
    folder = os.path.join(link.settings["workspace"], "boot")

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        if options.get("env") is not None:
            path = options["env"].get("PYTHONPATH")
            if folder not in (path or ""):
                path = os.pathsep.join(filter(None, [folder, path]))
                options["env"] = {**options["env"], "PYTHONPATH": path}
        original(self, *args, **options)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]
