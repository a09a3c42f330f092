"""Watch the processes of a command, and take a snapshot of each one that dies.

`crashsite.stacks` turns it into evidence. Nothing heavy is imported until the command runs.
"""

import os
import sys

from crashsite.capture.loop import Loop
from crashsite.capture.process_tree import family, is_running, kill_family
from crashsite.capture.watcher import Instrument, Listener, Watcher


def can_guard() -> bool:
    """Whether this system has the page heap of `run --guard`."""
    is_forced = os.environ.get("CRASHSITE_PLATFORM") == "portable"
    return sys.platform == "linux" and os.uname().machine == "x86_64" and not is_forced


def open_watcher(
    loop: Loop, listener: Listener, *, trace: bool, dumps: str | None, qemu: list[str]
) -> Watcher:
    """The best watcher for this platform. `dumps` is a folder for Windows' minidumps."""
    if os.environ.get("CRASHSITE_PLATFORM") == "portable":
        return Watcher(loop, listener)
    if sys.platform == "linux":
        from crashsite.capture.linux import Tracer

        return Tracer(loop, listener, trace=trace, qemu=qemu)
    if sys.platform == "win32":
        from crashsite.capture.windows import Debugger

        return Debugger(loop, listener, trace=trace, dumps=dumps)
    return Watcher(loop, listener)
