"""What the lines around a sighting add to it."""

import re
from itertools import islice

from crashsite.logs._echoes import Seen
from crashsite.logs._placing import phase_of
from crashsite.logs._progress import OUTSIDE, REPORTING, Place, place_of
from crashsite.logs._quoted import is_echoed
from crashsite.logs._sighting import Teller

_OUTPUT_LINES = 30
_MISSING = r"not found|No such file|not recognized|error while loading"
_ORDERLY = r"Traceback|INTERNALERROR|Interrupt|Exit: |Error\b|cancel"


def output_before(seen: Seen) -> str | None:
    """What the test, or else the command, printed last."""
    lines: list[str] = []
    for line in islice(seen.window.before(seen.sighting.start, seen.floor), _OUTPUT_LINES):
        place = place_of(line.text)
        if (place and place.state != "running") or (not lines and is_echoed(seen.window, line)):
            break
        lines.append(line.text)
        if place:
            break
    return "\n".join(reversed(lines)) or None


def place_after(seen: Seen) -> tuple[Place, int] | None:
    """The place of a death that is printed after it, and where that line ends.

    Standard error overtakes standard output: by the open line, or under `conda run` by all of it.
    """
    window, sighting, known = seen.window, seen.sighting, seen.place
    if known.state not in ("outside", "between", "collected") or known.phase:
        return None
    if sighting.teller is Teller.OBSERVER or sighting.final:
        return None
    ahead = sighting.end, sighting.end + 4096
    held = known == OUTSIDE and window.find("conda", ahead[0] - 4096, ahead[1]) is not None
    start = window.find("session starts", *ahead) if held else None
    last, passed = None, sighting.end
    for line in islice(window.after(sighting.end), 20000 if start else 12):
        place = place_of(line.text)
        if place == OUTSIDE or (start and line.start > start and "session starts" in line.text):
            break
        if place:
            last, passed = place, line.end
        elif last and not start:
            break
    open_line = "between" if phase_of(sighting.test_stack) == "teardown" else "running"
    fits = last and (last.state == open_line or (start and last.state not in REPORTING))
    return (last, passed) if last and fits else None


def ends_a_run(seen: Seen) -> bool:
    """Whether a status that names no crash came while tests ran, which makes it one."""
    evidence, place = seen.sighting.evidence, seen.place
    output = output_before(seen) or ""
    if evidence.exit_code == 127:
        # Git Bash gives it for most crashes, and any shell for a missing command.
        return place.state not in ("outside", *REPORTING) and not re.search(_MISSING, output)
    if evidence.exit_code == 124:
        evidence.stated_kind = "timeout"
        return place.state in ("running", "between", "collecting")
    unfinished = place.test or (place.file and not output.endswith("%]")) or evidence.signal
    said = output.rpartition("::")[2]
    return place.state == "running" and bool(unfinished) and not re.search(_ORDERLY, said)
