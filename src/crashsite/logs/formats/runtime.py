"""The dying messages of C, C++, Rust and GPU runtimes, with the stacks that some add."""

import re
from itertools import islice

from crashsite.diagnose import GPU_ERRORS
from crashsite.logs.formats.failures import failure_frames
from crashsite.logs.lines import LogLine, Window
from crashsite.logs.messages import message_at
from crashsite.logs.native_stacks import frame, read_stack
from crashsite.logs.quoted import is_quoted
from crashsite.logs.report import DeathReport, Reporter
from crashsite.logs.test_progress import place_of
from crashsite.model import Evidence, NativeFrame

_GPU = "|".join(GPU_ERRORS)
_GPU_ABORT = r"Memory access fault by GPU|Segmentation fault from GPU|aborting with error"
_REPORTED = (
    r"E |\w[\w.]*(?:Error|Exception)\b|FAILED |ERROR |.*\b(?:INFO|DEBUG|WARNING)\b|.*[a-z] $"
)


def read(window: Window, line: LogLine) -> DeathReport | None:
    words = message_at(window, line)
    if words is None or words.text.startswith("Fatal Python"):
        return None
    prefix = words.prefix
    if gpu := not words.final and re.search(_GPU, line.text):
        prefix = line.text[: gpu.start()]
    if is_quoted(window, line, "" if gpu and "thread: [" in line.text else prefix):
        return None
    # In a sentence or a log record, the words need a death after them to count.
    own_line = place_of(words.prefix.strip()) or not re.match(_REPORTED, words.prefix)
    fatal = words.final and bool(own_line)
    fatal = fatal or bool(re.search(_GPU_ABORT, words.text))
    evidence = Evidence(fatal=fatal, message=re.sub(r"^E +", "", words.text))
    end = words.end
    if words.text.startswith("thread '"):
        evidence.native_stack = _rust_stack(window, line, end)
    if gpu and re.match(r"(?:E +)?[\w.]+(?:Error|Exception): ", line.text):
        evidence.python_stack = failure_frames(window, line)
    if gpu and not words.prefix:
        prefix = prefix if place_of(prefix.strip()) else ""
    return DeathReport(Reporter.RUNTIME, evidence, line.start, end, prefix, always_report=bool(gpu))


def _rust_stack(window: Window, line: LogLine, end: int) -> list[NativeFrame]:
    for later in islice(window.after(line.end, line.writer), 12):
        if later.text == "stack backtrace:" and later.end <= end:
            lines = window.after(later.end, line.writer)
            return read_stack(lines, _rust_frame, later.end, stop="^thread |^note: ")[0]
    return []


def _rust_frame(text: str) -> NativeFrame | None:
    match = re.match(r"\d+: +(?:0x[0-9a-f]+ - )?(.+)", text)
    return frame(None, match[1]) if match else None
