"""The pytest plugin through which `four_ways` makes one test fail or crash.

It is steered by variables, so the suite's files are the same in each run. It keeps no state, and
runs on each Python and pytest that crashsite supports.
"""

import ctypes
import os
import threading

FAULT = os.environ.get("PLANTED_FAULT")
TEST = os.environ.get("PLANTED_TEST")


def fault():
    """Fail, crash or do nothing, as this run was asked to."""
    if FAULT == "crash":
        ctypes.string_at(0)
    if FAULT == "fail":
        raise AssertionError("the planted failure")


if FAULT and TEST:

    def pytest_itemcollected(item):
        if item.nodeid == TEST:
            item.runtest = fault


if os.environ.get("PLANTED_THREAD"):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
