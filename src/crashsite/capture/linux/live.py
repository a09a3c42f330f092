"""A traced process that goes on running, and what the tracer can do in it at many stops."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from crashsite.capture.linux import procfs, ptrace
from crashsite.model import ThreadStack
from crashsite.stacks.cpython import FrameReader
from crashsite.stacks.dynamic import DynamicSection
from crashsite.stacks.libdw import LibdwUnwinder
from crashsite.stacks.snapshot import Memory, Module, Region, Registers, Snapshot, Thread

_SAVED_STACK, _SAVED_PYTHON_FRAMES = 2048, 6
_WHOLE_STACK, _ALL_PYTHON_FRAMES = 1 << 17, 200
_UNWOUND = ("pc", "sp", "rbp", "rbx", "r12", "r13", "r14", "r15")
_INTERPRETER = re.compile(r"(?:lib)?python")


class SavedStack(NamedTuple):
    """Enough of a thread to give its innermost frames later. It takes microseconds to save."""

    registers: tuple[int, ...]
    stack: bytes
    python_frames: list[tuple[int, int]]


class _StackCopy(Memory):
    """The memory that an unwinder sees for a saved stack."""

    def __init__(self, start: int, data: bytes, process: Memory) -> None:
        self._start, self._data, self._process = start, data, process

    def read(self, address: int, size: int) -> bytes:
        return self._data[address - self._start :][:size] if address >= self._start else b""

    def regions(self) -> Sequence[Region]:
        return self._process.regions()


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
        runtime = self.export(_INTERPRETER, "_PyRuntime")
        return FrameReader.for_linux(self.memory, self.python, runtime) if runtime else None

    def save_stack(self, registers: Registers, *, whole: bool = False) -> SavedStack:
        reader, most = self._frame_reader, _ALL_PYTHON_FRAMES if whole else _SAVED_PYTHON_FRAMES
        return SavedStack(
            tuple(map(registers.__getitem__, _UNWOUND)),
            self.memory.read(registers["sp"], _WHOLE_STACK if whole else _SAVED_STACK),
            # `pthread_self` is the address of the thread's own storage.
            reader.positions(registers["fs_base"], most) if reader else [],
        )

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
        registers = dict.fromkeys(ptrace.CPU.registers.split(), 0) | dict(
            zip(_UNWOUND, saved.registers, strict=True)
        )
        unwinder = self.unwinder(_StackCopy(registers["sp"], saved.stack, self.memory))
        addresses = unwinder.walk(registers)
        if after_instruction and addresses:
            addresses[0] = addresses[0][0], addresses[0][0] - 1
        native = [
            frame for frame in self.unwinder().name(addresses) if frame.module or frame.generated
        ]
        reader = self._frame_reader
        return ThreadStack(reader.frames_at(saved.python_frames) if reader else [], native)
