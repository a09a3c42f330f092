"""Decide which sightings tell of the same death."""

import re
from collections import deque
from itertools import islice

from crashsite.diagnose import Knowledge
from crashsite.logs._incident import Incident, manner
from crashsite.logs._lines import Window
from crashsite.logs._placing import settle
from crashsite.logs._progress import OUTSIDE, Place, function_of, place_before, places
from crashsite.logs._quoted import is_echoed
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._words import last_words
from crashsite.model import Evidence

_DYING = (Teller.RUNTIME, Teller.HANDLER, Teller.PYTHON)
_NEAR = 40
"""Lines between the things that one dying process prints."""
_OUTPUT_LINES = 30


class Incidents:
    """Takes sightings in the order of the log. Its work is linear in their number."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.all: list[Incident] = []
        self._knowledge = knowledge
        self.place, self.floor, self._moves = OUTSIDE, 0, 0
        self._of_test: dict[str | None, deque[Incident]] = {}
        self._of_worker: dict[str | None, deque[Incident]] = {}
        self._of_manner: dict[str | None, Incident] = {}
        self._named: dict[tuple[str | None, str | None], Incident] = {}

    def add(self, window: Window, sighting: Sighting, writer: str | None) -> None:
        evidence = sighting.evidence
        status = sighting.teller in (Teller.SHELL, Teller.WRAPPER, Teller.PARENT)
        if status and evidence.exit_code in self._knowledge.exit_codes:
            evidence.fatal = True
        if status and not (evidence.fatal or sighting.final or evidence.exit_code in (124, 127)):
            return
        floor = self.floor
        if place := place_before(window, sighting.start, floor, sighting.lead, self.place):
            self._moves += place != self.place or place.state == "running"
            self.place = place
        self.floor = max(floor, sighting.end)
        if sighting.teller is Teller.XDIST:
            self._add_worker(window, sighting, floor)
        elif incident := self._told_before(window, sighting, writer):
            self._join(window, incident, sighting)
        elif not status or evidence.fatal or self._ends_a_run(window, sighting, floor):
            self._begin(window, sighting, floor, writer)
        if sighting.teller is Teller.SHELL or sighting.final:
            self.place = OUTSIDE

    def _begin(
        self, window: Window, sighting: Sighting, floor: int, writer: str | None
    ) -> Incident:
        evidence, place = sighting.evidence, self.place
        if sighting.teller is Teller.XDIST:
            place = OUTSIDE
        elif place.state in ("outside", "between", "collected") and not place.phase:
            place = _place_after(window, sighting, place)
        settle(evidence, place, window, sighting.start)
        if sighting.teller is not Teller.FAILURE:
            evidence.output = evidence.output or _output(window, sighting, floor)
            if sighting.teller is not Teller.RUNTIME and manner(evidence) in ("abort", None):
                evidence.message = evidence.message or last_words(evidence.output or "")
        incident = Incident(sighting, place, self._moves, writer)
        self.all.append(incident)
        self._index(incident)
        return incident

    def _join(self, window: Window, incident: Incident, sighting: Sighting) -> None:
        own, new = incident.evidence, sighting.evidence
        if new.python_stack and not own.python_stack and sighting.teller is Teller.PYTHON:
            # A stack knows better than the progress display.
            place = incident.place if incident.place.state != "outside" else self.place
            settle(new, place, window, sighting.start)
            own.test, own.phase = new.test, new.phase
        elif self.place.state in ("failure", "captured") and sighting.teller is not Teller.WRAPPER:
            settle(new, self.place, window, sighting.start)
            own.test = new.test or own.test
        incident.absorb(sighting, self._moves)
        if sighting.teller is Teller.OBSERVER:
            if not own.phase and not own.python_stack:
                settle(own, OUTSIDE, window, sighting.start)
            self._fold_rerun(incident)
        self._index(incident)

    def _index(self, incident: Incident) -> None:
        if incident.evidence.fatal:
            self._of_manner[manner(incident.evidence)] = incident
        queue = self._of_test.setdefault(function_of(incident.evidence.test), deque())
        if not queue or queue[-1] is not incident:
            queue.append(incident)

    def _told_before(
        self, window: Window, sighting: Sighting, writer: str | None
    ) -> Incident | None:
        if not self.all:
            return None
        last, new, teller = self.all[-1], sighting.evidence, sighting.teller
        moved = last.moves != self._moves
        if self.place.state in ("failure", "captured") and teller is not Teller.WRAPPER:
            if incident := self._of_failure(sighting):
                return incident
            if moved and teller is not Teller.OBSERVER:
                return None
        if teller in _DYING:
            return last if self._continues(window, last, sighting, writer) else None
        if not last.evidence.fatal and new.fatal and last.agrees(new):
            confirmed = new.exit_code and new.exit_code == last.evidence.exit_code
            late = self.place.state == "running" and last.place.test in (None, self.place.test)
            if confirmed or (
                not last.outlived and (late or not moved) and _near(window, last, sighting)
            ):
                return last
        agreed = last.evidence.fatal and last.agrees(new)
        incident = last if agreed else self._of_manner.get(manner(new))
        # A launcher kills the other ranks, and a time limit ends in a kill.
        if manner(new) == "killed" and teller is Teller.WRAPPER and last.concluded and not moved:
            incident = incident or (last if last.evidence.fatal else None)
        if incident is None or not self._echoes(window, incident, sighting):
            return None
        return incident

    def _continues(self, window: Window, last: Incident, new: Sighting, writer: str | None) -> bool:
        """Whether a dying process goes on printing, or its sibling prints the same."""
        own, moved = last.evidence, last.moves != self._moves
        if new.noteworthy and last.noteworthy and not own.fatal:
            # A GPU error sticks: each later call in that process fails with it.
            return window.find("session starts", last.end, new.start) is None
        if last.outlived or not last.agrees(new.evidence):
            return False
        if last.concluded:
            # A parent that holds its child's output back prints the status first.
            silent = last.tellers <= {Teller.WRAPPER, Teller.PARENT, Teller.RUNTIME}
            fresh = window.find("session starts", last.end, new.start) is not None
            early = last.place.state == "outside" or not moved
            return silent and early and not fresh and not (own.message and new.evidence.message)
        if own.stated_kind == "timeout" == new.evidence.stated_kind:
            return not moved
        if moved and not (self.place.state == "running" and last.place.state != "running"):
            return False
        if not _near(window, last, new) and (not own.fatal or Teller.PYTHON in last.tellers):
            return last.noteworthy and not moved
        if writer and last.writer and writer != last.writer:
            return True
        if Teller.PYTHON in last.tellers:
            if new.teller is Teller.PYTHON:
                stacks = own.python_stack, new.evidence.python_stack
                return own.fatal and new.evidence.fatal and not all(stacks)
            # A handler that was installed before faulthandler runs after it.
            return own.fatal and (new.teller is Teller.HANDLER or not own.message)
        return not (new.teller is Teller.HANDLER and "Sanitizer" in (own.message or ""))

    def _echoes(self, window: Window, incident: Incident, sighting: Sighting) -> bool:
        own, new, teller = incident.evidence, sighting.evidence, sighting.teller
        moved = incident.moves != self._moves
        if teller is Teller.OBSERVER:
            if own.pid and new.pid and own.pid != new.pid and teller in incident.tellers:
                return False
            tops = [stack[0].module for stack in (own.native_stack, new.native_stack) if stack]
            return teller not in incident.tellers or len(set(tops)) < 2 or not moved
        if not new.fatal:
            return not (moved and self.place.state == "running" and incident.concluded)
        if teller is Teller.SHELL:
            survived = moved and (own.role is not None or self.place.state == "ended")
            return teller not in incident.tellers and not survived
        if self.place.state == "running" and moved:
            late = own.test is None or function_of(self.place.test) in (None, function_of(own.test))
            return late and not incident.concluded
        return not (own.role and self.place.state == "ended" and sighting.final and moved)

    def _of_failure(self, sighting: Sighting) -> Incident | None:
        """The incident that a test's failure report repeats."""
        named = self._of_test.get(function_of(self.place.test)) if self.place.test else None
        for incident in islice(reversed(named or ()), 50):
            own, test = incident.evidence, (self.place.test or "").partition(".py::")[2]
            same = (own.test or "").endswith(test or self.place.test or "") or "[" not in (
                own.test or ""
            )
            second = sighting.teller is Teller.PYTHON and Teller.PYTHON in incident.tellers
            if same and not (second and own.fatal) and not incident.outlived:
                return incident
        if sighting.teller is Teller.PARENT:
            unplaced = self._of_test.get(None) or ()
            for incident in islice(reversed(unplaced), 50):
                if incident.evidence.fatal and not incident.concluded:
                    return incident
        return None

    def _add_worker(self, window: Window, sighting: Sighting, floor: int) -> None:
        """xdist says at once that a worker is down, and only at the end which test it ran."""
        test, key = sighting.evidence.test, (sighting.worker, sighting.evidence.test)
        if test is None:
            recent = reversed(self.all[-64:])
            waiting = [i for i in recent if not i.concluded and i.evidence.role != "child"]
            dead = [i for i in waiting if i.evidence.fatal] or [
                i for i in waiting if not i.outlived and _near(window, i, sighting)
            ]
            incident = dead[-1] if dead else self._begin(window, sighting, floor, None)
            incident.absorb(sighting, self._moves)
            self._of_worker.setdefault(sighting.worker, deque()).append(incident)
        elif key not in self._named:
            claimed = _claim(self._of_test.get(function_of(test)), any_dead=True)
            claimed = claimed or _claim(self._of_worker.get(sighting.worker), test=test)
            claimed = claimed or _claim(self._of_test.get(None))
            incident = self._named[key] = claimed or self._begin(window, sighting, floor, None)
            incident.absorb(sighting, self._moves)
            incident.evidence.test, incident.crashed_while = test, True
            self._index(incident)

    def _ends_a_run(self, window: Window, sighting: Sighting, floor: int) -> bool:
        """Whether a status that names no crash came while tests ran, which makes it one."""
        evidence, place = sighting.evidence, self.place
        if evidence.exit_code == 127:
            # Git Bash gives it for most crashes, and any shell for a missing command.
            output = _output(window, sighting, floor) or ""
            missing = re.search(
                r"not found|No such file|not recognized|error while loading", output
            )
            evidence.fatal = place.state not in ("outside", "failure", "captured") and not missing
        elif evidence.exit_code == 124:
            evidence.fatal = place.state in ("running", "between", "collecting")
            evidence.stated_kind = "timeout"
        else:
            last = next(window.before(sighting.start), None)
            cancelled = last is not None and "cancel" in last.text
            unfinished = place.test or sighting.lead or not (last and last.text.endswith("%]"))
            evidence.fatal = place.state == "running" and bool(unfinished) and not cancelled
            evidence.fatal &= bool(place.test or place.file or evidence.signal)
            evidence.fatal &= not re.search(
                r"Traceback|INTERNALERROR|Interrupt|Exit: |Error\b",
                (_output(window, sighting, floor) or "").rpartition("::")[2],
            )
        return evidence.fatal

    def _fold_rerun(self, incident: Incident) -> None:
        """A crash that is run again under a debugger is the same crash, now with its stack."""
        if len(self.all) > 1 and self.all[-1] is incident:
            first, again = self.all[-2].evidence, incident.evidence
            if first.fatal and not first.native_stack and first.message == again.message:
                if manner(first) == manner(again) and first.test in (None, again.test):
                    self.all.pop()
                    self.all[-1].absorb(
                        Sighting(Teller.OBSERVER, again, 0, incident.end), self._moves
                    )


