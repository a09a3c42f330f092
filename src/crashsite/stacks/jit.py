"""Name the code that a JIT compiler made, by the list that it keeps for debuggers.

LLVM puts an ELF object for each compiled unit on the list at `__jit_debug_descriptor`, with
the addresses of its sections filled in. gdb's manual describes it as the "JIT Interface".
"""

import re
import struct
from collections.abc import Iterator

from crashsite.binaries import demangle
from crashsite.stacks.snapshot import Memory

COMPILERS = re.compile(r"(?i).*(?:llvm|jit)")
DESCRIPTOR = b"__jit_debug_descriptor"
_OBJECTS = 50_000
_SYMTAB, _FUNC, _RELOCATABLE = 2, 2, 1


def function_at(memory: Memory, descriptor: int, address: int) -> tuple[str, int] | None:
    """The name and start of the function that holds `address`."""
    entry = memory.integer(descriptor + 16)
    for _ in range(_OBJECTS):
        if not entry:
            break
        for name, start, size in _functions(memory, memory.integer(entry + 16), address):
            if start <= address < start + size:
                return demangle(memory.string(name, 1 << 14).decode(errors="replace")), start
        entry = memory.integer(entry)
    return None


def _functions(memory: Memory, image: int, near: int) -> Iterator[tuple[int, int, int]]:
    """The address of the name, the start and the size of each in the section that holds `near`."""
    header = memory.read(image, 64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return
    kind, table, count = struct.unpack("<16xH22xQ12xH2x", header)
    sections = memory.table("<4xI8xQQQI20x", image + table, 64 * count)
    held = {i for i, (_, start, _, size, _) in enumerate(sections) if start <= near < start + size}
    for section_kind, _, offset, length, link in sections if held else ():
        if section_kind == _SYMTAB and link < len(sections):
            for name, info, at, value, size in memory.table("<IBxHQQ", image + offset, length):
                if info & 15 == _FUNC and at in held:
                    base = sections[at][1] if kind == _RELOCATABLE else 0
                    yield image + sections[link][2] + name, base + value, size
