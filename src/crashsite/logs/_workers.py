"""Match the dumps of xdist's workers, which name no process, to the tests that they ran."""

from collections import deque

from msgspec.structs import replace

from crashsite.logs._echoes import Seen
from crashsite.logs._incident import Incident
from crashsite.logs._progress import OUTSIDE, function_of
from crashsite.logs._sighting import Sighting
from crashsite.model import Evidence

_RECENT = 256


class Workers:
    """xdist says at once that a worker is down, and only at the end which test it ran."""

    def __init__(self, incidents: list[Incident]) -> None:
        self._incidents = incidents
        self._down: dict[str | None, Incident] = {}
        self._named: dict[tuple[str | None, str | None], Sighting] = {}
        self._reporting = False
        self._first = 0
        """Of the incidents in this session."""

    def add(self, seen: Seen) -> None:
        sighting = seen.sighting
        if sighting.evidence.test:
            self._named.setdefault((sighting.worker, sighting.evidence.test), sighting)
            self._reporting = True
            return
        if self._reporting or sighting.worker in self._down:
            self.name_tests()
        recent = self._incidents[max(self._first, len(self._incidents) - _RECENT) :]
        waiting = [i for i in recent if not i.concluded and i.evidence.role != "child"]
        dead = next((i for i in waiting if i.evidence.fatal), None) or next(
            (i for i in reversed(waiting) if not i.outlived and seen.is_near(i)), None
        )
        if dead:
            dead.absorb(sighting, seen.moves)
        self._down[sighting.worker] = dead or self._new(sighting)
        for test in sighting.also:
            named = replace(sighting, evidence=Evidence(role="worker", test=test))
            self._named[sighting.worker, test] = named

    def name_tests(self) -> None:
        """Stacks that show their test go first, since dumps and notices can come in any order."""
        dead = [i for i in self._incidents[self._first :] if i.evidence.fatal]
        free = dict.fromkeys(i for i in dead if i.evidence.role != "child")
        of_function: dict[str | None, deque[Incident]] = {}
        for incident in free:
            shown = incident.evidence.test if incident.evidence.phase else None
            of_function.setdefault(function_of(shown), deque()).append(incident)

        def choices(sighting: Sighting, rule: int) -> deque[Incident]:
            own, function = self._down.get(sighting.worker), function_of(sighting.evidence.test)
            if rule in (1, 3):
                return of_function.get(function if rule == 1 else None, deque())
            return deque(
                [own] if own and (rule or function_of(own.evidence.test) == function) else []
            )

        left = list(self._named.values())
        for rule in range(4):
            left, waiting = [], left
            for sighting in waiting:
                queue = choices(sighting, rule)
                while queue and queue[0] not in free:
                    queue.popleft()
                if queue:
                    del free[queue[0]]
                    queue[0].evidence.test, queue[0].evidence.role = (
                        sighting.evidence.test,
                        "worker",
                    )
                else:
                    left.append(sighting)
        for sighting in left:
            self._new(sighting)
        self._first, self._down, self._named = len(self._incidents), {}, {}
        self._reporting = False

    def _new(self, sighting: Sighting) -> Incident:
        self._incidents.append(Incident(sighting, OUTSIDE, -1, None))
        return self._incidents[-1]
