"""Split a binary into functions, and find what each calls, refers to and needs of the CPU."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from crashsite.audit.graph import Graph, between, distinct, holding, ordered
from crashsite.binaries import scan
from crashsite.binaries.image import Addresses, Image, find, gather

# The opcode bytes that write to their memory operand: or, mov, movups, setcc and their kin.
_STORES = [*b"\x08\x09\x11\x21\x29\x7f\x86\x87\x88\x89\xb1\xc6\xc7\xd6", *range(0x90, 0xA0)]
_ARITHMETIC, _COMPARE, _LEA, _INDIRECT = (0x80, 0x81, 0x83), 7, 0x8D, 0xFF
_STUBS = (b"\xff\x25", b"\xf3\x0f\x1e\xfa\xff\x25", b"\xf3\x0f\x1e\xfa\xf2\xff\x25")
_EMPTY = np.zeros(0, np.int64)
_LARGE = 32 << 20


class Program:
    """The functions of a binary, with their calls and references.

    Functions are numbered in order of address, and -1 stands for none.
    """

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
        self.calls = Graph.of(sources[sources != callees], callees[sources != callees])
        self.callers = self.calls.reversed()
        users = self.holding(at)
        self.uses = Graph.of(users, to)
        """From functions to the addresses that they refer to; `stores` and `takes` are parts."""
        self.stores = Graph.of(users[store], to[store])
        self.takes = Graph.of(users[taken], to[taken])
        self.cpuid = self._holders(events.cpuid)

        self._lacking = events.lacking
        holders = {event: self._holders(found) for event, found in self._lacking.items()}
        self.needs_more: set[int] = set().union(*holders.values())
        """The functions with an instruction that the CPU lacks, or data that looks like one."""
        self.avx512 = {f for e, fs in holders.items() if e[0].startswith("avx512") for f in fs}
        self.wide = {f for e, fs in holders.items() if scan.WIDE in e for f in fs}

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
        parts = self._lacking.values() if function in self.needs_more else ()
        return [at for part in parts for at in part[slice(*part.searchsorted(span))].tolist()]

    def _holders(self, addresses: Addresses) -> set[int]:
        """Return the functions that hold any of these sorted addresses."""
        if len(addresses) < len(self.starts):
            return set(distinct(self.holding(addresses)).tolist()) - {-1}
        holds = addresses.searchsorted(self.starts) < addresses.searchsorted(self.ends)
        return set(np.flatnonzero(holds).tolist())

    def _fill_gaps(self, entered: Addresses) -> None:
        """Add the functions that no table lists: leaves on Windows, assembly, the PLT's stubs."""
        image = self.image
        entered = distinct(entered)
        entered = entered[image.inside(entered, "executable") & (find(self.starts, entered) < 0)]
        head = gather(image.file, entered, "<i8")
        stubs = np.any([head % 256 ** len(s) == int.from_bytes(s, "little") for s in _STUBS], 0)
        holders = self.holding(entered)
        guessed = find(ordered(self.unlisted), np.append(self.starts, -1)[holders]) >= 0
        new = entered[stubs | (holders < 0) | guessed]
        limits = ordered(s.address + s.size for s in image.file.sections if s.executable)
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


class Events(NamedTuple):
    """The instructions that a scan of all code finds. Each is given by an address within it."""

    calls: Addresses
    jumps: Addresses
    """Two rows each: from and to. Jumps within a listed function are left out."""
    references: Addresses
    """Four rows: from, to, the opcode byte, and the digit in ModRM."""
    cpuid: Addresses
    lacking: dict[tuple[str, ...], Addresses]
    """By the features needed."""
    code_ends: dict[int, int]
    """Where the code ends, by the start of each function that has data after it."""


def read_events(
    image: Image, features: frozenset[str], starts: Addresses, ends: Addresses
) -> Events:
    scanner, file = scan.scanner(features), image.file
    known = distinct(np.append(starts, np.array([*image.names, *image.exports], np.int64)))
    code_ends = ends.copy()
    parts = defaultdict(list)
    for section in sorted(file.sections):
        if not (section.executable and section.stored):
            continue
        code = np.frombuffer(file.data, np.uint8, section.stored, section.offset)
        # A block is worked up while it is still in the processor's cache.
        for offsets, kinds in scanner.scan(code, known - section.address):
            at = offsets + section.address
            if section.stored > _LARGE:
                file.release()
            if not len(at):
                continue
            near = slice(ends.searchsorted(at[0], "right"), starts.searchsorted(at[-1], "right"))
            if image.is_pe:
                operands = at[kinds == scanner.events.index(scan.TABLE)]
                _cut_off_tables(image, operands, starts[near], code_ends[near])
                data = between(at.searchsorted(code_ends[near]), at.searchsorted(ends[near]))
                kinds[data] = scanner.events.index(None)
            groups = np.split(at[np.argsort(kinds, kind="stable")], np.bincount(kinds).cumsum())
            for event, found in zip(scanner.events, groups, strict=False):
                if event not in (None, scan.TABLE) and len(found):
                    kind, result = _decode_targets(image, event, found, starts[near], ends[near])
                    parts[kind].append(result)

    def joined(kind: object, rows: int) -> Addresses:
        return np.hstack([np.zeros((rows, 0), np.int64), *parts.pop(kind, ())])

    cut = code_ends < ends
    return Events(
        calls=joined(scan.CALL, 2),
        jumps=joined(scan.JUMP, 2),
        references=joined("reference", 4),
        cpuid=np.concatenate([_EMPTY, *parts.pop(scan.CPUID, ())]),
        lacking={e: np.concatenate(parts.pop(e)) for e in list(parts) if isinstance(e, tuple)},
        code_ends=dict(zip(starts[cut].tolist(), code_ends[cut].tolist(), strict=True)),
    )


def _cut_off_tables(image: Image, at: Addresses, starts: Addresses, ends: Addresses) -> None:
    """End each function before its jump tables, which MSVC puts there and which are not code."""
    tables, users = gather(image.file, at + 1, "<u4"), holding(starts, ends, at)
    own = (users >= 0) & (tables > at)
    np.minimum.at(ends, users[own], tables[own])


def _decode_targets(
    image: Image, event: object, at: Addresses, starts: Addresses, ends: Addresses
) -> tuple[object, Addresses]:
    if event == scan.CPUID or isinstance(event, tuple):
        return event, at.copy()
    size = 1 if event == scan.SHORT_JUMP else 4
    to = at + 1 + size + gather(image.file, at + 1, f"<i{size}")
    if event == scan.CALL:
        return event, np.stack((at, to))
    if event in (scan.JUMP, scan.SHORT_JUMP):
        counts = np.diff(at.searchsorted(starts), prepend=0, append=len(at))
        low, high = np.repeat(np.append(0, starts), counts), np.repeat(np.append(0, ends), counts)
        away = (to < low) | (to >= high)
        return scan.JUMP, np.stack((at[away], to[away]))
    [immediate] = (size for size, name in scan.RIP.items() if name == event)
    around = gather(image.file, at - 1, "<u2")
    return "reference", np.stack((at, to + immediate, around & 0xFF, around >> 11))
