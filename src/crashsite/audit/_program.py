"""A binary as functions: what each one calls, refers to, and needs of the CPU."""

from collections.abc import Iterable

import numpy as np

from crashsite.audit._events import read_events
from crashsite.audit._links import Links, distinct, holding
from crashsite.binaries import scan
from crashsite.binaries.image import Addresses, Image, find, gather

# The opcode bytes that write to their memory operand: or, mov, movups, setcc and their kin.
_STORES = [*b"\x08\x09\x11\x21\x29\x7f\x86\x87\x88\x89\xb1\xc6\xc7\xd6", *range(0x90, 0xA0)]
_ARITHMETIC, _COMPARE, _LEA, _INDIRECT = (0x80, 0x81, 0x83), 7, 0x8D, 0xFF
_STUBS = (b"\xff\x25", b"\xf3\x0f\x1e\xfa\xff\x25", b"\xf3\x0f\x1e\xfa\xf2\xff\x25")


class Program:
    """Functions are numbered in order of address; -1 is none."""

    def __init__(self, image: Image, features: frozenset[str]) -> None:
        self.image, self.features = image, features
        self.starts, self.ends = _disjoint(image.starts, image.ends)
        events = read_events(image, features, self.starts, self.ends)
        self._code_ends = events.code_ends
        self.unlisted: set[int] = set()
        """The starts of functions whose ends are only guessed."""
        calls, called = events.calls
        jumps, jumped = events.jumps

        at, to, opcode, digit = events.references
        store = np.isin(opcode, _STORES) | (np.isin(opcode, _ARITHMETIC) & (digit != _COMPARE))
        slot = find(image.slots[image.fixed], to)
        loaded = (slot >= 0) & (opcode != _LEA)
        to[loaded] = image.targets[image.fixed][slot[loaded]]
        goes = loaded & (opcode == _INDIRECT)
        taken = (opcode == _LEA) | (loaded & ~goes)

        named = np.array([*image.names, *image.exports, *image.initialisers], np.int64)
        self._fill_gaps(np.concatenate((called, to[taken], image.targets, named)))
        jumpers = self.holding(jumps)
        self._fill_gaps(jumped[(jumpers >= 0) & (jumpers != self.holding(jumped))])

        sources = self.holding(np.concatenate((calls, jumps, at[goes])))
        callees = find(self.starts, np.concatenate((called, jumped, to[goes])))
        self.calls = Links.of(sources[sources != callees], callees[sources != callees])
        self.callers = self.calls.reversed()
        users = self.holding(at)
        self.uses = Links.of(users, to)
        """From functions to the addresses that they refer to; `stores` and `takes` are parts."""
        self.stores = Links.of(users[store], to[store])
        self.takes = Links.of(users[taken], to[taken])
        self.cpuid = self._holders(events.cpuid)

        self._lacking = events.lacking
        holders = {event: self._holders(found) for event, found in self._lacking.items()}
        self.needy: set[int] = set().union(*holders.values())
        """The functions with an instruction that the CPU lacks, or data that looks like one."""
        self.avx512: set[int] = set().union(
            *(f for e, f in holders.items() if e[0].startswith("avx512"))
        )
        self.wide: set[int] = set().union(*(f for e, f in holders.items() if scan.WIDE in e))

    def holding(self, addresses: Addresses) -> Addresses:
        return holding(self.starts, self.ends, addresses)

    def starting(self, addresses: Iterable[int]) -> set[int]:
        return set(find(self.starts, np.fromiter(addresses, np.int64)).tolist()) - {-1}

    def span(self, function: int) -> tuple[int, int]:
        return int(self.starts[function]), int(self.ends[function])

    def size(self, function: int) -> int:
        return int(self.ends[function] - self.starts[function])

    def code(self, function: int) -> bytes:
        start, end = self.span(function)
        return self.image.file.read(start, self._code_ends.get(start, end) - start)

    def name(self, function: int) -> str:
        return self.image.names.get(int(self.starts[function]), "")

    def is_stub(self, function: int) -> bool:
        """Whether it only jumps through a slot, as the way to an import does."""
        return self.image.file.read(int(self.starts[function]), 8).startswith(_STUBS)

    def behind_stub(self, function: int) -> int:
        slots = self.uses.at(function) if self.is_stub(function) else ()
        return min(self.starting(slots), default=function)

    def true_callers(self, function: int) -> list[int]:
        stubs = [caller for caller in self.callers.at(function) if self.is_stub(caller)]
        return sorted(self.callers.from_any([function, *stubs]).difference(stubs))

    def start_up(self) -> set[int]:
        """On Windows, the runtime's entry point and all that it calls directly."""
        return self.calls.closure(self.starting([self.image.entry] if self.image.is_pe else []))

    def suspects(self, function: int) -> list[int]:
        """An address within each of the function's instructions that the CPU may lack."""
        span = np.array(self.span(function))
        parts = self._lacking.values() if function in self.needy else ()
        return [at for part in parts for at in part[slice(*part.searchsorted(span))].tolist()]

    def _holders(self, ordered: Addresses) -> set[int]:
        if len(ordered) < len(self.starts):
            return set(distinct(self.holding(ordered)).tolist()) - {-1}
        holds = ordered.searchsorted(self.starts) < ordered.searchsorted(self.ends)
        return set(np.flatnonzero(holds).tolist())

    def _fill_gaps(self, entered: Addresses) -> None:
        """Add the functions that no table lists: leaves on Windows, assembly, the PLT's stubs."""
        image = self.image
        entered = distinct(entered)
        entered = entered[image.inside(entered, "executable") & (find(self.starts, entered) < 0)]
        head = gather(image.file, entered, "<i8")
        stubs = np.any([head % 256 ** len(s) == int.from_bytes(s, "little") for s in _STUBS], 0)
        holders = self.holding(entered)
        guessed = (
            find(np.array(sorted(self.unlisted), np.int64), np.append(self.starts, -1)[holders])
            >= 0
        )
        new = entered[stubs | (holders < 0) | guessed]
        limits = np.array(
            sorted(s.address + s.size for s in image.file.sections if s.executable), np.int64
        )
        ends = np.concatenate((self.ends, limits[limits.searchsorted(new, "right")]))
        self.starts, self.ends = _disjoint(np.concatenate((self.starts, new)), ends)
        self.unlisted.update(new.tolist())


def _disjoint(starts: Addresses, ends: Addresses) -> tuple[Addresses, Addresses]:
    order = np.lexsort((-ends, starts))
    order = order[(starts[order] >= 0) & (starts[order] < ends[order])]
    order = order[np.diff(starts[order], prepend=-1) != 0]
    starts, ends = starts[order], ends[order]
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    return starts, ends
