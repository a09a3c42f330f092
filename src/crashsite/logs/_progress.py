"""How far a test run had come, by the lines that its runner prints."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Literal, NamedTuple

from crashsite.logs._lines import Window
from crashsite.model import Phase

State = Literal[
    "outside", "collecting", "collected", "running", "between", "failure", "captured", "ended"
]


class Place(NamedTuple):
    state: State
    test: str | None = None
    file: str | None = None
    phase: Phase | None = None


OUTSIDE = Place("outside")
REPORTING: tuple[State, ...] = ("failure", "captured")
FAILURE_HEADER = re.compile(r"_+ (?:ERROR (?:at (setup|teardown) of|collecting) )?([^_ ].*?) _+$")
CAPTURED = re.compile(r"-+ Captured \w+(?: (setup|call|teardown))? -+$")
_FILE = r"[^\s:\"']+\.(?:py|pyx|rst|md|ipynb|ya?ml|txt)"
NODE_ID = rf"(?P<file>{_FILE})::[\w.:]*\w(?:\[.*?\](?=$|[ @A-Z]))?"
_OUTCOME = r"(?:PASSED|FAILED|SKIPPED|XFAIL|XPASS|ERROR|RERUN|SUBPASS|SUBFAIL)"
_COUNT = r"\d+ (?:passed|failed|skipped|deselected|x\w+ed|errors?|warnings?|rerun|subtests \w+)"
_UNITTEST = r"(?P<name>test\w*) \((?P<owner>[\w.]+)\)"
_VERDICT = r"(?:ok|FAIL|ERROR|skipped\b.*|expected failure|unexpected success)(?: \([\d.]+s\))?$"

_LINES: tuple[tuple[State, str], ...] = (
    ("ended", rf"(?:=+ )?(?:{_COUNT}(?:, {_COUNT})*|no tests ran) in [\d.]+ ?s"),
    ("ended", r"Ran \d+ tests? in [\d.]+s|Results \([\d.]+s.*\):|== Tests result: "),
    ("ended", r"FAILED \((?:failures|errors)=\d"),
    ("outside", r"(?:=+ )?[\d/]+ tests? collected"),
    ("failure", r"=+ (?:short test summary info|warnings summary|FAILURES|ERRORS) =+$"),
    ("failure", rf"(?:FAILED|ERROR) (?P<test>{NODE_ID})(?: - |$)"),
    ("failure", rf"(?:FAIL|ERROR): {_UNITTEST}"),
    ("between", rf"\[gw\d+\] (?:\[ *\d+%\] )?{_OUTCOME} (?P<test>{NODE_ID})"),
    ("between", rf"(?P<test>{NODE_ID}).*?(?:{_OUTCOME}(?![:\]\w])(?! +\w)|[\u2713\u2a2f])"),
    ("running", rf"(?P<test>{NODE_ID})"),
    ("between", rf"(?P<file>{_FILE}) [.sFxXER]+ +\[100%\]|[.sFxXER]+ +\[100%\]"),
    ("running", r"(?P<file>[^\s:\"']+\.py)(?: [.sFxXER]*)?(?: +\[ *\d+%\])?$"),
    ("running", r"[.sFxXER]+ +\[ *\d+%\]$|[sFxXER]*\.[.sFxXER]*$(?<!^\.\.\.)"),
    ("between", rf"{_OUTCOME}(?: \(.*\))?(?: \[[\d.]+s\])?(?: +\[ *\d+%\])?$"),
    ("between", rf"{_UNITTEST}.* \.\.\. (?:.* )?{_VERDICT}|(?:.* \.\.\. )?{_VERDICT}"),
    ("running", _UNITTEST),
    ("running", r"\[ RUN +\] (?P<owner>\w+)\.(?P<name>\w+)"),
    ("between", r"\[ +(?:OK|FAILED|SKIPPED) +\] (?P<owner>\w+)\.(?P<name>\w+)"),
    ("collected", r"(?:collecting .*)?collected \d+ items?|\d+ workers? \[|created: \d+/\d+ work"),
    ("collected", r"gw0 [\[IC]|scheduling tests via"),
    ("collecting", r"=+ test session starts =+|collecting (?:\.\.\.|\d+ items?)"),
    ("outside", r"(?:\$|\++) [\w./]|(?:##\[group\])?Run \S|\S+: commands\w*\[\d+\]> "),
    ("outside", r"(?:\(\S+\) )?(?:[\w.-]+@[^\s$#]+(?: \S+ )?[$#%]|(?:PS )?[A-Z]:\\[^>]*>) ?\w"),
)
_ANY = re.compile(
    "|".join(f"({re.sub(r'[(][?]P<[a-z]+>', '(?:', pattern)})" for _, pattern in _LINES)
)
_LOOK = 400
"""How many lines of a test's own output can stand between its name and its death."""


