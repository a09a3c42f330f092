"""Stacks that libraries print themselves: absl, glog, Ray, Open MPI, UCX, glibc and c10."""

import re

from crashsite.logs._frames import frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import from_signal, signal_named
from crashsite.model import Evidence, NativeFrame

_HEX = "0x[0-9a-f]+"
_STOP = r"Fatal Python|End of error|\*\*\* SIG|Process received|terminate called|Exception raised"


def read(window: Window, line: Line) -> Sighting | None:
    text, lines = line.text, window.after(line.end, line.writer)
    if header := re.search(r"\*\*\* (SIG[A-Z]+) (?:\(@\w+\) )?received (?:at|by) ", text):
        evidence = from_signal(signal_named(header[1]))
        evidence.native_stack, end = read_stack(lines, _absl, line.end, stop=_STOP)
    elif header := re.search(r"\*\*\* Check failure stack trace: \*\*\*$", text):
        evidence = Evidence(signal="SIGABRT")
        evidence.native_stack, end = read_stack(lines, _absl, line.end, stop=_STOP)
    elif header := re.search(r"\*\*\* Process received signal \*\*\*|Caught signal (\d+) \(", text):
        evidence, end = _mpi(window, line, header[1])
    elif header := re.search(r"Exception raised from .* \(most recent call first\):$", text):
        # Each c10 error holds one, whether or not it is caught.
        evidence = Evidence(fatal=False)
        evidence.native_stack, end = read_stack(lines, _c10, line.end, patience=1, stop=_STOP)
    elif header := re.search(r"Unhandled exception caught in c10/util/AbortHandler\.h$", text):
        evidence = Evidence(message=header[0])
        evidence.native_stack, end = read_stack(lines, _c10_windows, line.end, stop=_STOP)
    else:
        return None
    if is_quoted(window, line, lead := text[: header.start()]):
        return None
    return Sighting(Teller.HANDLER, evidence, line.start, end, lead)


def _mpi(window: Window, line: Line, number: str | None) -> tuple[Evidence, int]:
    evidence = Evidence(signal=signal_named(number or ""))
    for later, _ in zip(window.after(line.end, line.writer), range(8), strict=False):
        if signal := re.search(r"Signal: .*\((\d{1,2})\)", later.text):
            evidence.signal = evidence.signal or signal_named(signal[1])
        elif code := re.search(r"Signal code: .*\((-?\d+)\)", later.text):
            if code[1].startswith(("-", "0")):  # Raised again by a handler: the address is junk.
                break
        elif address := re.search(
            r"Failing at address: (?:\(nil\)|(0x[0-9a-f]{1,16}))", later.text
        ):
            evidence.fault_address = int(address[1] or "0", 16)
    lines = window.after(line.end, line.writer)
    frames, end = read_stack(lines, _glibc, line.end, patience=8, stop=_STOP)
    # Each handler that raised the signal again left a trampoline of its own.
    evidence.native_stack = interrupted(frames, from_handler=True)
    return evidence, end


def _absl(text: str) -> NativeFrame | None:
    match = re.search(rf"@ +{_HEX}(?: +(?:\d+|\(unknown\))(?= ))? +(.*)", text)
    return frame(None, match[1]) if match else None


def _glibc(text: str) -> NativeFrame | None:
    if match := re.search(rf"([^\s(\]]+)\(([^\s+]*)(?:\+({_HEX}))?\) ?(?:\[{_HEX}\])?$", text):
        return frame(match[1], match[2], int(match[3], 16) if match[3] else None, exported=True)
    if match := re.search(rf"\d+ +(\S+) +{_HEX} (.*) \+ (\d+)$", text):  # macOS
        return frame(match[1], match[2], int(match[3]), exported=True)
    if match := re.match(rf"\d+ +{_HEX} (.*?) +(\S+):(\d{{1,9}})$", text):  # UCX with libbfd
        return frame(None, match[1], file=match[2], line=match[3])
    match = re.search(rf"([^\s\]]*) ?\[{_HEX}\]$", text)
    return frame(match[1], None) if match else None


def _c10(text: str) -> NativeFrame | None:
    if match := re.search(rf"frame #\d+: (.*) \+ ({_HEX}|\d+) \({_HEX} in (.*)\)$", text):
        offset = int(match[2], 16 if match[2].startswith("0x") else 10)
        return frame(match[3], match[1], offset, exported=True)
    return _c10_windows(text)


def _c10_windows(text: str) -> NativeFrame | None:
    """The address, then that of the nearest symbol, without a space."""
    match = re.search(
        r"([0-9A-F]{16})(?:([0-9A-F]{16})| <[^>]*>) ([^\s!]+)!(.*?) \[(.*) @ (.*)\]$", text
    )
    if not match:
        return None
    offset = int(match[1], 16) - int(match[2], 16) if match[2] else None
    if re.fullmatch(r"[0-9]{1,9}", match[6]):
        return frame(match[3], match[4], offset, file=match[5], line=match[6])
    return frame(match[3], match[4], offset, exported=True)
