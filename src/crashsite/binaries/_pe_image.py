"""A PE file's functions and pointers, in bulk."""

import mmap
import struct

import numpy as np

from crashsite.binaries._layout import Addresses, Image, gather
from crashsite.binaries._pe import CHAINED, EXCEPTIONS, RELOCATIONS, TLS, Pe

_DIR64 = 10


def read_pe(data: mmap.mmap) -> Image:
    pe = Pe(data)
    slots = _relocated(pe)
    starts, ends = _functions(pe)
    exports = dict(pe.exports())
    image = Image(
        file=pe,
        is_pe=True,
        is_library=pe.is_library,
        entry=pe.entry,
        starts=starts,
        ends=ends,
        names=dict(pe.symbols()) | {at: name for at, name in exports.items() if name},
        exports=exports,
        imports=dict(pe.imports()),
        slots=slots,
        targets=gather(pe, slots, "<i8") - pe.base,
        fixed=np.zeros(len(slots), bool),
        initialisers=[pe.entry] if pe.entry else [],
    )
    image.fixed = ~image.inside(slots, "writable")
    if (tls := pe.directories[TLS][0]) and (callbacks := image.pointer(tls + 24)):
        while callback := image.pointer(callbacks):
            image.initialisers.append(callback)
            callbacks += 8
    return image


def _relocated(pe: Pe) -> Addresses:
    table = pe.directory(RELOCATIONS)
    pages = [np.zeros(0, np.int64)]
    at = 0
    while at + 8 <= len(table):
        page, size = struct.unpack_from("<II", table, at)
        if size < 8:
            break
        entries = np.frombuffer(table, "<u2", (size - 8) // 2, at + 8).astype(np.int64)
        pages.append(page + (entries[entries >> 12 == _DIR64] & 0xFFF))
        at += size
    return np.sort(np.concatenate(pages))


def _functions(pe: Pe) -> tuple[Addresses, Addresses]:
    """The ranges in .pdata, each chained part joined to the part that it directly follows."""
    table = pe.directory(EXCEPTIONS)
    rows = np.frombuffer(table, "<u4", len(table) // 12 * 3).reshape(-1, 3).astype(np.int64)
    starts, ends, unwind = rows[rows[:, 0] < rows[:, 1]].T
    owners = starts.copy()
    pending = np.arange(len(starts))
    for _ in range(32):
        header = gather(pe, unwind, "<u4")
        codes = header >> 16 & 0xFF
        parent = np.where(unwind & 1, unwind - 1, unwind + 4 + 2 * (codes + codes % 2))
        chained = (unwind & 1 | header & CHAINED) != 0
        pending, parent = pending[chained], parent[chained]
        owners[pending], unwind = gather(pe, parent, "<u4"), gather(pe, parent + 8, "<u4")
    first = np.ones(len(starts), bool)
    first[1:] = (owners[1:] != owners[:-1]) | (starts[1:] - ends[:-1] > 15)
    return starts[first], ends[np.roll(first, -1)]
