"""The calls, jumps, references and unsupported instructions in all of a binary's code."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from crashsite.audit._links import between, distinct, holding
from crashsite.binaries import scan
from crashsite.binaries.image import Addresses, Image, gather

_EMPTY = np.zeros(0, np.int64)
_LARGE = 32 << 20


class Events(NamedTuple):
    """Each instruction is given by some address within it."""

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
                    kind, result = _work_up(image, event, found, starts[near], ends[near])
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
    """MSVC puts a function's jump tables at its end, where they would decode as anything."""
    tables, users = gather(image.file, at + 1, "<u4"), holding(starts, ends, at)
    own = (users >= 0) & (tables > at)
    np.minimum.at(ends, users[own], tables[own])


def _work_up(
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
