"""valgrind's report of a fatal signal. The errors that it lists before end no process."""

import re

from crashsite.logs._frames import frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import from_signal, signal_named
from crashsite.model import NativeFrame

_HEADER = r"==\d+== Process terminating with default action of signal \d+ \((SIG\w+)\)"
_FRAME = r"==\d+== +(?:at|by) 0x[0-9A-F]+: (.*?)(?: \((?:in (.*)|([^\s():]+):(\d{1,9}))\))?$"


def read(window: Window, line: Line) -> Sighting | None:
    header = re.search(_HEADER, line.text)
    if not header or not (evidence := from_signal(signal_named(header[1]))).fatal:
        return None
    frames, end = read_stack(window.after(line.end), _frame, line.end, stop="HEAP SUMMARY")
    evidence.native_stack = interrupted(frames)
    return Sighting(Teller.OBSERVER, evidence, line.start, end, line.text[: header.start()])


def _frame(text: str) -> NativeFrame | None:
    match = re.match(_FRAME, text)
    return frame(match[2], match[1], file=match[3], line=match[4]) if match else None
