"""A live process in, evidence out. Nothing heavy is imported before a process dies."""

import os
import sys

from crashsite.capture._loop import Loop
from crashsite.capture._watcher import Listener, Watcher

__all__ = ["Listener", "Loop", "Watcher", "open_watcher"]


def open_watcher(loop: Loop, listener: Listener, *, trace: bool) -> Watcher:
    """The best watcher for this platform."""
    if os.environ.get("CRASHSITE_PLATFORM") == "portable":
        return Watcher(loop, listener)
    if sys.platform == "linux":
        from crashsite.capture.linux import Tracer

        return Tracer(loop, listener, trace=trace)
    return Watcher(loop, listener)
