"""An ELF file's functions, symbols and pointers, in bulk."""

import mmap
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crashsite.binaries._file import File, Section, Unsupported, text
from crashsite.binaries._layout import Addresses, Image, gather

_MACHINES = {3: "32-bit x86", 21: "PowerPC", 22: "s390", 40: "32-bit Arm", 183: "Arm64"}
_MACHINES |= {190: "GPU", 224: "GPU", 243: "RISC-V"}
_SYMTAB, _RELA, _DYNAMIC, _NOBITS, _DYNSYM, _INIT_ARRAY, _PREINIT_ARRAY, _RELR = (
    2, 4, 6, 8, 11, 14, 16, 19,
)  # fmt: skip
_ABSOLUTE, _GLOB_DAT, _JUMP_SLOT, _RELATIVE, _IRELATIVE = 1, 6, 7, 8, 37
_FUNC, _IFUNC = 2, 10
_PT_LOAD, _PT_INTERP, _PT_EH_FRAME, _DT_INIT = 1, 3, 0x6474E550, 12
_SYMBOL = np.dtype(
    [
        ("name", "<u4"),
        ("info", "u1"),
        ("other", "u1"),
        ("section", "<u2"),
        ("value", "<i8"),
        ("size", "<i8"),
    ]
)
_RELOCATION = np.dtype([("slot", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


class _Header(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class _Elf(File):
    def __init__(self, data: mmap.mmap) -> None:
        super().__init__(data)
        bits, order, self.type, machine = self.fields("<4xBB10xHH", 0)
        if bits not in (1, 2) or order not in (1, 2):
            raise ValueError("its ELF header is invalid")
        if (bits, order, machine) != (2, 1, 62):
            raise Unsupported(f"{_MACHINES.get(machine, 'another architecture')} code")
        if self.type not in (2, 3):
            raise Unsupported("an object or core file, not a linked binary")
        self.entry, segments_at, headers_at, segments, headers = self.fields("<24x3Q8xH2xH", 0)
        table = self.slice(segments_at, 56 * segments)
        self.segments = list(struct.iter_unpack("<I4xQQ8xQ16x", table))
        loaded = [segment for segment in self.segments if segment[0] == _PT_LOAD]
        if not loaded:
            raise ValueError("it has nothing to load")
        for _, offset, _, size in loaded:
            self.expect(offset, size)
        self.base = min(address for _, _, address, _ in loaded) & ~0xFFF
        table = self.slice(headers_at, 64 * headers)
        self.headers = [_Header(*row) for row in struct.iter_unpack("<IIQQQQI20x", table)]
        if not self.headers:
            raise Unsupported("packed, or stripped of its section headers")
        for header in self.headers:
            if header.flags & 2 and header.size:
                stored = 0 if header.type == _NOBITS else header.size
                self.expect(header.offset, stored)
                place = header.address - self.base, header.size, header.offset, stored
                self.sections.append(
                    Section(*place, bool(header.flags & 4), bool(header.flags & 1))
                )

    def table(self, kind: int, dtype: Any) -> NDArray[Any]:
        """The rows of all sections of one type."""
        headers = [header for header in self.headers if header.type == kind]
        self.expect(0, sum(header.size for header in headers))
        return np.frombuffer(b"".join(self.slice(h.offset, h.size) for h in headers), dtype)

    def names(self, kind: int, symbols: NDArray[Any]) -> list[str]:
        if not len(symbols):
            return []
        strings = self.headers[
            self.headers[[header.type for header in self.headers].index(kind)].link
        ]
        table = self.slice(strings.offset, strings.size)
        return [text(table[at : at + 1024]) for at in symbols["name"].tolist()]

    def unwound(self) -> tuple[Addresses, Addresses]:
        """The function ranges in .eh_frame_hdr, in the encoding that every linker writes."""
        for kind, offset, address, _ in self.segments:
            if kind == _PT_EH_FRAME and self.slice(offset, 4) == b"\x01\x1b\x03\x3b":
                (count,) = self.fields("<I", offset + 8)
                rows = np.frombuffer(self.slice(offset + 12, 8 * count), "<i4").astype(np.int64)
                starts, records = rows.reshape(-1, 2).T + (address - self.base)
                return starts, starts + gather(self, records + 12, "<u4")
        return np.zeros(0, np.int64), np.zeros(0, np.int64)

    def packed_slots(self) -> Addresses:
        """Slots that hold their own target: those of .relr.dyn, or any, if nothing is relocated."""
        slots: list[int] = []
        at = 0
        for entry in self.table(_RELR, "<u8").tolist():
            if entry & 1:
                slots += [at + 8 * bit for bit in range(63) if entry >> bit + 1 & 1]
                at += 8 * 63
            else:
                slots.append(entry - self.base)
                at = slots[-1] + 8
        if self.type == 2:
            last = max(section.address + section.size for section in self.sections)
            for section in self.sections:
                if not section.executable:
                    every = np.arange(section.address, section.address + section.stored, 8)
                    values = gather(self, every, "<i8") - self.base
                    slots += every[(values > 0) & (values < last)].tolist()
        return np.array(slots, np.int64)


def read_elf(data: mmap.mmap) -> Image:
    elf = _Elf(data)
    dynamic = elf.table(_DYNSYM, _SYMBOL)
    starts, ends = elf.unwound()
    named = {}
    for kind, symbols in ((_SYMTAB, elf.table(_SYMTAB, _SYMBOL)), (_DYNSYM, dynamic)):
        functions = symbols[(symbols["info"] & 15 == _FUNC) & (symbols["section"] != 0)]
        addresses = functions["value"] - elf.base
        named[kind] = dict(zip(addresses.tolist(), elf.names(kind, functions), strict=True))
        starts = np.concatenate((starts, addresses))
        ends = np.concatenate((ends, addresses + functions["size"]))

    relocations = elf.table(_RELA, _RELOCATION)
    kinds = relocations["type"]
    symbols = (dynamic if len(dynamic) else np.zeros(1, _SYMBOL)).take(
        relocations["symbol"], mode="clip"
    )
    linked = np.isin(kinds, (_GLOB_DAT, _JUMP_SLOT))
    by_name = linked | (kinds == _ABSOLUTE)
    imported = by_name & (symbols["section"] == 0)
    resolved = (kinds == _IRELATIVE) | (by_name & (symbols["info"] & 15 == _IFUNC))
    own = (by_name | (kinds == _RELATIVE)) & ~imported & ~resolved
    values = symbols["value"] + relocations["addend"] - elf.base
    packed = elf.packed_slots()
    slots = np.concatenate((relocations["slot"][own] - elf.base, packed))
    targets = np.concatenate((values[own], gather(elf, packed, "<i8") - elf.base))
    order = np.argsort(slots)
    import_slots = (relocations["slot"][imported] - elf.base).tolist()
    runs = elf.type == 2 or (elf.entry and any(s[0] == _PT_INTERP for s in elf.segments))

    # The loader calls the resolver of each indirect function too.
    resolvers = dynamic[(dynamic["info"] & 15 == _IFUNC) & (dynamic["section"] != 0)]
    initialisers = [
        *values[resolved & ~imported].tolist(),
        *(resolvers["value"] - elf.base).tolist(),
    ]
    tags = elf.table(_DYNAMIC, "<i8").reshape(-1, 2).tolist()
    initialisers += [value - elf.base for tag, value in tags if tag == _DT_INIT]
    for header in elf.headers:
        if header.type in (_INIT_ARRAY, _PREINIT_ARRAY):
            start = header.address - elf.base
            initialisers += targets[(slots >= start) & (slots < start + header.size)].tolist()
    return Image(
        file=elf,
        is_pe=False,
        is_library=not runs,
        entry=elf.entry - elf.base,
        starts=starts,
        ends=ends,
        names=named[_SYMTAB] | named[_DYNSYM],
        exports=named[_DYNSYM],
        imports=dict(zip(import_slots, elf.names(_DYNSYM, symbols[imported]), strict=True)),
        slots=slots[order],
        targets=targets[order],
        fixed=np.concatenate((linked[own], np.zeros(len(packed), bool)))[order],
        initialisers=initialisers,
    )
