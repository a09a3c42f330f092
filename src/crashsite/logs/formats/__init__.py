"""One reader for each format, imported when one of its markers is first seen."""

import importlib
from functools import cache

from crashsite.logs._sighting import Reader

FORMATS: dict[str, tuple[str, ...]] = {
    "own": ("-record/1 ", "ause      "),
    "faulthandler": ("Fatal ", "fatal ", "Timeout ", "ll first)"),
    "timeouts": ("Timeout ", "ximum ", "med out ", "k longer than"),
    "sanitizer": ("Sanitizer",),
    "backtrace": ("*** ", "ll first)", "Abort", "gnal"),
    "valgrind": ("rminat",),
    "fortran": ("gnal", " SIG"),
    "jvm": (" SIG", "c0000"),
    "gdb": ("gnal", "#0  ", "dumped"),
    "lldb": ("p reason = ",),
    "macos": ("n Type:", "Crashed:"),
    "windows": ("Faulting ", "c0000", "C0000", "e06d7363"),
    "kernel": ("gfault at", "traps: ", "Killed", "oom-kill", "oom_kill"),
    "children": (
        *("rminat", "crashed w", "gnal", "xited ", "xit ", "died ", "urncode", "xitcode"),
        *("us error", " SIG"),
    ),
    "runtime": (
        *("rminat", "Abort", "aborting", "Assertion ", "panicked", "k failed", "(): ", "orrupt"),
        *("*** ", "Fatal ", "fatal ", "OMP: Error", "CUDA error", "HIP error", "cudaError"),
        *("_ERROR_", "GPU node", "n fault", "ookup error", "ure virtual", "shing instead"),
    ),
    "status": (
        *("n fault", "Abort", "us error", "llegal ", "g point e", "Trace/", "Killed", "dumped"),
        *("zsh: ", "xit ", "xitcode", "xited ", "h code ", "rn code", "urncode", "gnal", " SIG"),
        *("-107374", "322122", "c0000", "C0000", "*** ", "abort  ", "killed  ", "**Exc"),
        "n Fault",
    ),
    "failures": ("- Captured ", "ThreadExc", " _feed", " _bootstrap"),
}
"""A line that holds a marker goes to that format's reader; the first reader that takes it wins.

A marker has four bytes or more. The search is fastest if its first four are rare.
"""

_STATUS = r"[\s:='\"(]*(?:-|0x|[1-9])"
FOLLOWED_BY = {
    "Fatal ": "Python|glibc",
    "fatal ": "exception|runtime",
    "Timeout ": r"[(+>]",
    "ximum ": "execution|time",
    "med out ": r"after|\(after",
    "*** ": r"SIG|Check|Process|error|stack|buffer|Term|Break|\[",
    "gnal": r"s\.SIG|:? (?:\d|SIG|number|\*|(?i:Seg|Bus|Abo|Ill|Flo|Kil|Tra))",
    "k failed": ":",
    "llegal ": "inst|hard",
    "Abort": "ed|Handler| trap| was",
    "dumped": r"\)| core|, status",
    "rminat": r"e called|ing |ed (?:with|by|abr|due)|edWorker|ed(?! *\w)",
    "xit ": rf"(?:[Cc]ode|[Ss]tatus|value)(?: of| was| is)?{_STATUS}|-\d|codes of|\d+ \(",
    "xited ": "with|on sig|unexp|prem|due",
    "xitcode": rf"{_STATUS}|[\r\n\x1b]",
    "urncode": rf"{_STATUS}|[\r\n\x1b]",
    "h code ": _STATUS,
    "rn code": _STATUS,
    "died ": "with|or was|from|due",
    "(): ": "inv|dou|cor|un|mem|mis|sma|lar|too|chu",
    "orrupt": r"ion \(|ed (?:dou|size)|ion d",
    "_ERROR_": "ILL|ASS|MIS|LAU|HAR|INVALID_PC|ECC|MEM|EXC|DEVICE_LOST",
    " SIG": "SEGV|ABRT|BUS|ILL|FPE|KILL|IOT|TRAP",
    "c0000": r"[0-9a-fA-F]{3}\b",
    "C0000": r"[0-9a-fA-F]{3}\b",
    "322122": r"\d{4}\b",
}
"""For markers that ordinary text holds too: what must come next, for the line to be read at all."""


@cache
def reader(name: str) -> Reader:
    read: Reader = importlib.import_module(f"{__name__}.{name}").read
    return read
