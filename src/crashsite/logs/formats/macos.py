"""Crash reports of macOS, as text and as the JSON of an .ips file."""

import re
from itertools import islice
from typing import Any

import msgspec

from crashsite.logs._frames import MOST_FRAMES, frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import signal_named
from crashsite.logs._words import last_words
from crashsite.model import Evidence, NativeFrame

EXCEPTIONS = {
    "EXC_BAD_ACCESS": "SIGSEGV",
    "EXC_BAD_INSTRUCTION": "SIGILL",
    "EXC_ARITHMETIC": "SIGFPE",
    "EXC_BREAKPOINT": "SIGTRAP",
}
_CRASHED = r"Thread \d+ Crashed:"


def read(window: Window, line: Line) -> Sighting | None:
    header = re.match(r"Exception Type:\s+(EXC_\w+)(?: \((SIG[A-Z]+))?", line.text)
    if not (header or re.match(_CRASHED, line.text)) or is_quoted(window, line, ""):
        return None
    evidence, end = Evidence(), line.end
    notes: list[str] = []
    if header:
        evidence.signal = signal_named(header[2] or "") or EXCEPTIONS.get(header[1])
    for later in islice(window.after(line.start), 5000):
        if re.match(_CRASHED, later.text):
            frames, end = read_stack(window.after(later.end), _frame, later.end, stop="^Thread ")
            evidence.native_stack = interrupted(frames)
            break
        if later.start > line.start and later.text.startswith("Exception Type:"):
            break
        if address := re.search(r"KERN_INVALID_ADDRESS at (0x[0-9a-f]{1,16})\b", later.text):
            evidence.fault_address = int(address[1], 16)
        elif len(notes) < 40 and not later.text[0].isdigit():
            notes.append(re.sub(r"^terminating ", "libc++abi: terminating ", later.text))
    evidence.message = last_words("\n".join(notes))
    if re.search(r"stack size exceeded", "\n".join(notes)):
        evidence.stated_kind = "stack-overflow"
    return Sighting(Teller.OBSERVER, evidence, line.start, end)


def _frame(text: str) -> NativeFrame | None:
    match = re.match(
        r"\d+\s+(\S.*?)\s+(?:0x[0-9a-f]+|0{8,}) (.*?)(?: \+ (\d{1,12}))?"
        r"(?: \((\S+):(\d{1,9})\))?(?: \[inlined\])?$",
        text,
    )
    if not match:
        return None
    module = None if match[1] == "???" else match[1]
    return frame(
        module, match[2], int(match[3]) if match[3] else None, file=match[4], line=match[5]
    )


def from_ips(data: bytes) -> Evidence | None:
    """An .ips file is one line of JSON about the report, and then the report."""
    try:
        report: Any = msgspec.json.decode(data.partition(b"\n")[2])
        images = [image.get("name") for image in report["usedImages"]]
        frames = [
            frame(
                images[entry["imageIndex"]],
                entry.get("symbol"),
                int(entry.get("symbolLocation", entry["imageOffset"])),
            )
            for entry in report["threads"][report["faultingThread"]]["frames"][:MOST_FRAMES]
        ]
        signal = signal_named(report["exception"]["signal"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return Evidence(signal=signal, native_stack=interrupted(frames))
