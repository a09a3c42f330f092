"""The stacks that faulthandler prints."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from crashsite.logs._lines import Line, Window
from crashsite.model import PythonFrame

THREAD = re.compile(
    r"(?:(Current thread|Thread) 0x[0-9a-fA-F]+(?: \[.*\])?|(Stack)) \(most recent call first\)"
)
_FRAME = re.compile(r'File "([^"]*)", line ([0-9]{1,9}|\?\?\?|-1) in (<[^>]*>|[^\s"]+)')
_FILLER = (
    r"Garbage-collecting|<no Python frame>|<Cannot show all|<tstate is freed>|<invalid frame>"
    r"|<freed thread state>|\.\.\.$|Python runtime state:|File "
)
_STRAY_LINES = 6
"""How many lines in a row another writer can put into a dump."""
_ENDS = re.compile(
    r"Extension modules:|C stack trace|Fatal Python error|Windows fatal|Timeout \(|\+ Timeout \+"
    r"|Traceback \(|\.py::|PASSED|FAILED|node down|^[=_-]{3}|core dumped|exit code"
)


class Dump(NamedTuple):
    current: list[PythonFrame]
    threads: list[list[PythonFrame]]
    """All of them, the current one included; the main thread is the last."""
    end: int | None
    """None if there was no stack."""


def read_dump(lines: Iterable[Line]) -> Dump:
    current: list[PythonFrame] | None = None
    threads: list[list[PythonFrame]] = []
    end, stray, mixed = None, 0, False
    for line in lines:
        if line.text.count("File ") > 1 or line.text.count('", line ') > 1:
            mixed = True  # Two processes write at once: no later frame can be believed.
        elif frame := _FRAME.search(line.text):
            if threads and not mixed:
                number = int(frame[2]) if frame[2].isdigit() else None
                threads[-1].append(PythonFrame(frame[1], number, frame[3]))
        elif header := THREAD.search(line.text):
            threads.append([])
            if header[1] != "Thread" and current is None:
                current = threads[-1]
        elif line.text == "E":  # a blank line, as pytest quotes it
            continue
        elif not re.match(_FILLER, line.text):
            stray += 1
            if stray > _STRAY_LINES or _ENDS.search(line.text):
                break
            continue
        if threads:
            end, stray = line.end, 0
    return Dump(current or [], threads, end)


def last_dump(text: str) -> Dump:
    banner = max(text.rfind("Fatal Python error: "), text.rfind("Windows fatal exception: "))
    dump = text[banner:].partition("\n")[2] if banner >= 0 else text
    return read_dump(Window.of(dump).after(0))
