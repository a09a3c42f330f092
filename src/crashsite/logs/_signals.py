"""The many spellings of how a process ended."""

import re

from crashsite.model import Evidence

_NUMBERS = {
    4: "SIGILL",
    5: "SIGTRAP",
    6: "SIGABRT",
    8: "SIGFPE",
    9: "SIGKILL",
    11: "SIGSEGV",
    15: "SIGTERM",
}
"""The numbers that are the same on every system."""
BY_SYSTEM = {
    "7": {"linux": "SIGBUS", "bsd": "SIGEMT"},
    "10": {"linux": "SIGUSR1", "bsd": "SIGBUS"},
    "12": {"linux": "SIGUSR2", "bsd": "SIGSYS"},
    "31": {"linux": "SIGSYS", "bsd": "SIGUSR2"},
}
"""The others. macOS counts as BSD. A reader gives the number, and `name_signal` then names it."""
_NAMES = {*_NUMBERS.values(), "SIGBUS", "SIGSYS"}
_WORDS = {
    "segmentation fault": "SIGSEGV",
    "aborted": "SIGABRT",
    "abort trap": "SIGABRT",
    "abort": "SIGABRT",
    "iot instruction": "SIGABRT",
    "sigiot": "SIGABRT",
    "bus error": "SIGBUS",
    "illegal instruction": "SIGILL",
    "illegal hardware instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "floating-point exception": "SIGFPE",
    "trace/breakpoint trap": "SIGTRAP",
    "trace/bpt trap": "SIGTRAP",
    "trace trap": "SIGTRAP",
    "killed": "SIGKILL",
    "terminated": "SIGTERM",
}
DESCRIPTION = f"(?i:{'|'.join(_WORDS)})"
SIGNAL = rf"(?:\d{{1,2}}\b|SIG[A-Z]+|{DESCRIPTION}|SEGV|ABRT|BUS|ILL|FPE|KILL)"
CODE = r"(?:0x[0-9a-fA-F]{8}\b|-?\d{1,10}(?![\w/%]|\.\d))"


def signal_named(text: str) -> str | None:
    """The fatal signal with this number, name or description."""
    if text.isdecimal():
        return text if text in BY_SYSTEM else _NUMBERS.get(int(text))
    name = "SIG" + text.removeprefix("SIG")
    return name if name in _NAMES else _WORDS.get(text.lower())


def is_windows_fault(code: int) -> bool:
    return code >> 28 == 0xC or code in (0xE06D7363, 0x80000003, 0x40000015)


def from_signal(signal: str | None) -> Evidence:
    """SIGTERM is also how healthy processes are asked to stop."""
    return Evidence(signal=signal, fatal=signal not in (None, "SIGTERM"))


def from_status(text: str) -> Evidence:
    code = int(text, 16 if re.match("0[xX]", text) else 10)
    # 128+N from a shell, -N from Python, 256-N where that is passed on.
    for number in (code - 128, -code, 256 - code):
        # -12 and -31 are more often error numbers, as ENOMEM is.
        plausible = number == code - 128 or number not in (12, 31)
        if plausible and (signal := signal_named(str(number))):
            return from_signal(signal)
    code &= 0xFFFFFFFF
    return Evidence(exit_code=code, fatal=is_windows_fault(code))
