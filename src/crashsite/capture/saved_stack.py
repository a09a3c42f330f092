"""Keep a thread's stack as it is now, to unwind it only if that proves to be needed."""

from collections.abc import Sequence
from typing import NamedTuple

from crashsite.stacks.cpython import FrameReader
from crashsite.stacks.snapshot import Memory, Module, Region, Registers

_SAVED_STACK, _SAVED_PYTHON_FRAMES = 2048, 6
_WHOLE_STACK, _ALL_PYTHON_FRAMES = 1 << 17, 200
_UNWOUND = ("pc", "sp", "rbp", "rbx", "r12", "r13", "r14", "r15")


class SavedStack(NamedTuple):
    """Enough of a thread to give its innermost frames later. It takes microseconds to save."""

    values: tuple[int, ...]
    stack: bytes
    python_frames: list[tuple[int, int]]

    @property
    def registers(self) -> Registers:
        return dict(zip(_UNWOUND, self.values, strict=True))


def save_stack(
    memory: Memory, registers: Registers, reader: FrameReader | None, ident: int, *, whole: bool
) -> SavedStack:
    """`ident` is the number by which Python knows the thread."""
    most = _ALL_PYTHON_FRAMES if whole else _SAVED_PYTHON_FRAMES
    return SavedStack(
        tuple(map(registers.__getitem__, _UNWOUND)),
        memory.read(registers["sp"], _WHOLE_STACK if whole else _SAVED_STACK),
        reader.positions(ident, most) if reader else [],
    )


class StackCopy(Memory):
    """The memory that an unwinder sees for a saved stack: that stack, and these modules."""

    def __init__(self, saved: SavedStack, process: Memory, modules: Sequence[Module] = ()) -> None:
        self._start, self._data = saved.registers["sp"], saved.stack
        self._process, self._modules = process, modules

    def read(self, address: int, size: int) -> bytes:
        if any(module.holds(address) for module in self._modules):
            return self._process.read(address, size)
        return self._data[address - self._start :][:size] if address >= self._start else b""

    def regions(self) -> Sequence[Region]:
        return self._process.regions()

    def region_at(self, address: int) -> Region | None:
        return self._process.region_at(address)