def place_of(text: str) -> Place | None:
    if text.startswith("_") and (header := FAILURE_HEADER.match(text)):
        name, bracket, parameters = header[2].partition("[")
        if ".py::" in name:
            return Place("failure", header[2], None, _phase(header[1]) or "call")
        if re.search(r"\.py\b", name):
            return Place("failure", None, name, "collection" if "collecting" in text else None)
        test = name.replace(".", "::") + bracket + parameters
        return Place("failure", test, None, _phase(header[1]) or "call")
    if text.startswith("-") and (captured := CAPTURED.match(text)):
        return Place("captured", phase=_phase(captured[1]))
    if not (known := _ANY.match(text)) or known.lastindex is None:
        return None
    state, pattern = _LINES[known.lastindex - 1]
    parts = match.groupdict() if (match := re.match(pattern, text)) else {}
    if name := parts.get("name") or "":
        return Place(state, f"{parts['owner'].removesuffix('.' + name)}::{name}")
    return Place(state, parts.get("test"), parts.get("file"))


def _phase(word: str | None) -> Phase | None:
    phases: tuple[Phase, ...] = ("setup", "call", "teardown")
    return next((phase for phase in phases if phase == word), None)


def places(texts: Iterable[str]) -> Iterable[Place]:
    return filter(None, map(place_of, islice(texts, _LOOK)))


def place_before(window: Window, start: int, floor: int, lead: str, known: Place) -> Place | None:
    """The last place that is shown between `floor` and `lead`; `known` is the one at `floor`."""
    earlier = iter(places(line.text for line in window.before(start, floor)))
    on_the_line = place_of(lead.strip())
    place = on_the_line or next(earlier, None)
    if place is None:
        return _named_far_back(window, start, floor)
    if place.state == "captured":
        header = next((p for p in earlier if p.state == "failure"), None)
        if header is None and known.state not in REPORTING:
            header = failure_before(window, start)[1]
        header = header or known
        return place._replace(test=header.test, phase=place.phase or header.phase)
    if place.state == "between" and not place.test:
        # With -s, the outcome stands on a line of its own.
        named = next(earlier, known)
        place = place._replace(test=named.test if named.state == "running" else None)
    if place.state == "between" and on_the_line and place.test and "::" in place.test:
        return place._replace(phase="teardown" if re.search("[A-Z]{4}", lead) else None)
    return place


def _named_far_back(window: Window, start: int, floor: int) -> Place | None:
    at = window.find(".py::", floor, start, last=True)
    place = None if at is None else place_of(window.line(at).text)
    if at is None or not place or place.state != "running":
        return None
    over = (window.find(word, at, start) for word in ("PASSED", "FAILED", " passed", " failed in"))
    return place if all(found is None for found in over) else None


def failure_before(window: Window, offset: int) -> tuple[int, Place | None]:
    """The header of the failure report that `offset` is in, and where it ends."""
    at: int | None = offset
    for _ in range(200):
        if at is None or (at := window.find(" _", 0, at, last=True)) is None:
            break
        line = window.line(at)
        if FAILURE_HEADER.match(line.text):
            return line.end, place_of(line.text)
        at = line.start
    return offset, None


def function_of(test: str | None) -> str | None:
    return test.partition("[")[0].rpartition("::")[2] if test else None
