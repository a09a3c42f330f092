"""What an image holds, whichever format it came from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crashsite.binaries._file import File

Addresses = NDArray[np.int64]


@dataclass
class Image:
    file: File
    is_pe: bool
    is_library: bool
    entry: int
    starts: Addresses
    ends: Addresses
    """The ranges of the functions that have unwind information or a sized symbol."""
    names: dict[int, str]
    """Mangled."""
    exports: dict[int, str]
    imports: dict[int, str]
    """By the slot that the loader fills."""
    slots: Addresses
    targets: Addresses
    """Each slot that points into the image, in order, and where it points."""
    fixed: NDArray[np.bool_]
    """Whether the slot is the linker's own or read-only, so that it always points there."""
    initialisers: list[int]
    """Functions that the loader calls."""

    def pointer(self, slot: int) -> int | None:
        index = int(self.slots.searchsorted(slot))
        found = index < len(self.slots) and self.slots[index] == slot
        return int(self.targets[index]) if found else None

    def fixed_pointer(self, slot: int) -> int | None:
        target = self.pointer(slot)
        return target if target and self.fixed[self.slots.searchsorted(slot)] else None

    def inside(self, addresses: Addresses, kind: str) -> NDArray[np.bool_]:
        """Which addresses lie in a section that is `executable` or `writable`."""
        result = np.zeros(len(addresses), bool)
        for section in self.file.sections:
            if getattr(section, kind):
                result |= (addresses >= section.address) & (
                    addresses < section.address + section.size
                )
        return result


def gather(file: File, addresses: Addresses, dtype: str) -> Addresses:
    """The integer at each address; 0 where the file stores none."""
    result = np.zeros(len(addresses), np.int64)
    if not len(addresses):
        return result
    lowest, highest = addresses.min(), addresses.max()
    for section in file.sections:
        first, count = section.address, section.stored - np.dtype(dtype).itemsize + 1
        if count > 0 and lowest < first + count and highest >= first:
            values: Any = np.ndarray(count, dtype, file.data, section.offset, (1,))
            here: Any = slice(None)
            if lowest < first or highest >= first + count:
                here = np.flatnonzero((addresses >= first) & (addresses < first + count))
            result[here] = values[addresses[here] - first]
    return result


def find(ordered: Addresses, values: Addresses) -> Addresses:
    """The index of each value in `ordered`; -1 where it is absent."""
    if not len(ordered):
        return np.full(len(values), -1)
    index = np.minimum(ordered.searchsorted(values), len(ordered) - 1)
    return np.where(ordered[index] == values, index, -1)
