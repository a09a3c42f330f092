"""The signal handlers of the GNU and Intel Fortran runtimes."""

import re

from crashsite.logs._frames import frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import from_signal, signal_named
from crashsite.model import NativeFrame

_GNU = r"Program received signal (SIG[A-Z]+): "
_INTEL = r"forrtl: severe \(\d+\): (SIG[A-Z]+), "


def read(window: Window, line: Line) -> Sighting | None:
    header = re.search(_GNU, line.text) or re.search(_INTEL, line.text)
    if not header or is_quoted(window, line, lead := line.text[: header.start()]):
        return None
    evidence = from_signal(signal_named(header[1]))
    parse = _gnu if header.re.pattern == _GNU else _intel
    frames, end = read_stack(window.after(line.end, line.writer), parse, line.end)
    evidence.native_stack = interrupted(frames, from_handler=True)
    return Sighting(Teller.HANDLER, evidence, line.start, end, lead)


def _gnu(text: str) -> NativeFrame | None:
    match = re.match(r"#\d+ +0x[0-9a-fA-F]+(?: in (.+?))?(?: at \S+)?$", text)
    return frame(None, match[1]) if match else None


def _intel(text: str) -> NativeFrame | None:
    match = re.match(r"(\S+) +[0-9A-F]{16} +(\S+) +(?:(\d{1,9})|Unknown) +(\S+)$", text)
    if not match:
        return None
    name = None if match[2] == "Unknown" else match[2]
    module = re.sub(r"\.s$", ".so", match[1])  # Its column cuts a long name short.
    return frame(module, name, file=match[4] if match[3] else None, line=match[3])
