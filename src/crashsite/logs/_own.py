"""Count each crash once that `crashsite run` has already diagnosed."""

from collections import Counter

import msgspec

from crashsite.logs._incident import manner
from crashsite.logs._progress import function_of
from crashsite.logs._sighting import OWN, Sighting
from crashsite.model import Crash, Evidence


def diagnosed(sightings: list[Sighting]) -> list[Evidence]:
    """Each way of telling adds only the crashes that the fuller ones have not told."""
    crashes: list[tuple[int, Evidence]] = []
    told: Counter[tuple[str, str | None]] = Counter()
    groups: Counter[str] = Counter()
    for teller in OWN:
        again, again_in_group = told.copy(), groups.copy()
        for sighting in sightings:
            crash = sighting.evidence
            if sighting.teller is not teller or not isinstance(crash, Crash):
                continue
            for test, phase in [
                (crash.test, crash.phase),
                *((test, None) for test in sighting.also),
            ]:
                known = again[crash.group, test] if test else again_in_group[crash.group]
                again[crash.group, test] -= 1
                again_in_group[crash.group] -= 1
                if known <= 0 or again_in_group[crash.group] < 0:
                    told[crash.group, test] += 1
                    groups[crash.group] += 1
                    crashes.append(
                        (sighting.start, msgspec.structs.replace(crash, test=test, phase=phase))
                    )
    return [crash for _, crash in sorted(crashes, key=lambda pair: pair[0])]


def besides(own: list[Evidence], others: list[Evidence]) -> list[Evidence]:
    """`others` without what the crashes in `own` printed themselves, and their exit status."""
    if not own:
        return others
    tests = {function_of(crash.test) for crash in own} - {None}
    manners = {None, *map(manner, own)}
    frames = {crash.python_stack[0].function for crash in own if crash.python_stack}

    def is_echo(evidence: Evidence) -> bool:
        if evidence.python_stack:
            return evidence.python_stack[0].function in frames
        if evidence.test and evidence.phase:
            return function_of(evidence.test) in tests
        return manner(evidence) in manners

    return [evidence for evidence in others if not is_echo(evidence)]
