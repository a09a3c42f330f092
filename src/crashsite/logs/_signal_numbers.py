"""Name a signal whose number differs between systems, from what the log shows of its system."""

import re

from crashsite.logs._lines import Line, Window
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import BY_SYSTEM
from crashsite.model import Environment

_SPELLED = {
    "SIGBUS": r"(?i:bus error)|\b(?:SIG)?BUS\b",
    "SIGSYS": r"(?i:bad system call)|\b(?:SIG)?SYS\b",
    "SIGUSR1": r"(?i:user defined signal 1)|USR1\b",
    "SIGUSR2": r"(?i:user defined signal 2)|USR2\b",
}
_PLATFORMS = {"linux": "linux", "bsd": "darwin|macos|bsd"}
_TRACES = {
    "linux": ("/home/runner/", "-linux-gnu", "manylinux", "ubuntu-", ".so.6", "docker", "srun: "),
    "bsd": ("/Users/", "/opt/homebrew/", ".dylib", "-darwin", "macosx_", "macos-", "macOS"),
}
_NEAR = 1 << 16
_HANDLED = r"(?i)\b(?:received|caught|got)\b"


def name_signal(
    sighting: Sighting, line: Line, window: Window, environment: Environment | None
) -> list[str]:
    """Put a name in place of the number. Where there is none, return a note that says so."""
    evidence = sighting.evidence
    if not (names := BY_SYSTEM.get(number := evidence.signal or "")):
        return []
    told = line.text + window.raw(line.end, min(sighting.end, line.end + 512)).decode("latin-1")
    spelled = (name for name in names.values() if re.search(_SPELLED.get(name, name), told))
    name = next(spelled, None) or names.get(_system(window, line, environment) or "")
    if number == "7":  # Hardly anything raises SIGEMT, and it is a fault too.
        name = name or "SIGBUS"
    evidence.signal = name
    if name:
        # Schedulers send these to warn a job, which then says so and goes on.
        if name.startswith("SIGUSR") and re.search(_HANDLED, line.text):
            evidence.fatal = False
        return []
    evidence.exit_code = 128 + int(number)
    evidence.fatal = evidence.fatal and sighting.teller not in (Teller.WRAPPER, Teller.SHELL)
    return [
        f"Signal {number} (status {evidence.exit_code}) is {names['linux']} on Linux and "
        f"{names['bsd']} on macOS. The log does not show which system it is from."
    ]


def _system(window: Window, line: Line, environment: Environment | None) -> str | None:
    """By the last header of pytest, the log's environment, or else paths of only one system."""
    platform = (environment and environment.platform) or ""
    start, end = line.start - _NEAR, line.end + _NEAR
    if (at := window.find(" -- Python ", start, line.start, last=True)) is not None:
        platform = window.line(at).text.partition(" -- ")[0]
    if platform:
        found = [name for name, words in _PLATFORMS.items() if re.search(words, platform.lower())]
    else:
        found = [
            name
            for name, traces in _TRACES.items()
            if any(window.find(trace, start, end) is not None for trace in traces)
        ]
    return found[0] if len(found) == 1 else None
