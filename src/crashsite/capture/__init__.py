"""Watch the processes of a command, and take a snapshot of each one that dies.

`crashsite.stacks` turns it into evidence. Nothing heavy is imported until the command runs.
"""

import os
import sys
from typing import Literal

from crashsite.capture.loop import Loop
from crashsite.capture.process_tree import family, is_running, kill_family
from crashsite.capture.watcher import Instrument, Listener, Watcher


def can_guard() -> bool:
    """Whether this system has the page heap of `run --guard`."""
    if os.environ.get("CRASHSITE_PLATFORM") == "portable":
        return False
    if sys.platform == "win32":
        return "AMD64" in sys.version
    return sys.platform == "linux" and os.uname().machine == "x86_64"


def can_audit_references() -> bool:
    return can_guard() and sys.platform == "linux"


def open_guard(
    watcher: Watcher,
    names: list[str],
    placement: Literal["end", "start"] = "end",
    exact_size: int | None = None,
) -> Instrument:
    from crashsite.capture.guard.instrument import Guard

    if sys.platform == "win32":
        from crashsite.capture.windows import Debugger
        from crashsite.capture.windows.guard import GuardedWindowsProcess

        assert isinstance(watcher, Debugger)
        return Guard(
            lambda pid, *rest: GuardedWindowsProcess(watcher.processes[pid], *rest),
            names,
            placement,
            exact_size,
        )
    from crashsite.capture.linux.guard import GuardedLinuxProcess

    return Guard(GuardedLinuxProcess, names, placement, exact_size)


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
