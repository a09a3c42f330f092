"""faulthandler's dumps: signals, fatal errors, Windows exceptions and timeouts."""

import re
from itertools import islice

from crashsite.logs._dump import THREAD, read_dump
from crashsite.logs._frames import frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._placing import in_worker, phase_of, test_frame
from crashsite.logs._progress import REPORTING, place_of
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import is_windows_fault, signal_named
from crashsite.logs._words import SIGNAL_BANNERS
from crashsite.model import Evidence, NativeFrame, PythonFrame, ThreadStack

_BANNER = re.compile(r"Fatal Python error: |Windows fatal exception: |Timeout \(\d+:\d\d:[\d.]+\)!")
_WINDOWS = {
    "access violation": 0xC0000005,
    "stack overflow": 0xC00000FD,
    "page error": 0xC0000006,
    "int divide by zero": 0xC0000094,
    "integer overflow": 0xC0000095,
    "float divide by zero": 0xC000008E,
    "float overflow": 0xC0000091,
}
_USUALLY_HANDLED = (0xE06D7363, 0xC0000008, 0xC0000135, 0xC0000138, 0xC0000139, 0xC000007B)
_NEVER_HANDLED = (0xC0000374, 0xC0000409)
_C_FRAME = r'Binary file "(.*?)"(?:, at (\S*?)(?:[+-](0x[0-9a-f]+))?)? \['
_SUCCEEDED = (
    r"Finished: SUCCESS|Job succeeded|xit(?:ed with)? (?:code|status):? 0\b|^0$|Post job cleanup"
    r"|##\[section\]Finishing|^(?:##\[group\])?Run \S|=== (?:FAILURES|ERRORS|warnings summary) ==="
)
"""A CI service that goes on without an error has seen status 0."""
_FAILED = (
    r"xit code|exited with|: exit -?\d|Fatal Python error|load avg: |\+ Timeout|\bKilled\b"
    r"|Segmentation fault|[Cc]ancell?ed|timed out|maximum|longer than|Finished: "
)
_PARALLEL = 1 << 19


def read(window: Window, line: Line) -> Sighting | None:
    banner = _BANNER.search(line.text)
    if not banner:
        return _headless(window, line)
    lead, text = line.text[: banner.start()], line.text[banner.start() :]
    dump = read_dump(window.after(line.end, line.writer))
    evidence = _announced(text, followed=dump.end is not None)
    # A real dump can follow any output on its line, but a quoted one has no stack below it.
    glued = dump.end is not None and "\\n" not in text and not re.match(r"(?:E +)?[-+?] ", lead)
    if evidence is None or is_quoted(window, line, "" if glued else lead):
        return None
    evidence.python_stack = dump.current
    if evidence.stated_kind == "timeout":
        evidence.python_stack = test_thread(dump.threads)
    sighting = Sighting(Teller.PYTHON, evidence, line.start, dump.end or line.end, lead)
    # A helper thread's death belongs to the test that the main thread was running.
    sighting.test_stack = test_thread([dump.current, *dump.threads])
    if sighting.test_stack and sighting.test_stack is not evidence.python_stack:
        evidence.other_threads = [ThreadStack(sighting.test_stack)]
    for state in islice(window.after(line.end, line.writer), 1):
        if "Python runtime state: finaliz" in state.text:
            evidence.phase = "exit"
    _add_c_stack(window, line, sighting)
    if evidence.stated_kind or evidence.exit_code not in (None, *_NEVER_HANDLED):
        sighting.outlived = _outlived(window, sighting)
        evidence.fatal = evidence.fatal and not sighting.outlived
    return sighting


