"""Read the sections of a binary by address. ELF and PE files have this in common."""

import mmap
import struct
import sys
from typing import Any, NamedTuple

MALFORMED = (struct.error, ValueError, IndexError, OverflowError)
"""What reading a damaged file raises."""


class Unsupported(Exception):
    """A sound binary of a kind that is not read. The text names the kind."""


class Section(NamedTuple):
    address: int
    """Relative to the image base, like every address in this package."""
    size: int
    offset: int
    stored: int
    """How many of its bytes are in the file."""
    executable: bool
    writable: bool


class BinaryFile:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.sections: list[Section] = []

    def slice(self, offset: int, size: int) -> bytes:
        self.expect(offset, size)
        return self.data[offset : offset + size]

    def expect(self, offset: int, size: int) -> None:
        if size and offset + size > len(self.data):
            raise ValueError(f"it ends at byte {len(self.data):,} of at least {offset + size:,}")

    def fields(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.slice(offset, struct.calcsize(layout)))

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address: fewer than `size` where the section ends."""
        for section in self.sections:
            if 0 <= (skip := address - section.address) < section.stored:
                return self.slice(section.offset + skip, min(size, section.stored - skip))
        return b""

    def release(self) -> None:
        """Stop holding the pages that have been read; they come back when they are needed."""
        if sys.platform != "win32":
            self.data.madvise(mmap.MADV_DONTNEED)

    def string(self, address: int) -> str:
        return text(self.read(address, 4096))


def text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
