"""What one log shows."""

from msgspec import Struct

from crashsite.diagnose import BUILT_IN, Knowledge, Masking, diagnose
from crashsite.model import Crash, Environment, Evidence

NOT_TEXT, UNREADABLE = "not text", "unreadable"


class Log(Struct, kw_only=True):
    name: str
    evidence: list[Evidence] = []
    """One for each incident, in order. What `crashsite run` diagnosed is a `Crash` already."""
    environment: Environment | None = None
    notes: list[str] = []
    """What else a reader must know, such as that the log just stops."""
    unread: str | None = None
    """Why some of it was not read, and so may hide a crash: cut short, not text or unreadable."""
    stops: bool = False
    """Whether it ends in the middle of a test run, with no crash to explain that."""

    def crashes(
        self, knowledge: Knowledge = BUILT_IN, masking: Masking | None = None
    ) -> list[Crash]:
        # The line that `run` prints in CI holds too few frames to be diagnosed again.
        return [
            (masking.record(each) if masking else each)
            if isinstance(each, Crash)
            else diagnose(each, self.environment, knowledge, masking)
            for each in self.evidence
        ]
