"""The JSON object that `run` and `explain` write."""

from msgspec import UNSET, Struct, UnsetType

from crashsite.model._crash import Crash
from crashsite.model._environment import Environment

RECORD_MARK = "crashsite-record/1 "
MASK = "<redacted>"
"""What stands in a record in place of a secret."""


class Findings(Struct, kw_only=True):
    schema: int = 1
    crashes: list[Crash] = []
    notes: list[str] = []
    """What a reader must know besides: what was lost, or could not be seen."""
    command: list[str] | None = None
    exit_status: int | None = None
    """None until the run has ended."""
    environment: Environment | None = None
    unread: list[str] | UnsetType = UNSET
    """The files that were not read, or not to their end. Left out if there are none."""


class Record(Struct):
    """One crash as `run` prints it in a CI log, after `RECORD_MARK`."""

    crash: Crash
    environment: Environment | None = None
