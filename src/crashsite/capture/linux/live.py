"""A traced process that goes on running, and what the tracer can do in it at many stops."""

from __future__ import annotations

import re
from functools import cached_property

from crashsite.capture.linux import procfs, ptrace
from crashsite.capture.saved_stack import SavedStack, StackCopy, save_stack
from crashsite.model import ThreadStack
from crashsite.stacks.cpython import INTERPRETER, FrameReader
from crashsite.stacks.dynamic import DynamicSection
from crashsite.stacks.libdw import LibdwUnwinder
from crashsite.stacks.snapshot import Memory, Module, Registers, Snapshot, Thread


class LiveProcess:
    def __init__(self, pid: int, python: str) -> None:
        """`python` is the interpreter's minor version, such as "12" or "14t"."""
        self.pid, self.python = pid, python
        self.memory = procfs.ProcessMemory(pid)
        self.modules: list[Module] = []
        self._unwinder: LibdwUnwinder | None = None
        self.refresh()

    def close(self) -> None:
        self.memory.close()
        if self._unwinder:
            self._unwinder.close()

    def refresh(self) -> None:
        """Call this when the process may have loaded other modules."""
        self.memory.mapped = procfs.regions(self.pid, anonymous_data=False)
        self.modules = procfs.modules(self.memory)

    def export(self, modules: re.Pattern[str], name: str) -> int | None:
        """The address of a symbol, in the first module whose name matches and that has it."""
        matching = (module for module in self.modules if modules.match(module.name))
        return next(
            filter(None, (DynamicSection(self.memory, m).export(name) for m in matching)), None
        )

    @cached_property
    def _frame_reader(self) -> FrameReader | None:
        runtime = self.export(INTERPRETER, "_PyRuntime")
        return FrameReader.for_linux(self.memory, self.python, runtime) if runtime else None

    def save_stack(self, registers: Registers, *, whole: bool = False) -> SavedStack:
        # `pthread_self` is the address of the thread's own storage.
        ident = registers["fs_base"]
        return save_stack(self.memory, registers, self._frame_reader, ident, whole=whole)

    def unwinder(self, memory: Memory | None = None) -> LibdwUnwinder:
        thread = Thread(self.pid, None, None)
        snapshot = Snapshot(
            "linux",
            ptrace.CPU.name,
            self.pid,
            [thread],
            self.pid,
            self.modules,
            memory or self.memory,
            thread,
        )
        if self._unwinder is None:
            self._unwinder = LibdwUnwinder(snapshot)
        elif self._unwinder.snapshot.modules is self.modules:
            self._unwinder.snapshot = snapshot
        else:
            self._unwinder.update(snapshot)
        return self._unwinder

    def stacks(self, saved: SavedStack, *, after_instruction: bool = False) -> ThreadStack:
        """Unwind and name a saved stack. A watchpoint stops `after_instruction`."""
        registers = dict.fromkeys(ptrace.CPU.registers.split(), 0) | saved.registers
        unwinder = self.unwinder(StackCopy(saved, self.memory))
        addresses = unwinder.walk(registers)
        if after_instruction and addresses:
            addresses[0] = addresses[0][0], addresses[0][0] - 1
        native = [
            frame for frame in self.unwinder().name(addresses) if frame.module or frame.generated
        ]
        reader = self._frame_reader
        return ThreadStack(reader.frames_at(saved.python_frames) if reader else [], native)
