"""A binary as functions: what each one calls, refers to, and needs of the CPU."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from crashsite.audit._links import Links, between, distinct
from crashsite.binaries import scan
from crashsite.binaries.image import Addresses, Image, find, gather

_Events = dict[str | tuple[str, ...] | None, Addresses]
_EMPTY = np.zeros(0, np.int64)
# The opcode bytes that write to their memory operand: or, mov, movups, setcc and their kin.
_STORES = [*b"\x08\x09\x11\x21\x29\x7f\x86\x87\x88\x89\xb1\xc6\xc7\xd6", *range(0x90, 0xA0)]
_ARITHMETIC, _COMPARE, _LEA, _INDIRECT = (0x80, 0x81, 0x83), 7, 0x8D, 0xFF
_STUBS = (b"\xff\x25", b"\xf3\x0f\x1e\xfa\xff\x25", b"\xf3\x0f\x1e\xfa\xf2\xff\x25")


class Program:
    """Functions are numbered in order of address; -1 is none."""

    def __init__(self, image: Image, features: frozenset[str]) -> None:
        self.image, self.features = image, features
        self.starts, self.ends = _disjoint(image.starts, image.ends)
        self._code_ends: dict[int, int] = {}
        self.unlisted: set[int] = set()
        """The starts of functions whose ends are only guessed."""
        events = self._scan()
        file = image.file
        calls, jumps, short = events[scan.CALL], events[scan.JUMP], events[scan.SHORT_JUMP]
        called = calls + 5 + gather(file, calls + 1, "<i4")
        jumped = jumps + 5 + gather(file, jumps + 1, "<i4")
        skipped = short + 2 + gather(file, short + 1, "i1")

        at = np.concatenate([events[event] for event in scan.RIP.values()])
        tails = np.repeat(list(scan.RIP), [len(events[event]) for event in scan.RIP.values()])
        to = at + 5 + tails + gather(file, at + 1, "<i4")
        opcode, digit = gather(file, at - 1, "u1"), gather(file, at, "u1") >> 3
        store = np.isin(opcode, _STORES) | (np.isin(opcode, _ARITHMETIC) & (digit != _COMPARE))
        slot = find(image.slots[image.fixed], to)
        loaded = (slot >= 0) & (opcode != _LEA)
        to[loaded] = image.targets[image.fixed][slot[loaded]]
        goes = loaded & (opcode == _INDIRECT)
        taken = (opcode == _LEA) | (loaded & ~goes)

        named = np.array([*image.names, *image.exports, *image.initialisers], np.int64)
        tail_called = jumped[(self.holding(jumps) >= 0) & self._leaves(jumps, jumped)]
        self._fill_gaps(np.concatenate((called, tail_called, to[taken], image.targets, named)))

        origins, goals = [calls, at[goes]], [find(self.starts, called), self.holding(to[goes])]
        for sites, targets in ((jumps, jumped), (short, skipped)):
            away = self._leaves(sites, targets)
            origins.append(sites[away])
            goals.append(self.holding(targets[away]))
        self.calls = Links.of(self.holding(np.concatenate(origins)), np.concatenate(goals))
        self.callers = self.calls.reversed()
        users = self.holding(at)
        self.uses = Links.of(users, to)
        """From functions to the addresses that they refer to; `stores` and `takes` are parts."""
        self.stores = Links.of(users[store], to[store])
        self.takes = Links.of(users[taken], to[taken])
        self.cpuid = self._holders(events[scan.CPUID])

        self._lacking = {
            event: found
            for event, found in events.items()
            if isinstance(event, tuple) and len(found)
        }
        holders = {event: self._holders(found) for event, found in self._lacking.items()}
        self.needy: set[int] = set().union(*holders.values())
        """The functions with an instruction that the CPU lacks, or with data that looks like one."""
        self.avx512: set[int] = set().union(
            *(f for e, f in holders.items() if e[0].startswith("avx512"))
        )
        self.wide: set[int] = set().union(*(f for e, f in holders.items() if scan.WIDE in e))

    def holding(self, addresses: Addresses) -> Addresses:
        index = self.starts.searchsorted(addresses, "right") - 1
        return np.where(addresses < np.append(self.ends, -1)[index], index, -1)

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
        callees = self.calls.at(function) if self.is_stub(function) else []
        return callees[0] if callees else function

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

    def _leaves(self, sites: Addresses, targets: Addresses) -> Addresses:
        """Whether each jump, of some that are in order, goes out of its function."""
        counts = np.diff(sites.searchsorted(self.starts), prepend=0, append=len(sites))
        low = np.repeat(np.append(0, self.starts), counts)
        leaves: Addresses = (targets < low) | (
            targets >= np.repeat(np.append(0, self.ends), counts)
        )
        return leaves

    def _scan(self) -> _Events:
        scanner, image = scan.scanner(self.features), self.image
        parts = defaultdict(list)
        known = distinct(np.append(self.starts, np.array([*image.names, *image.exports], np.int64)))
        for section in sorted(image.file.sections):
            if section.executable and section.stored:
                code = np.frombuffer(image.file.data, np.uint8, section.stored, section.offset)
                for offsets, kinds in scanner.scan(code, known - section.address):
                    ordered = offsets[np.argsort(kinds, kind="stable")] + section.address
                    for kind, part in enumerate(np.split(ordered, np.bincount(kinds).cumsum())):
                        parts[kind].append(part)
        events = {e: np.concatenate([_EMPTY, *parts[k]]) for k, e in enumerate(scanner.events)}
        parts.clear()
        if image.is_pe:
            self._drop_jump_tables(events)
        return events

    def _drop_jump_tables(self, events: _Events) -> None:
        """MSVC puts a function's jump tables at its end, where they would decode as anything."""
        at = events[scan.TABLE]
        tables, users = gather(self.image.file, at + 1, "<u4"), self.holding(at)
        own = (users >= 0) & (tables > at) & (self.holding(tables) == users)
        code_ends = self.ends.copy()
        np.minimum.at(code_ends, users[own], tables[own])
        cut = code_ends < self.ends
        self._code_ends = dict(zip(self.starts[cut].tolist(), code_ends[cut].tolist(), strict=True))
        lows, highs = code_ends[cut], self.ends[cut]
        for event, found in events.items():
            if len(inside := between(found.searchsorted(lows), found.searchsorted(highs))):
                events[event] = np.delete(found, inside)

    def _fill_gaps(self, entered: Addresses) -> None:
        """Add the functions that no table lists: leaves on Windows, assembly, the PLT's stubs."""
        image = self.image
        entered = distinct(entered)
        entered = entered[image.inside(entered, "executable") & (find(self.starts, entered) < 0)]
        head = gather(image.file, entered, "<i8")
        stubs = np.any([head % 256 ** len(s) == int.from_bytes(s, "little") for s in _STUBS], 0)
        new = entered[stubs | (self.holding(entered) < 0)]
        limits = np.array(
            sorted(s.address + s.size for s in image.file.sections if s.executable), np.int64
        )
        ends = np.concatenate((self.ends, limits[limits.searchsorted(new, "right")]))
        self.starts, self.ends = _disjoint(np.concatenate((self.starts, new)), ends)
        self.unlisted = set(new.tolist())


def _disjoint(starts: Addresses, ends: Addresses) -> tuple[Addresses, Addresses]:
    order = np.lexsort((-ends, starts))
    order = order[(starts[order] >= 0) & (starts[order] < ends[order])]
    order = order[np.diff(starts[order], prepend=-1) != 0]
    starts, ends = starts[order], ends[order]
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    return starts, ends
