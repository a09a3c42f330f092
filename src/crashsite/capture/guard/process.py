"""The part of guarding one process that is the same on each platform."""

from __future__ import annotations

from collections import Counter

from crashsite.agent.messages import ModulesLoaded
from crashsite.capture.guard.heap import Block, Heap, Misuse
from crashsite.capture.saved_stack import SavedStack
from crashsite.model import Culprit, CulpritStacks, ThreadStack
from crashsite.model.misuse import culprit_of
from crashsite.stacks.snapshot import Memory

ALIGNMENT, LARGEST, MOST_BLOCKS = 16, 1 << 30, 1 << 16
_RECENT = 1000
"""The blocks whose patterns are checked at the end of a test."""


class CannotGuard(Exception):
    """The process has no allocator that the guard knows."""


class GuardedProcess:
    """Each platform's subclass serves the allocation calls, and catches the misuse of blocks."""

    def __init__(self, pid: int, python: str, heap: Heap, counts: Counter[str]) -> None:
        """`counts` gets the number of blocks that are `guarded` and `unguarded`."""
        self.pid, self.python, self.heap, self._counts = pid, python, heap, counts
        self.culprit: Culprit | None = None
        self.bad_address: int | None = None

    @property
    def memory(self) -> Memory:
        raise NotImplementedError

    def redirect(self, loaded: ModulesLoaded) -> None:
        """Change the import slots of the modules that are new."""
        raise NotImplementedError

    def restore_imports(self) -> None:
        raise NotImplementedError

    def on_signal(self, tid: int, number: int) -> int | None:
        """As `Instrument.on_signal`."""
        raise NotImplementedError

    def fork(self, pid: int) -> GuardedProcess:
        raise NotImplementedError

    def forget(self, tid: int) -> None:
        """A thread has ended."""

    def close(self) -> None:
        """The process has ended."""

    def _stacks(self, saved: SavedStack, *, after_instruction: bool = False) -> ThreadStack:
        raise NotImplementedError

    def check_recent(self) -> bool:
        """Whether one of the last blocks has been written around."""
        return any(map(self._is_damaged, list(self.heap.live.values())[: -_RECENT - 1 : -1]))

    def _is_damaged(self, block: Block) -> bool:
        if misuse := block.damage(self.memory):
            self._report(misuse, "earlier write", None)
        return misuse is not None

    def _report(
        self,
        misuse: Misuse,
        access: str,
        stack: SavedStack | None,
        *,
        after_instruction: bool = False,
    ) -> None:
        if self.culprit:
            return
        block, self.bad_address = misuse.block, misuse.address
        stacks = CulpritStacks(
            stack and self._stacks(stack, after_instruction=after_instruction),
            self._stacks(block.freed) if block and block.freed else None,
            self._stacks(block.allocated) if block else None,
        )
        self.culprit = culprit_of(misuse.bug, access, misuse.position(), stacks)
        self.culprit.guarded = True
