"""Tell what a process said from text that only holds the same words."""

import re
from itertools import islice

from crashsite.logs._lines import Line, Window
from crashsite.logs._progress import FAILURE_HEADER, place_of

_QUOTING_LEAD = re.compile(
    r"^(?:\$|\++|#+|//|>>>|\.\.\.|[-*\u2022]|>) |^E +(?:[-+?] |assert |AssertionError: assert )"
    r"|^(?:[*|\\/] )*[0-9a-f]{7,40} |HEAD is now at|^(?:Merge|Revert|Subject:|Commit message)"
    r"|\b(?:SKIPPED|XFAIL|XPASS|skipped|reason[:=]|Warning: )|^(?:echo|grep|assert|if|raise) "
    r"|::[^\s\[]+\[[^\]]*$|^(?:fix|feat|chore|test|docs|ci|bug)(?:\(.*\))?: |^\w+ += "
    r"|commands\w*\[\d+\]> |^\[command\]|\bRUN |^(?:##\[group\])?Run "
    r"|(?i:\b(?:fix(?:e[sd])?|avoid|prevent|expect(?:s|ed|ing)?|should|would|may|might|if|e\.g\.)\s)"
)
_APOSTROPHE = re.compile(r"(?<=\w)'(?=\w)")
_SOURCE = re.compile(r"(?:async )?def \w+\(")
_RULE = re.compile(r"-{3,} .* -{3,}$|={3,} .* ={3,}$")
_STEP_SCRIPT = 32768


def is_quoted(window: Window, line: Line, lead: str) -> bool:
    """Whether what follows `lead` on this line is a name, a script, source code or prose."""
    if lead:
        bare = _APOSTROPHE.sub("", lead)
        if _QUOTING_LEAD.search(lead) or any(bare.count(mark) % 2 for mark in "\"'`"):
            return True
    return is_echoed(window, line) or _is_listed(window, line)


def is_echoed(window: Window, line: Line) -> bool:
    """GitHub Actions prints a step's script between `Run` and `shell:`."""
    shell = window.find("shell: ", line.end, line.end + _STEP_SCRIPT)
    if shell is None or not window.line(shell).text.startswith("shell: "):
        return False
    step = window.find("Run ", line.end, shell)
    while step is not None:
        if window.line(step).text.startswith(("Run ", "##[group]Run ")):
            return False
        step = window.find("Run ", step + 4, shell)
    return window.find("##[endgroup]", line.end, shell) is None


def _is_listed(window: Window, line: Line) -> bool:
    """In the source of a failed test, or in the body of a commit message."""
    near = line.start - 16384
    if window.find("Date: ", near, line.start) is not None and line.indent >= 4:
        outer = (x for x in islice(window.before(line.start), 60) if x.indent < 4)
        if next(outer, line).text.startswith("Date: "):
            return True
    if window.find("def ", near, line.start) is None:
        return False
    in_function = False
    for earlier in islice(window.before(line.start, near), 150):
        if FAILURE_HEADER.match(earlier.text) or earlier.text.startswith("_ _ _"):
            return in_function
        if earlier.text.startswith("E ") or _RULE.match(earlier.text) or place_of(earlier.text):
            return False
        in_function = in_function or bool(_SOURCE.match(earlier.text))
    return False
