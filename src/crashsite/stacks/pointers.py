"""Tell from the registers of a fault that it went through freed memory or a dead Python object."""

import re
from typing import Literal

from crashsite.binaries import instruction_at
from crashsite.model import Evidence
from crashsite.stacks.snapshot import Memory, Registers

_FREED_FILL = 0xDDDDDDDDDDDD
"""CPython's debug allocator, and Microsoft's, fill a freed block with 0xDD."""
_NO_ADDRESS = (None, (1 << 64) - 1)
"""What Linux and Windows report for an address that no memory can have."""
_OPERAND = re.compile(r"\[(\w+) ?\+ ?0x([ab])[89ab]\]")
"""An access to a type's flags, which each check such as `PyList_Check` makes."""
_TYPE_OFFSETS = {"a": 8, "b": 24}
"""Where an object has its type. A free-threaded build has both fields 16 bytes further on."""


def bad_pointer(
    memory: Memory, registers: Registers, evidence: Evidence
) -> Literal["freed", "type"] | None:
    address, instruction = evidence.fault_address, evidence.instruction
    if not instruction or (address is None and evidence.signal_code != "SI_KERNEL"):
        return None
    used = [
        value for name, value in registers.items() if re.search(rf"\b{name}\b", instruction.text)
    ]
    # A register may hold the fill as mere data, so the address decides wherever it is known.
    if any(x >> 16 == _FREED_FILL for x in (used if address in _NO_ADDRESS else [address or 0])):
        return "freed"
    operand = _OPERAND.search(instruction.text)
    if not operand or (pointer := registers.get(operand[1])) is None:
        return None
    offset = _TYPE_OFFSETS[operand[2]]
    if _was_just_loaded(memory, registers["pc"], operand[1], offset):
        return "type"
    # Any structure may hold a zero, but another value is there only if it was read from there.
    word = pointer.to_bytes(8, "little")
    objects = (value for value in registers.values() if pointer and 0 < value < 1 << 56)
    return "type" if any(memory.read(value + offset, 8) == word for value in objects) else None


def _was_just_loaded(memory: Memory, pc: int, register: str, offset: int) -> bool:
    """Whether the x86 instruction before `pc` read the register from this offset of a structure."""
    load = rf"mov {register}, qword ptr \[\w+ \+ (?:{offset}|{offset:#x})\]"
    before = (instruction_at(memory.read(pc - size, size), "x86_64") for size in (4, 5))
    return any(each and re.fullmatch(load, each.text) for each in before)
