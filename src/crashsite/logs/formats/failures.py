"""pytest's reports of failures that hide an exception of another thread or process."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

from crashsite.logs._lines import Line, Window
from crashsite.logs._progress import CAPTURED, FAILURE_HEADER, NODE_ID, failure_before
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._traceback import hidden_in, is_exception, tracebacks

_LONGEST_REPORT = 3000


def read(window: Window, line: Line) -> Sighting | None:
    if CAPTURED.match(line.text):
        return _captured(window, line)
    if "PytestUnhandledThreadExceptionWarning: " in line.text:
        return _warned(window, line)
    return None


def _captured(window: Window, line: Line) -> Sighting | None:
    if window.find("Traceback (most", line.end, line.end + 65536) is None:
        return None
    start, header = failure_before(window, line.start)
    if not header or not (failure := _exception(window, start)):
        return None
    if not (evidence := hidden_in(failure, _section(window, line.end))):
        return None
    return Sighting(Teller.FAILURE, evidence, line.start, line.end, noteworthy=True)


def _warned(window: Window, line: Line) -> Sighting | None:
    """pytest takes the exceptions of threads out of the output, and lists them as warnings."""
    node = re.fullmatch(NODE_ID, next(window.before(line.start), line).text)
    name = node[0].partition("::")[2].replace("::", ".") if node else ""
    at = window.find(f"_ {name} _", 0, line.start, last=True)
    if not node or at is None or not (failure := _exception(window, window.line(at).end)):
        return None
    lines = takewhile(lambda x: not re.match(NODE_ID, x.text), _section(window, line.start))
    if not (evidence := hidden_in(failure, lines)):
        return None
    evidence.test, evidence.phase = node[0], "call"
    return Sighting(Teller.FAILURE, evidence, line.start, line.end, noteworthy=True)


def _section(window: Window, start: int) -> Iterator[Line]:
    for line in islice(window.after(start), _LONGEST_REPORT):
        text = line.text
        if CAPTURED.match(text) or FAILURE_HEADER.match(text) or re.match(r"=+ [\w ]+ =+$", text):
            return
        yield line


def _exception(window: Window, start: int) -> str | None:
    """The last exception in the failure report that begins at `start`."""
    lines = list(_section(window, start))
    blocks: list[list[str]] = []
    for previous, line in zip([None, *lines], lines, strict=False):
        if re.match(r"E(?:\s|$)", line.text):
            if not (previous and re.match(r"E(?:\s|$)", previous.text)):
                blocks.append([])
            blocks[-1].append(line.text[1:].strip())
    if blocks:
        return " ".join(blocks[-1])
    printed = [found.exception for found in tracebacks(lines)]
    return (
        printed[-1] if printed else next((x.text for x in lines[-1:] if is_exception(x.text)), None)
    )
