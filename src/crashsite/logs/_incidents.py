"""Put the sightings in a log together into incidents."""

from crashsite.diagnose import Knowledge
from crashsite.logs._around import ends_a_run, output_before, place_after
from crashsite.logs._echoes import Seen, continues, is_echo, is_late_proof
from crashsite.logs._incident import Incident, manner
from crashsite.logs._lines import Window
from crashsite.logs._placing import settle
from crashsite.logs._progress import OUTSIDE, REPORTING, Place, function_of, place_before
from crashsite.logs._sighting import DYING, STATUS, Sighting, Teller
from crashsite.logs._words import complaint, last_words
from crashsite.logs._workers import Workers

_FIRST_HAND = (Teller.PYTHON, Teller.SHELL)
"""Those that speak right after the process's last line."""
_RECENT = 50
"""How many earlier incidents are tried, which keeps the work linear."""


class Incidents:
    """Takes sightings in the order of the log."""

    def __init__(self, window: Window, knowledge: Knowledge) -> None:
        self.all: list[Incident] = []
        self.place = OUTSIDE
        self.stopped_at: Place | None = None
        """Where the tests were when they were asked to stop."""
        self.floor = 0
        """The offset up to which `place` is true."""
        self._window, self._knowledge, self._moves = window, knowledge, 0
        self._of_test: dict[str | None, list[Incident]] = {}
        self._of_manner: dict[str | None, Incident] = {}
        self._workers = Workers(self.all)

    def add(self, sighting: Sighting, writer: str | None) -> None:
        evidence, status = sighting.evidence, sighting.teller in STATUS
        if status and evidence.exit_code in self._knowledge.exit_codes:
            evidence.fatal = True
        if status and not (evidence.fatal or sighting.final or evidence.exit_code in (124, 127)):
            return
        floor = self.floor
        if place := place_before(self._window, sighting.start, floor, sighting.lead, self.place):
            self._moves += place != self.place or place.state == "running"
            self.place = place
        self.floor = max(floor, sighting.end)
        seen = Seen(self._window, sighting, self.place, self._moves, writer, floor)
        if sighting.teller is Teller.XDIST:
            self._workers.add(seen)
        elif not status or evidence.fatal or self._is_unexplained_end(seen):
            if incident := self._told_before(seen):
                self._join(incident, seen)
            else:
                self._begin(seen)
        if sighting.teller is Teller.SHELL or sighting.final:
            if evidence.signal == "SIGTERM" and not evidence.fatal:
                self.stopped_at = self.place
            self.place = OUTSIDE

    def finish(self) -> None:
        self._workers.name_tests()

    def _is_unexplained_end(self, seen: Seen) -> bool:
        last = self.all[-1] if self.all else None
        if last and last.evidence.fatal and last.evidence.role != "child":
            fresh = self._window.find("session starts", last.end, seen.sighting.start)
            if fresh is None or last.moves == seen.moves:
                last.tellers.add(Teller.WRAPPER)
                return False
        seen.sighting.evidence.fatal = ends_a_run(seen)
        return seen.sighting.evidence.fatal

    def _told_before(self, seen: Seen) -> Incident | None:
        if not self.all:
            return None
        last, new, teller = self.all[-1], seen.sighting.evidence, seen.sighting.teller
        moved = last.moves != seen.moves
        if seen.place.state in REPORTING and not seen.sighting.final:
            if incident := self._of_failure(seen):
                return incident
            if moved and teller is not Teller.OBSERVER and seen.place.test:
                return None
        if teller in DYING:
            return last if continues(last, seen) else None
        if teller is Teller.FAILURE:
            return None
        if not last.evidence.fatal and is_late_proof(last, seen):
            return last
        agreed = last.evidence.fatal and last.agrees(new)
        incident = last if agreed else self._of_manner.get(manner(new))
        # A launcher kills the other ranks.
        killed = manner(new) == "killed" and teller is Teller.WRAPPER
        if incident is None and killed and last.concluded and last.evidence.fatal and not moved:
            return last
        return incident if incident and is_echo(incident, seen) else None

    def _of_failure(self, seen: Seen) -> Incident | None:
        """The incident that a test's failure report repeats."""
        sighting, test = seen.sighting, seen.place.test
        for incident in reversed(self._of_test.get(function_of(test), [])[-_RECENT:]):
            own = incident.evidence
            parameters = [(name or "").partition("[")[2] for name in (own.test, test)]
            same = test and (parameters[0] in ("", parameters[1]))
            second = sighting.teller is Teller.PYTHON and Teller.PYTHON in incident.tellers
            if same and not (second and own.fatal) and not incident.outlived:
                return incident
        if sighting.teller is Teller.PARENT:
            unplaced = self._of_test.get(None, [])[-_RECENT:]
            waiting = (i for i in unplaced if i.evidence.fatal and not i.concluded)
            return next((i for i in waiting if i.agrees(sighting.evidence)), None)
        return None

    def _begin(self, seen: Seen) -> None:
        sighting, evidence = seen.sighting, seen.sighting.evidence
        if later := place_after(seen):
            self.place, self.floor = later
        settle(sighting, self.place, self._window)
        if sighting.teller is not Teller.FAILURE:
            evidence.output = evidence.output or output_before(seen)
            if sighting.teller is not Teller.RUNTIME and manner(evidence) in ("abort", None):
                evidence.message = evidence.message or last_words(evidence.output or "")
                if evidence.signal in ("SIGABRT", "SIGTRAP") and sighting.teller in _FIRST_HAND:
                    evidence.message = evidence.message or complaint(evidence.output or "")
        self.all.append(Incident(sighting, self.place, seen.moves, seen.writer))
        self._index(self.all[-1])

    def _join(self, incident: Incident, seen: Seen) -> None:
        sighting, own, new = seen.sighting, incident.evidence, seen.sighting.evidence
        reported = seen.place.state in REPORTING and seen.place.test and not sighting.final
        if sighting.teller is Teller.PYTHON and Teller.PYTHON not in incident.tellers:
            if later := place_after(seen):
                self.place, self.floor = later
            # A dump knows better than the progress display, or a traceback that came before.
            place = incident.place if self.place == OUTSIDE else self.place
            settle(sighting, place, self._window)
            if new.python_stack or new.phase:
                own.test, own.phase, own.python_stack = new.test, new.phase, new.python_stack
        elif reported:
            settle(sighting, seen.place, self._window)
            own.test = new.test
        incident.absorb(sighting, seen.moves)
        if sighting.teller is Teller.OBSERVER:
            if not own.phase:
                settle(Sighting(Teller.OBSERVER, own, sighting.start, 0), OUTSIDE, self._window)
            self._fold_rerun(incident)
        self._index(incident)

    def _index(self, incident: Incident) -> None:
        if incident.evidence.fatal:
            self._of_manner[manner(incident.evidence)] = incident
        same_test = self._of_test.setdefault(function_of(incident.evidence.test), [])
        if incident not in same_test[-1:]:
            same_test.append(incident)

    def _fold_rerun(self, incident: Incident) -> None:
        """A crash that is run again under a debugger is the same crash, now with its stack."""
        if len(self.all) < 2 or self.all[-1] is not incident:
            return
        first, again = self.all[-2].evidence, incident.evidence
        same = (first.message, manner(first)) == (again.message, manner(again))
        if same and first.fatal and not first.native_stack and again.test in (None, first.test):
            self.all.pop()
            self.all[-1].absorb(Sighting(Teller.OBSERVER, again, 0, incident.end), self._moves)
