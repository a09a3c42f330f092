"""What a reader returns: one telling of a death."""

from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct

from crashsite.logs._lines import Line, Window
from crashsite.model import Environment, Evidence, PythonFrame


class Teller(Enum):
    """Who tells of the death. One incident is often told by several, mostly in this order."""

    RUNTIME = auto()
    """The dying message."""
    HANDLER = auto()
    """A sanitizer or a signal handler, with a native stack."""
    PYTHON = auto()
    """faulthandler or pytest-timeout."""
    OBSERVER = auto()
    """A debugger or the system, perhaps much later."""
    SHELL = auto()
    """Once for each death."""
    WRAPPER = auto()
    """Each program that passes the status on."""
    PARENT = auto()
    """A program that outlives its child."""
    XDIST = auto()
    FAILURE = auto()
    """pytest's report of a test that failed."""
    RECORD = auto()
    """`crashsite run` tells of each crash in up to three ways, of which this is the fullest."""
    REPORT = auto()
    SUMMARY = auto()


DYING = (Teller.RUNTIME, Teller.HANDLER, Teller.PYTHON)
STATUS = (Teller.SHELL, Teller.WRAPPER, Teller.PARENT)
OWN = (Teller.RECORD, Teller.REPORT, Teller.SUMMARY)


class Sighting(Struct):
    teller: Teller
    evidence: Evidence
    """It is `fatal` only if this sighting alone proves a death."""
    start: int
    end: int
    lead: str = ""
    """What stands before it on its first line."""
    noteworthy: bool = False
    """Whether to report it even if nothing died."""
    outlived: bool = False
    """Whether the process is seen to go on."""
    then_aborts: bool = False
    """Whether its teller ends the process by an abort, whatever the fault was."""
    final: bool = False
    """Whether it is the status of a whole CI step."""
    test_stack: list[PythonFrame] = []
    """Of the thread that runs the test, which need not be the one that died."""
    worker: str | None = None
    also: list[str | None] = []
    """Further tests that it names."""
    environment: Environment | None = None


Reader = Callable[[Window, Line], Sighting | None]
