"""Read one text: find the markers, ask the readers, join what they saw."""

import re
from collections.abc import Iterable

from crashsite import environment
from crashsite.diagnose import Knowledge
from crashsite.logs._incident import manner
from crashsite.logs._incidents import Incidents
from crashsite.logs._lines import Line, Window
from crashsite.logs._log import Log
from crashsite.logs._own import besides, diagnosed
from crashsite.logs._progress import OUTSIDE, place_before
from crashsite.logs._scan import Scan
from crashsite.logs._sighting import OWN, Sighting
from crashsite.logs._signal_numbers import name_signal
from crashsite.logs.formats import FORMATS, reader
from crashsite.model import CUT_SHORT

_LISTINGS = 30
"""How many listings of packages or hardware are read in one log."""
_LONGEST_REPORT = 1 << 19
_SIZE_LIMITS = ("Job's log exceeded limit of", "step has been truncated due to its large size")
_DEATHS = ("Fatal Python error: ", "Windows fatal exception: ", "(core dumped)")


def read_text(name: str, chunks: Iterable[bytes], knowledge: Knowledge) -> Log:
    scan, log = Scan(map(_plain_spaces, chunks)), Log(name=name)
    window, incidents = scan.window, Incidents(scan.window, knowledge)
    own: list[Sighting] = []
    done = listings = 0
    buried, doubts = False, set[str]()
    for offset in scan:
        if offset < done:
            continue
        if offset < (done := window.skip_middle(offset)):
            buried = buried or any(window.find(word, offset - 20, done) for word in _DEATHS)
            continue
        line = window.line(offset)
        done = max(line.end, offset + 1)
        if sighting := _sight(window, line):
            done = max(done, sighting.end)
            log.environment = environment.merge(log.environment, sighting.environment)
            doubts.update(name_signal(sighting, line, window, log.environment))
            if sighting.teller in OWN:
                own.append(sighting)
            elif not _is_replayed(window, line):
                incidents.add(sighting, line.writer)
        elif '{"log":' in line.text and any(word in line.text for word in _DEATHS):
            buried = True
        elif listings < _LISTINGS:
            found = environment.listing(line.text, (x.text for x in window.after(line.end)))
            log.environment = environment.merge(log.environment, found)
            listings += found is not None
    incidents.finish()
    crashes = diagnosed(own)
    log.evidence = crashes + besides(crashes, [i.evidence for i in incidents.all if i.reported])
    if scan.end < _LONGEST_REPORT and not own:
        _add_mentions(log, window, sighted=bool(incidents.all))
    stopped = [] if own else _stopped(window, scan.end, incidents)
    log.stops = bool(stopped)
    log.notes += _survived(incidents) + stopped
    if not any(evidence.signal for evidence in log.evidence):
        log.notes += sorted(doubts)
    if any(window.find(words, scan.end - 8192, scan.end) is not None for words in _SIZE_LIMITS):
        log.unread = CUT_SHORT
        log.notes.append("The CI service cut the log at its size limit, so its end is missing.")
    if buried and not log.evidence:
        log.unread = CUT_SHORT
        log.notes.append(
            "A crash is named where it cannot be read: in the middle of a line of more than "
            "4 kB, or in JSON among plain text. Give the log as it was first written."
        )
    return log


def _plain_spaces(chunk: bytes) -> bytes:
    """Remove what would hide a marker. One byte is quick to find.

    Text from a web page has no-break spaces, and what PowerShell appends to a log has zero bytes.
    """
    chunk = chunk.replace(b"\0", b"") if b"\0" in chunk else chunk
    return chunk.replace(b"\xc2\xa0", b" ") if b"\xc2" in chunk else chunk


def _add_mentions(log: Log, window: Window, *, sighted: bool) -> None:
    unexplained = [
        e for e in log.evidence if manner(e) == "illegal-instruction" and not e.instruction
    ]
    if sighted and not unexplained:
        return
    from crashsite.logs._mentions import mentioned

    mentions = mentioned(window.data)
    for evidence in unexplained:
        evidence.instruction = next((m.instruction for m in mentions if m.instruction), None)
    if mentions and not sighted:
        log.evidence = mentions
        log.notes.append("The text only speaks of crashes: it holds no stack to place them.")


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
    timed = re.search(rb"(?<![\d.:])(\d+\.\d+ .*)", window.raw(line.start, line.end))
    if not timed or window.find("------", line.start - 8192, line.start) is None:
        return False
    said = timed[1].decode(errors="replace")
    at = window.find(f" {said}", line.start - 65536, line.start)
    return at is not None and bool(re.search(rb"#\d+$", window.raw(at - 6, at)))


def _survived(incidents: Incidents) -> list[str]:
    notes = []
    outlived = [incident.evidence for incident in incidents.all if not incident.reported]
    if handled := sorted({f"0x{e.exit_code:08X}" for e in outlived if e.exit_code}):
        notes.append(f"No process is seen to die of Windows exception {', '.join(handled)}.")
    if any(evidence.stated_kind == "timeout" for evidence in outlived):
        notes.append("Stacks were dumped at a time limit, but the tests went on.")
    return notes


def _stopped(window: Window, end: int, incidents: Incidents) -> list[str]:
    place = place_before(window, end, incidents.floor, "", incidents.place)
    asked = (place is None or place == OUTSIDE) and incidents.stopped_at
    place = asked or place
    died = any(i.evidence.fatal and not i.evidence.role for i in incidents.all[-1:])
    if died or not place or place.state not in ("collecting", "collected", "running", "between"):
        return []
    where = place.test or place.file
    at = f"{'in' if place.state == 'running' else 'after'} {where}" if where else "in mid-run"
    cancelled = window.find("operation was canceled", end - 65536, end) is not None
    why = "it was sent SIGTERM" if asked else "nothing in it says why"
    why = "the job was cancelled" if cancelled else why
    return [f"The log stops {at}; {why}."]
