"""Search a process's memory for pointers, and so for the functions that Python can call."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from crashsite.binaries.image import read_image
from crashsite.capture.linux import procfs
from crashsite.capture.linux.live import LiveProcess
from crashsite.stacks.snapshot import Module, Region

_PAGE, _PIECE = 4096, 1 << 22
_PRESENT_OR_SWAPPED = 62
_CONVENTIONS = (0x1, 0x2, 0x3, 0x4, 0x8, 0x80, 0x82, 0x282)
_BINDING_FLAGS = 0x70


class NativeFunction(NamedTuple):
    address: int
    module: Module
    methods: frozenset[str]
    """Its names in tables of methods. A method borrows its arguments and returns a new object."""

    @property
    def key(self) -> str:
        """What identifies it in another run."""
        return f"{self.module.path}+{self.address - self.module.base:x}"


def find_pointers(process: LiveProcess, targets: Collection[int]) -> dict[int, int]:
    """Each place outside the main thread's stack that holds one of these addresses."""
    found: dict[int, int] = {}
    wanted = np.array(sorted(targets), np.uint64)
    for region in procfs.regions(process.pid) if targets else ():
        constant = region.permissions.startswith("r--") and ".so" in region.path
        if region.path != "[stack]" and (constant or region.permissions == "rw-p"):
            for start, size in _used_pieces(process.pid, region):
                data = process.memory.read(start, size)
                words = np.frombuffer(data, np.uint64, len(data) // 8)
                near = np.flatnonzero((words >= wanted[0]) & (words <= wanted[-1]))
                hits = near[wanted[wanted.searchsorted(words[near])] == words[near]]
                found.update(zip((start + 8 * hits).tolist(), words[hits].tolist(), strict=True))
    return found


def _used_pieces(pid: int, region: Region) -> Iterator[tuple[int, int]]:
    """Libraries reserve gigabytes that they never touch."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pages:
        for start in range(region.start, region.end, _PIECE):
            pages.seek(start // _PAGE * 8)
            rows = pages.read(min(_PIECE, region.end - start) // _PAGE * 8)
            if len(used := np.flatnonzero(np.frombuffer(rows, np.uint64) >> _PRESENT_OR_SWAPPED)):
                yield start + int(used[0]) * _PAGE, int(used[-1] - used[0] + 1) * _PAGE


def callable_functions(process: LiveProcess, modules: list[Module]) -> list[NativeFunction]:
    """The functions whose address is stored somewhere, as that of each method and slot is."""
    owners = {m.base + start: m for m in modules for start in read_image(m.path).starts.tolist()}
    names: dict[int, set[str]] = {}
    for place, address in find_pointers(process, owners).items():
        methods = names.setdefault(address, set())
        if process.memory.integer(place + 8, 4) & ~_BINDING_FLAGS in _CONVENTIONS:
            name = process.memory.string(process.memory.integer(place - 8), 200)
            if name.isascii() and name.decode().isidentifier():
                methods.add(name.decode())
    return [NativeFunction(at, owners[at], frozenset(found)) for at, found in names.items()]
