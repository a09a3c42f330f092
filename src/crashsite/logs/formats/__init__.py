"""One reader for each format, imported when one of its markers is first seen."""

import importlib
from functools import cache

from crashsite.logs._sighting import Reader

FORMATS: dict[str, tuple[str, ...]] = {
    "own": ("-record/1 ", "gnature  "),
    "faulthandler": ("Fatal ", "fatal ", "Timeout ", "call first"),
    "timeouts": ("Timeout ", "maximum ", "timed out ", "nger than"),
    "sanitizer": ("Sanitizer",),
    "backtrace": ("*** ", "call first", "Abort", "gnal "),
    "gdb": ("gnal ", "#0  ", "dumped"),
    "lldb": ("stop reason",),
    "macos": ("Exception Type", "Crashed:"),
    "windows": ("Faulting ", "c0000", "C0000", "e06d7363"),
    "kernel": ("gfault at", "traps: ", "Killed", "oom-kill", "oom_kill"),
    "children": (
        *("rminat", "crashed w", "gnal ", "gnal:", "exited ", "xit code", "xit status"),
        *("died ", "urncode", "exitcode"),
    ),
    "runtime": (
        *("rminat", "Abort", "aborting", "Assertion ", "panicked", "Check failed", "(): "),
        *("corrupt", "*** ", "Fatal ", "fatal ", "OMP: Error", "CUDA error", "HIP error"),
        *("cudaError", "_ERROR_", "GPU node", "ion fault"),
    ),
    "status": (
        *("ion fault", "Abort", "Bus error", "Illegal ", "Floating p", "Killed", "dumped", "zsh: "),
        *("xit code", "xit status", "exitcode", "exited ", ": exit ", "xit value", "urn code"),
        *("urncode", "gnal ", "gnal:", " SIG", "-107374", "322122", "c0000", "C0000", "*** "),
    ),
    "failures": ("- Captured ", "ThreadExc"),
}
"""A line that holds a marker goes to that format's reader; the first reader that takes it wins.

With those of the environment there can be 64 distinct markers, of four bytes or more: past that,
the search runs at a fifth of its speed.
"""


@cache
def reader(name: str) -> Reader:
    read: Reader = importlib.import_module(f"{__name__}.{name}").read
    return read
