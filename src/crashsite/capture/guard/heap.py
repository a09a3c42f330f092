"""Where guarded blocks lie, and what it means when an address near one is used.

Each block has its own pages, with unmapped ones on both sides, and its address is never used
again. The bytes of those pages around the block hold a pattern, so that a write to them is found.

Code that we have not redirected may pass a block to glibc's `free`. That looks up the block's
arena at the start of the surrounding 32 or 64 MB, which we leave unmapped: it faults there before
it has changed anything, and the tracer finishes the call.
"""

from __future__ import annotations

import struct
from bisect import bisect
from typing import Literal, NamedTuple

from crashsite.capture.saved_stack import SavedStack
from crashsite.model import Bug
from crashsite.model.misuse import BlockPosition
from crashsite.stacks.snapshot import Memory

PAGE = 4096
ARENA, ARENA_END = 0x2000_0000_0000, 0x4000_0000_0000
"""Neither Linux nor Windows puts anything of its own in this range."""
WINDOW, _USABLE = 64 << 20, 32 << 20
_GAP = 32 * PAGE
_REMEMBERED = 20_000
"""Freed blocks whose stacks are kept."""
_FILL = b"\xab"
_BEFORE = _FILL * 56 + struct.pack("<Q", 0xABABABAB_AB5)
"""It ends in a chunk header by which glibc takes the block to be large, and of another arena."""
_AFTER = 64

Placement = Literal["end", "start"]


class Block(NamedTuple):
    address: int
    size: int
    start: int
    end: int
    """Its pages go from `start` to `end`."""
    allocated: SavedStack
    freed: SavedStack | None = None

    def patterns(self) -> list[tuple[int, bytes]]:
        """The bytes before and after it, each with their address."""
        before = min(self.address - self.start, len(_BEFORE))
        after = self.address + self.size
        found = (self.address - before, _BEFORE[len(_BEFORE) - before :])
        return [x for x in (found, (after, _FILL * min(self.end - after, _AFTER))) if x[1]]

    def damage(self, memory: Memory) -> Misuse | None:
        """A changed byte of the patterns around it: the one that is nearest."""
        for address, pattern in reversed(self.patterns()):
            found = memory.read(address, len(pattern))
            if found != pattern and len(found) == len(pattern):
                changed = [address + i for i, byte in enumerate(found) if byte != pattern[i]]
                if address < self.address:
                    return Misuse("underflow", self, changed[-1])
                return Misuse("overflow", self, changed[0])
        return None


class Misuse(NamedTuple):
    """A bad use of the heap. The block is None if it was freed too long ago."""

    bug: Bug
    block: Block | None
    address: int

    def position(self) -> BlockPosition | None:
        if self.block is None:
            return None
        offset, size = self.address - self.block.address, self.block.size
        if offset < 0:
            return BlockPosition(-offset, "before", size)
        if offset >= size:
            return BlockPosition(offset - size, "after", size)
        return BlockPosition(offset, "inside", size)


class Heap:
    """The guarded blocks of one process."""

    def __init__(self, placement: Placement, exact_size: int | None) -> None:
        """Blocks of `exact_size` end where their page does, even if that costs their alignment."""
        self._placement, self._exact_size = placement, exact_size
        self.live: dict[int, Block] = {}
        self.freed: dict[int, Block] = {}
        self.next = self.limit = ARENA
        """The part of the mapped memory that no block has used yet."""

    def copy(self) -> Heap:
        twin = Heap(self._placement, self._exact_size)
        twin.live, twin.freed = self.live.copy(), self.freed.copy()
        twin.next, twin.limit = self.next, self.limit
        return twin

    def next_range(self, size: int, alignment: int) -> tuple[int, int]:
        """The start and length of the memory to map next, for a block that does not fit."""
        start = self.limit - self.limit % WINDOW + WINDOW + _GAP
        return start, max(_USABLE - 2 * _GAP, _pages(size + 2 * alignment) + 2 * _GAP + PAGE)

    def place(self, size: int, alignment: int, allocated: SavedStack) -> Block | None:
        """Add a block, if it fits. The caller unmaps the memory from its end to `next`."""
        start, length = self.next, max(size, 1)
        if self._placement == "start" and alignment <= PAGE:
            address, end = start, start + _pages(length)
        else:
            alignment = 1 if size == self._exact_size else alignment
            lowest = -(-(start + len(_BEFORE)) // alignment) * alignment
            end = _pages(lowest + length)
            address = (end - length) // alignment * alignment
        if end + _GAP > self.limit or address % WINDOW >= _USABLE:
            return None
        self.next = end + _GAP
        self.live[address] = block = Block(address, size, start, end, allocated)
        return block

    def release(self, block: Block, freed: SavedStack) -> None:
        del self.live[block.address]
        self.freed[block.address] = block._replace(freed=freed)
        if len(self.freed) > 2 * _REMEMBERED:
            self.freed = dict(list(self.freed.items())[_REMEMBERED:])

    def block_at(self, address: int) -> Block | None:
        return self.live.get(address) or self.freed.get(address)

    def misuse_at(self, address: int) -> Misuse | None:
        """What a fault at this address was. None if it is not near any block that we gave out."""
        if not ARENA + WINDOW <= address < self.next:
            return None
        blocks = sorted([*self.live.values(), *self.freed.values()], key=lambda block: block.start)
        after = bisect(blocks, address, key=lambda block: block.start)
        near = blocks[max(after - 1, 0) : after + 1]
        block = min(near, key=lambda b: max(b.start - address, address - b.end), default=None)
        if block is None or max(block.start - address, address - block.end) > _GAP // 2:
            is_unused = address % _USABLE < _GAP or len(self.freed) < _REMEMBERED
            return None if is_unused else Misuse("use-after-free", None, address)
        if block.freed:
            return Misuse("use-after-free", block, address)
        return Misuse("underflow" if address < block.address else "overflow", block, address)


def _pages(size: int) -> int:
    return -(-size // PAGE) * PAGE
