"""One death, put together from its sightings."""

from crashsite.diagnose import BUILT_IN
from crashsite.logs._progress import Place
from crashsite.logs._sighting import STATUS, Sighting, Teller
from crashsite.logs._words import join_words
from crashsite.model import Evidence, NativeFrame

_FIRST_WINS = (
    *("test", "phase", "python_stack", "instruction", "stated_kind", "fault_address", "timeout"),
    *("out_of_memory", "role", "pid", "other_threads"),
)
_SEEN_AS = {"stack-overflow": "segfault", "bus-error": "segfault", "heap-corruption": "abort"}
"""One fault goes by several names: macOS calls a SIGBUS a bad access, as it does a SIGSEGV."""


def manner(evidence: Evidence) -> str | None:
    """Roughly how the process ended, in terms on which all tellers agree."""
    kind = BUILT_IN.signals.get(evidence.signal, "killed") if evidence.signal else None
    kind = kind or BUILT_IN.exit_codes.get(evidence.exit_code or 0)
    return (
        None if kind in (None, "abnormal-exit", "cpp-exception") else _SEEN_AS.get(kind or "", kind)
    )


class Incident:
    def __init__(self, first: Sighting, place: Place, moves: int, writer: str | None) -> None:
        self.evidence = first.evidence
        self.place = place
        self.moves = moves
        """How often the test run had been seen to move when this was last sighted."""
        self.writer = writer
        self.end = first.end
        self.tellers = {first.teller}
        self.noteworthy = first.noteworthy
        self.outlived = first.outlived
        self._then_aborts = first.then_aborts

    @property
    def concluded(self) -> bool:
        """Whether someone outside has seen the process end."""
        return not self.tellers.isdisjoint((*STATUS, Teller.XDIST))

    @property
    def reported(self) -> bool:
        return self.evidence.fatal or self.noteworthy

    def agrees(self, later: Evidence) -> bool:
        """Whether both can be the same end of one process."""
        own, ours, theirs = self.evidence, manner(self.evidence), manner(later)
        if theirs in (None, ours) or own.stated_kind == "timeout":
            return True
        if self._then_aborts and theirs == "abort":
            return True
        if not own.fatal:
            # Only an abort confirms a panic, or a C++ exception on Windows.
            if own.exit_code:
                return theirs == "abort" and own.exit_code == 0xE06D7363
            return (ours is None and theirs == "abort") or not own.message
        if ours is None:
            return not (own.message and theirs == "killed" and not self.concluded)
        # A sanitizer aborts on any fault, and Git Bash turns Windows codes into signals.
        return "Sanitizer" in (own.message or "") or bool(own.exit_code and later.signal)

    def absorb(self, sighting: Sighting, moves: int) -> None:
        own, new = self.evidence, sighting.evidence
        if own.fatal != new.fatal and "exception" in (own.stated_kind, new.stated_kind):
            # An exception ended the child: it is the message of that death.
            own.stated_kind = new.stated_kind = None
            own.exit_code = own.exit_code or (None if own.signal or new.signal else 1)
        if own.fatal and new.stated_kind == "timeout" and manner(own):
            return
        for name in _FIRST_WINS:
            if getattr(own, name) in (None, []) or getattr(own, name) is False:
                setattr(own, name, getattr(new, name))
        sanitized = "Sanitizer" in (own.message or "")
        # The status that follows a death says less than its cause, unless it names a fault.
        told = own.signal or own.exit_code or own.stated_kind or sanitized
        if new.fatal and not told and (manner(new) or not own.fatal):
            own.signal, own.exit_code = new.signal, new.exit_code
        if new.message and not self.concluded and not sanitized:
            own.message = join_words(own.message, new.message)
        own.message = own.message or (new.message if new.stated_kind != "timeout" else None)
        # Where an exception was thrown, or a panic began, says more than what then aborted.
        thrown = Teller.OBSERVER is not sighting.teller and own.native_stack
        if not thrown and _worth(new.native_stack) > _worth(own.native_stack):
            own.native_stack = new.native_stack
        if new.output:
            own.output = f"{own.output or ''}\n{new.output}".strip()
        own.fatal = own.fatal or new.fatal
        self.noteworthy = self.noteworthy or sighting.noteworthy
        self.outlived = sighting.outlived
        self.tellers.add(sighting.teller)
        self.end, self.moves = max(self.end, sighting.end), moves


def _worth(stack: list[NativeFrame]) -> int:
    return sum(bool(frame.module) + bool(frame.function) for frame in stack)
