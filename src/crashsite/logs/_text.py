"""Read one text: find the markers, ask the readers, join what they saw."""

import re
from collections.abc import Iterable
from itertools import islice

from crashsite import environment
from crashsite.diagnose import Knowledge
from crashsite.logs._incidents import Incidents, reported
from crashsite.logs._lines import Line, Window
from crashsite.logs._log import Log
from crashsite.logs._mentions import mentioned
from crashsite.logs._own import besides, diagnosed
from crashsite.logs._progress import place_before
from crashsite.logs._scan import Scan
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs.formats import FORMATS, reader

_OWN = (Teller.RECORD, Teller.REPORT, Teller.SUMMARY)
_LISTINGS = 30
"""How many listings of packages or hardware are read in one log."""
_LONGEST_REPORT = 1 << 19


def read_text(name: str, chunks: Iterable[bytes], knowledge: Knowledge) -> Log:
    scan, incidents, log = Scan(chunks), Incidents(knowledge), Log(name=name)
    window, own, done, listings = scan.window, [], 0, 0
    for offset in scan:
        if offset < done:
            continue
        line = window.line(offset)
        done = max(line.end, offset + 1)
        if sighting := _sight(window, line):
            done = max(done, sighting.end)
            if sighting.teller in _OWN:
                own.append(sighting)
            elif not _is_replayed(window, line):
                incidents.add(window, sighting, line.writer)
        elif listings < _LISTINGS:
            if found := environment.listing(line.text, (x.text for x in window.after(line.end))):
                log.environment = environment.merge(log.environment, found)
                listings += 1
    for sighting in own:
        log.environment = environment.merge(log.environment, sighting.environment)
    crashes = diagnosed(own)
    log.evidence = crashes + besides(crashes, list(filter(None, map(reported, incidents.all))))
    if not log.evidence and scan.end < _LONGEST_REPORT:
        log.evidence = mentioned(window.data)
        if log.evidence:
            log.notes.append(
                "The text only speaks of crashes: it holds no stack, so where they happened is unknown."
            )
    log.notes += _notes(window, scan.end, incidents, stopped=not own)
    return log


def _sight(window: Window, line: Line) -> Sighting | None:
    for name, markers in FORMATS.items():
        for marker in markers:
            if marker in line.text:
                if sighting := reader(name)(window, line):
                    return sighting
                break
    return None


def _is_replayed(window: Window, line: Line) -> bool:
    """docker build prints the last lines of a failed step again, with the same times."""
    timed = re.search(rb"(?:^|[ Z])(?:#\d+ )?(\d+\.\d+ .*)", window.raw(line.start, line.end))
    if not timed or window.find("------", line.start - 8192, line.start) is None:
        return False
    said = timed[1].decode(errors="replace")
    at = window.find(f" {said}", line.start - 65536, line.start)
    return at is not None and bool(re.search(rb"#\d+$", window.raw(at - 6, at)))


def _notes(window: Window, end: int, incidents: Incidents, *, stopped: bool) -> list[str]:
    notes = []
    outlived = [incident.evidence for incident in incidents.all if not reported(incident)]
    if handled := sorted({f"0x{e.exit_code:08X}" for e in outlived if e.exit_code}):
        notes.append(f"No process is seen to die of Windows exception {', '.join(handled)}.")
    if any(evidence.stated_kind == "timeout" for evidence in outlived):
        notes.append("Stacks were dumped at a time limit, but the tests went on.")
    place = place_before(window, end, incidents.floor, "", incidents.place)
    died = any(reported(i) and i.evidence.fatal and not i.evidence.role for i in incidents.all[-1:])
    if (
        stopped
        and place
        and not died
        and place.state in ("collecting", "collected", "running", "between")
    ):
        where = place.test or place.file
        verb = "in" if place.state == "running" else "after"
        at = f"{verb} {where}" if where else "before the test run ends"
        last = next(islice(window.before(end), 1), None)
        why = (
            "the job was cancelled" if last and "cancel" in last.text else "nothing in it says why"
        )
        notes.append(f"The log stops {at}; {why}.")
    return notes
