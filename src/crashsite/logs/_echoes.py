"""Decide whether a sighting tells of the same death as an earlier one."""

from typing import NamedTuple

from crashsite.logs._incident import Incident
from crashsite.logs._lines import Window
from crashsite.logs._placing import in_worker
from crashsite.logs._progress import OUTSIDE, Place, function_of
from crashsite.logs._sighting import Sighting, Teller

_NEAR = 40
"""Lines between the things that one dying process prints."""
_FAR = 1 << 16


class Seen(NamedTuple):
    """A sighting, and how far the test run had come."""

    window: Window
    sighting: Sighting
    place: Place
    moves: int
    writer: str | None
    floor: int
    """Where the sighting before it ends."""

    def is_near(self, incident: Incident) -> bool:
        start = self.sighting.start
        if start - incident.end > _FAR:
            return False
        between = self.window.raw(incident.end, start)
        return max(between.count(b"\n"), between.count(b"\r")) <= _NEAR

    def in_new_session(self, incident: Incident) -> bool:
        found = self.window.find("session starts", incident.end, self.sighting.start)
        return found is not None and incident.moves != self.moves


def continues(last: Incident, seen: Seen) -> bool:
    """Whether a dying process goes on printing, or its sibling prints the same."""
    own, new, moved = last.evidence, seen.sighting, last.moves != seen.moves
    if new.noteworthy and last.noteworthy and not (own.fatal and moved):
        # A GPU error sticks: each later call in that process fails with it.
        return own.stated_kind is None and not seen.in_new_session(last)
    if last.outlived or not last.agrees(new.evidence):
        return False
    if last.concluded:
        # A parent that holds its child's output back prints the status first.
        silent = last.tellers <= {Teller.WRAPPER, Teller.PARENT, Teller.RUNTIME}
        early = last.place in (OUTSIDE, seen.place) and not seen.in_new_session(last)
        return silent and early and not (own.message and new.evidence.message)
    if own.stated_kind == "timeout":
        # What ends a hung process may dump its stacks once more.
        return not moved and new.teller is Teller.PYTHON
    if moved and not (seen.place.state == "running" and last.place.state != "running"):
        return last.noteworthy and not own.fatal and seen.place.state == "ended"
    if not seen.is_near(last) and (not own.fatal or Teller.PYTHON in last.tellers):
        return last.noteworthy and not moved
    if seen.writer and last.writer and seen.writer != last.writer:
        return True
    if Teller.PYTHON not in last.tellers:
        return not (new.teller is Teller.HANDLER and "Sanitizer" in (own.message or ""))
    if new.teller is not Teller.PYTHON:
        # A handler that was installed before faulthandler runs after it.
        return own.fatal and (new.teller is Teller.HANDLER or not own.message)
    stacks = own.python_stack, new.evidence.python_stack
    if own.role == "worker" and in_worker(stacks[1]):
        return False
    # Windows dumps an exception each time that it is raised again.
    again = stacks[0] == stacks[1] or not all(stacks) or (own.fatal and own.exit_code is not None)
    return again and not new.outlived


def is_late_proof(last: Incident, seen: Seen) -> bool:
    """Whether a status or a debugger shows that what could have been survived was not."""
    own, new = last.evidence, seen.sighting.evidence
    if not new.fatal or not last.agrees(new):
        return False
    if new.exit_code and new.exit_code == own.exit_code:
        return not last.outlived or seen.place.state not in ("running", "ended")
    late = seen.place.state == "running" and last.place.test in (None, seen.place.test)
    still = late or last.moves == seen.moves
    return not last.outlived and still and (last.noteworthy or seen.is_near(last))


def is_echo(incident: Incident, seen: Seen) -> bool:
    """Whether a status or a debugger, which agrees with a death, tells of that very death."""
    own, sighting, place = incident.evidence, seen.sighting, seen.place
    new, moved = sighting.evidence, incident.moves != seen.moves
    if sighting.teller is Teller.OBSERVER:
        if Teller.OBSERVER not in incident.tellers or not new.fatal:
            return True
        return not (own.pid and new.pid and own.pid != new.pid) and not seen.in_new_session(
            incident
        )
    if sighting.teller is Teller.SHELL:
        survived = moved and (own.role is not None or place.state == "ended")
        return Teller.SHELL not in incident.tellers and not survived
    if place.state == "running" and moved:
        late = own.test is None or function_of(place.test) in (None, function_of(own.test))
        return late and not incident.concluded
    return not (own.role and place.state == "ended" and sighting.final and moved)
