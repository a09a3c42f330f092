"""Turn what AddressSanitizer or valgrind says of a bad access into a culprit, in one wording."""

import re

from crashsite.diagnose import own_frame
from crashsite.model import Bug, Culprit, CulpritStacks, Evidence, NativeFrame, ThreadStack
from crashsite.model.misuse import BlockPosition, culprit_of

VALGRIND_ERROR = r"Invalid (read|write|free)(?: of size \d|\(\))"
_VALGRIND_BLOCK = (
    r"is ([\d,]{1,24}) bytes (after|before|inside) a block of size ([\d,]{1,24}) (alloc|free)'d"
)
_LOADER = re.compile(r"ld-|dl-\w+\.c$")


def valgrind_error(what: str, where: str, stacks: list[list[NativeFrame]]) -> Culprit | None:
    """The culprit of one error, from its two sentences and its stacks in the order printed.

    There is none if the address is in no known block, or if only CPython and the system take
    part: their allocator and loader read past blocks on purpose.
    """
    error, block = re.search(VALGRIND_ERROR, what), re.search(_VALGRIND_BLOCK, where)
    if not (error and block and stacks):
        return None
    action, freed = error[1], block[4] == "free"
    distance, size = (int(block[at].replace(",", "")) for at in (1, 3))
    bug: Bug = "underflow" if block[2] == "before" else "overflow"
    if action == "free":
        if not freed or distance or block[2] != "inside":
            return None
        bug = "double-free"
    elif freed:
        bug = "use-after-free"
    if any(_LOADER.match(frame.module or frame.file or "") for frame in stacks[0][:3]):
        return None
    if not any(map(own_frame, stacks[: 1 + (freed and block[2] == "inside")])):
        return None
    access, *history = (ThreadStack([], stack) for stack in stacks[:3])
    known = CulpritStacks(access)
    if freed and history:
        known.freed = history.pop(0)
    known.allocated = history[0] if history else None
    return culprit_of(bug, action, BlockPosition(distance, block[2], size), known)


def harm(what: str) -> int:
    """The rank of valgrind's error, lowest first. A bad read is often harmless."""
    return int("Invalid read" in what)


def cause_among(misuses: list[Evidence], death: Evidence) -> Evidence | None:
    """Of the errors that valgrind reported before a death, the one that can have caused it.

    A fault in some library's own code is explained only by an error in that same function.
    """
    signals = ("SIGSEGV", "SIGBUS", "SIGABRT")
    if death.culprit or death.signal not in signals:
        return None
    ours = [each for each in misuses if death.pid in (None, each.pid)]
    if died_in := own_frame(death.native_stack):
        places = ((each, own_frame(each.native_stack)) for each in ours)
        ours = [each for each, at in places if at and at.function == died_in.function]
    return min(ours, key=lambda each: harm(each.message or ""), default=None)