def _claim(
    queue: deque[Incident] | None, *, test: str | None = None, any_dead: bool = False
) -> Incident | None:
    """The oldest in `queue` that can be a worker's death, and has no test from xdist yet."""
    while queue:
        incident = queue.popleft()
        own = incident.evidence
        if own.fatal and not incident.crashed_while and own.role != "child":
            if any_dead or own.test is None or test is not None:
                return incident
    return None


def _near(window: Window, incident: Incident, sighting: Sighting) -> bool:
    between = window.raw(incident.end, min(sighting.start, incident.end + (1 << 16)))
    return len(between) < 1 << 16 and between.count(b"\n") <= _NEAR


def _place_after(window: Window, sighting: Sighting, known: Place) -> Place:
    """Standard error can overtake standard output: by an open line, or under `conda run` by all."""
    if sighting.teller is Teller.OBSERVER or sighting.final:
        return known
    later = list(places(line.text for line in islice(window.after(sighting.end), 4)))
    if len(later) == 1 and later[0].state == "running":
        return later[0]
    if (
        known.state != "outside"
        or window.find("conda", sighting.start, sighting.end + 4096) is None
    ):
        return known
    start = window.find("session starts", sighting.end, sighting.end + 4096)
    shown = [] if start is None else list(places(line.text for line in window.after(start)))
    run = list(islice(shown, next((i for i, p in enumerate(shown) if p == OUTSIDE), None)))
    return run[-1] if run and run[-1].state in ("running", "ended") else known


def _output(window: Window, sighting: Sighting, floor: int) -> str | None:
    lines = []
    for line in islice(window.before(sighting.start, floor), _OUTPUT_LINES):
        place = next(iter(places([line.text])), None)
        if (place and place.state != "running") or (not lines and is_echoed(window, line)):
            break
        lines.append(line.text[-400:])
        if place:
            break
    return "\n".join(reversed(lines)) or None


def reported(incident: Incident) -> Evidence | None:
    return incident.evidence if incident.evidence.fatal or incident.noteworthy else None