def _announced(text: str, *, followed: bool) -> Evidence | None:
    if timer := re.match(r"Timeout \((\d{1,6}):(\d\d):(\d\d(?:\.\d+)?)\)!$", text):
        seconds = int(timer[1]) * 3600 + int(timer[2]) * 60 + float(timer[3])
        return Evidence(stated_kind="timeout", timeout=seconds)
    # Two threads that die at once double the banner.
    said = _BANNER.sub("", text)
    if text.startswith("Windows"):
        named = re.match(rf"(?:({'|'.join(_WINDOWS)})|code (0x[0-9a-fA-F]{{1,8}}))(.*)", said)
        if not named or not (followed or named[3] in ("", named[1], f"code {named[2]}")):
            return None
        code = _WINDOWS[named[1]] if named[1] else int(named[2], 16)
        return Evidence(
            exit_code=code, fatal=is_windows_fault(code) and code not in _USUALLY_HANDLED
        )
    if signal := re.match(rf"({SIGNAL_BANNERS})+", said):
        whole = followed or signal.end() == len(said)
        return Evidence(signal=signal_named(signal[1])) if whole else None
    if text.startswith("Fatal") and (followed or re.match(r"\w[^\"\]]*$", said)):
        garbled = not said or len(said) < len(text) - len("Fatal Python error: ")
        return Evidence() if garbled else Evidence(signal="SIGABRT", message=text)
    return None


def test_thread(threads: list[list[PythonFrame]]) -> list[PythonFrame]:
    """The thread that runs the test, or else the main one."""
    testing = (stack for stack in threads if phase_of(stack) or test_frame(stack))
    return next(testing, threads[-1] if threads else [])


def _add_c_stack(window: Window, line: Line, sighting: Sighting) -> None:
    for header in islice(window.after(sighting.end, line.writer), 2):
        if "C stack trace" in header.text:
            frames, sighting.end = read_stack(
                window.after(header.end, line.writer), _c_frame, header.end
            )
            sighting.evidence.native_stack = interrupted(frames, from_handler=True)


def _c_frame(text: str) -> NativeFrame | None:
    if match := re.search(_C_FRAME, text):
        return frame(match[1], match[2], int(match[3], 16) if match[3] else None, exported=True)
    return None


def _outlived(window: Window, sighting: Sighting) -> bool:
    """Windows exceptions and timeouts are dumped before it is known whether they are fatal."""
    end, stack = sighting.end, sighting.test_stack
    if in_worker(stack):
        test = test_frame(stack)
        down = window.find("node down", end, end + _PARALLEL)
        if down is None:
            return window.find(" passed", end, end + _PARALLEL) is not None
        named = window.find("crashed while running", end, end + _PARALLEL)
        return bool(test and named and not window.find(f"::{test.function}", down, end + _PARALLEL))
    steps = 0
    for line in islice(window.after(end), 600):
        text, *banner = _BANNER.split(line.text, maxsplit=1)
        if re.search(_SUCCEEDED, text):
            return True
        place = place_of(text.strip())
        if place and place.state == "ended":
            return True
        # The line that was open at the death can come late, so one step proves nothing yet.
        if re.search(_FAILED, line.text):
            return steps + bool(place) > 1
        if place and place.state in REPORTING:
            return steps > 0
        if place and place.state not in ("collecting", "outside"):
            steps += bool(steps) or place.state != "running" or not (place.test or place.file)
        if steps > 1 or (banner and steps):
            return True
    return steps > 0


def _headless(window: Window, line: Line) -> Sighting | None:
    """A dump that was pasted without its banner. Signal handlers print the same for the living."""
    if not THREAD.match(line.text) or not line.text.startswith("Current"):
        return None
    dump = read_dump(window.after(line.start, line.writer))
    if not dump.current or dump.end is None or is_quoted(window, line, ""):
        return None
    closing = (x.text for x in islice(window.after(dump.end, line.writer), 1))
    fatal = any("Extension modules:" in text or "C stack trace" in text for text in closing)
    evidence = Evidence(fatal=fatal, python_stack=dump.current)
    sighting = Sighting(Teller.PYTHON, evidence, line.start, dump.end)
    _add_c_stack(window, line, sighting)
    return sighting
