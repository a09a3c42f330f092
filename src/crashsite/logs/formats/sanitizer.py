"""Reports of AddressSanitizer and its relatives. Only the first stack is the fault."""

import re
from itertools import islice

from crashsite.logs._frames import frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.model import Evidence, NativeFrame

_HEADER = r"(?:==(\d{1,9})== ?)?(ERROR|WARNING): (?!Leak)(\w+Sanitizer):? \w.*"
_MODULE = r" *\(([^()]+?)(?::(?:arm|x86)\w+)?\+(0x[0-9a-f]+)\)$"
_SOURCE = r" +(?:<null>|(\S+?):(\d{1,9})(?::\d+)?|(\S*[\\/]\S*|\S+\.\w{1,3}))$"
_HISTORY = r"freed by|allocated by|is located|Previous |created by|SUMMARY|Fatal Python"


def read(window: Window, line: Line) -> Sighting | None:
    header = re.search(_HEADER, line.text)
    if not header or is_quoted(window, line, lead := line.text[: header.start()]):
        return None
    lines = window.after(line.end, line.writer)
    frames, end = read_stack(lines, _frame, line.end, patience=8, stop=_HISTORY)
    # faulthandler raises the signal again, and a sent signal has no address.
    raised = any(re.search(r"pthread_kill|raise$", found.function or "") for found in frames[:2])
    evidence = Evidence(
        fatal=header[2] == "ERROR" or header[3] == "MemorySanitizer",
        message=header[0],
        native_stack=interrupted(frames),
        pid=int(header[1]) if header[1] else None,
    )
    address = re.search(r"SEGV on unknown address (0x[0-9a-f]{1,16}) ", header[0])
    if address and not raised:
        evidence.fault_address = int(address[1], 16)
    for later in islice(window.after(end, line.writer), 1000):
        if later.text.startswith("SUMMARY: "):
            end = later.end
        if re.search(r"SUMMARY: |Fatal Python|Sanitizer: |exit code", later.text):
            break
    return Sighting(Teller.HANDLER, evidence, line.start, end, lead.rstrip("= "))


def _frame(text: str) -> NativeFrame | None:
    if not (match := re.match(r"#\d+ +(?:0x[0-9a-f]+ *)?(?:in )?(.*)", text)):
        return None
    rest = re.sub(r" \(BuildId: \w+\)$", "", match[1])
    module = offset = file = number = None
    if where := re.search(_MODULE, rest):
        module, offset, rest = where[1], int(where[2], 16), rest[: where.start()]
    if source := re.search(_SOURCE, rest):
        file, number, rest = source[1] or source[3], source[2], rest[: source.start()]
    if inside := re.search(r"\+(0x[0-9a-f]+)$", rest):
        return frame(module, rest[: inside.start()], int(inside[1], 16), file=file, line=number)
    named = rest and rest != "<null>"
    return frame(module, rest, None if named else offset, file=file, line=number)
