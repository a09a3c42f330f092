"""Tell from the registers of a fault that it went through freed memory or a dead Python object."""

import re
from typing import Literal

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
    # Many structures hold a zero, so a null type counts only where its flags are being tested.
    if pointer == 0 and not instruction.text.startswith("test"):
        return None
    word, offset = pointer.to_bytes(8, "little"), _TYPE_OFFSETS[operand[2]]
    objects = (
        value for value in registers.values() if value and value % 8 == 0 and value < 1 << 56
    )
    return "type" if any(memory.read(value + offset, 8) == word for value in objects) else None
