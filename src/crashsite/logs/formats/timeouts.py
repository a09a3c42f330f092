"""pytest-timeout's stacks and failures, and the time limits of CI services."""

import re
from itertools import islice

from crashsite.logs.formats.failures import failure_frames
from crashsite.logs.formats.faulthandler import test_thread
from crashsite.logs.lines import LogLine, Window
from crashsite.logs.python_stacks import FRAME
from crashsite.logs.quoted import is_quoted
from crashsite.logs.report import DeathReport, Reporter
from crashsite.logs.test_progress import place_of
from crashsite.model import Evidence, PythonFrame

_RULE = r"\+{3,} Timeout \+{3,}$"
_FAILED = r"(?:E +)?Failed: Timeout \(?>(\d+(?:\.\d+)?)s"
_JOB = (
    r"(?:Error: )?The (?:job|action) .*(?:exceeded the maximum (?:execution )?time|has timed out"
    r"|ran longer than the maximum time)|ERROR: Job failed: execution took longer than"
    r"|Build timed out \(after|Too long with no output \(exceeded"
)


def read(window: Window, line: LogLine) -> DeathReport | None:
    if rule := re.search(_RULE, line.text):
        return _stacks(window, line, line.text[: rule.start()])
    if (failed := re.match(_FAILED, line.text)) and not is_quoted(window, line, ""):
        # The signal method only fails the test.
        evidence = Evidence(fatal=False, stated_kind="timeout", timeout=float(failed[1]))
        evidence.python_stack = failure_frames(window, line)
        return DeathReport(Reporter.FAILURE, evidence, line.start, line.end, always_report=True)
    if re.match(_JOB, line.text) and not is_quoted(window, line, ""):
        evidence = Evidence(stated_kind="timeout", message=line.text)
        return DeathReport(Reporter.WRAPPER, evidence, line.start, line.end)
    return None


def _stacks(window: Window, line: LogLine, prefix: str) -> DeathReport | None:
    threads: list[list[PythonFrame]] = []
    main: list[PythonFrame] = []
    end = line.end
    for later in islice(window.after(end, line.writer), 10000):
        if re.search(_RULE, later.text):
            end = later.end
            break
        if re.match(r"~+ Stack of ", later.text):
            threads.append([])
            main = threads[-1] if " MainThread " in later.text else main
        elif threads and (frame := FRAME.search(later.text)):
            threads[-1].append(PythonFrame(frame[1], int(frame[2]), frame[3]))
            end = later.end
        elif threads and re.match(r"={3}|Error: Process|Process completed", later.text):
            break
    if not threads or is_quoted(window, line, ""):
        return None
    stack = test_thread([frames[::-1] for frames in [*threads, main] if frames])
    # The signal method prints the other threads only, and the test run goes on.
    after = next(window.after(end), None)
    place = after and place_of(after.text)
    if not main and place and place.state != "outside":
        return None
    evidence = Evidence(stated_kind="timeout", python_stack=stack)
    return DeathReport(Reporter.PYTHON, evidence, line.start, end, prefix)
