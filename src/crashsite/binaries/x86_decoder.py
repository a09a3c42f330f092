"""Decode x86-64 with a finite automaton, which is back at START after each instruction.

A phase is a function and its first arguments. Given the next byte it returns the next phase, and
the event that this byte reveals, if any.
"""

from typing import Any

from crashsite.binaries.x86_features import Opcode, decided_by_modrm, features_of, traits

Phase = tuple[Any, ...]
Event = str | tuple[str, ...] | None
"""One of the names below, or the features that an instruction needs."""
Step = tuple[Phase, Event]

CALL, JUMP, SHORT_JUMP, CPUID = "call", "jump", "short jump", "cpuid"
TABLE = "table"
"""An operand of the form [base + 4 * index + disp32], which follows."""
RIP = {size: f"rip {size}" for size in (0, 1, 2, 4)}
"""A RIP-relative operand, by the size of the immediate after its displacement."""
WIDE = "zmm or mask"
"""Stands among the features of an instruction that uses a 512-bit or mask register."""

# By opcode. m: ModRM. b, w, z: an immediate of 1, 2, or 2 to 4 bytes. M, Z: ModRM, then b or z.
# v: 2 to 8 bytes. d, e, q: 4, 3, 8 bytes. g, G: ModRM, then b or z only for TEST.
_ONE_BYTE = (
    "mmmmbz..mmmmbz.." * 4
    + "." * 32
    + "...m....zZbM...." "bbbbbbbbbbbbbbbb" "MZ.Mmmmmmmmmmmmm" "................"
    + "qqqq....bz......" "bbbbbbbbvvvvvvvv" "MMw...MZe.w..b.." "mmmm....mmmmmmmm"
    + "bbbbbbbbdd.b...." "......gG......mm"
)  # fmt: skip
_TWO_BYTE = (
    "mmmm.........m.M" "mmmmmmmmmmmmmmmm" "mmmm....mmmmmmmm" "................"
    + "m" * 48
    + "MMMMmmm.mmmmmmmm" "dddddddddddddddd" "mmmmmmmmmmmmmmmm" "...mMm.....mMmmm"
    + "mmmmmmmmmmMmmmmm" "mmMmMMMm........"
    + "m" * 48
)  # fmt: skip
_SIZES = {".": 0, "m": 0, "b": 1, "M": 1, "g": 1, "w": 2, "e": 3, "d": 4, "q": 8}
_FLOW = {(0, 0xE8): CALL, (0, 0xE9): JUMP, (0, 0xEB): SHORT_JUMP, (1, 0xA2): CPUID}
_FLOW |= {(1, opcode): JUMP for opcode in range(0x80, 0x90)}
_FLOW |= {(0, opcode): SHORT_JUMP for opcode in range(0x70, 0x80)}


def _start(prefix: int, wide: int, byte: int) -> Step:
    if byte in (0x66, 0xF3, 0xF2):
        return (_start, max(prefix, b"\x66\xf3\xf2".index(byte) + 1), 0), None
    if byte in b"\x26\x2e\x36\x3e\x64\x65\x67\xf0":
        return (_start, prefix, 0), None
    if byte >> 4 == 4:
        return (_start, prefix, byte >> 3 & 1), None
    if byte == 0x0F:
        return (_escape, prefix, wide), None
    if byte in (0xC4, 0xC5, 0x62, 0x8F):
        return (_vector_map, byte), None
    return _opcode("legacy", 0, prefix, wide, 0, False, byte)


START: Phase = (_start, 0, 0)


def _escape(prefix: int, wide: int, byte: int) -> Step:
    if byte in (0x38, 0x3A):
        return (_opcode, "legacy", 2 + (byte == 0x3A), prefix, wide, 0, False), None
    return _opcode("legacy", 1, prefix, wide, 0, False, byte)


def _vector_map(first: int, byte: int) -> Step:
    if first == 0xC5:
        return _vector_prefix("vex", 1, byte & 0x7F)
    if first == 0x62:
        return ((_vector_prefix, "evex", byte & 7) if 0 < byte & 7 < 7 else START), None
    if first == 0xC4:
        return ((_vector_prefix, "vex", byte & 31) if 0 < byte & 31 < 4 else START), None
    if 8 <= byte & 31 <= 10:
        return (_vector_prefix, "xop", byte & 31), None
    return _modrm(0, False, None, byte)


def _vector_prefix(encoding: str, map_: int, byte: int) -> Step:
    if encoding == "evex":
        return (_evex_width, map_, byte & 3, byte >> 7), None
    prefix = 0 if encoding == "xop" else byte & 3
    return (_opcode, encoding, map_, prefix, byte >> 7, byte >> 2 & 1, False), None


def _evex_width(map_: int, prefix: int, wide: int, byte: int) -> Step:
    # A masked instruction counts as 512 bits wide, which halves the states and loses only
    # AVX512VL: no listed CPU has AVX-512 without it.
    full = bool(byte & 0x47)
    return (_opcode, "evex", map_, prefix, wide, 2 * full, full), None


def _opcode(
    encoding: str, map_: int, prefix: int, wide: int, width: int, full: bool, byte: int
) -> Step:
    if map_ > 1:
        shape = "M" if map_ in (3, 8) else "Z" if map_ == 10 else "m"
    else:
        shape = (_TWO_BYTE if map_ else _ONE_BYTE)[byte]
    size = _SIZES.get(shape, 8 if shape == "v" and wide else 2 if prefix == 1 and not wide else 4)
    if (encoding, map_, byte) == ("legacy", 1, 0x78) and prefix:
        size = 2  # EXTRQ and INSERTQ have two immediates.
    if encoding == "legacy" and (map_, byte) in _FLOW:
        return _skipping(size), _FLOW[map_, byte]
    if encoding != "evex" and (encoding, map_, byte) in decided_by_modrm():
        return (_modrm, size, False, (encoding, map_, byte, prefix, wide, width)), None
    features = features_of(Opcode(encoding, map_, byte, traits(prefix, wide, width, 0)))
    phase = (_modrm, size, shape in "gG", None) if shape in "mMZgG" else _skipping(size)
    return phase, (*features, WIDE) if full else features or None


def _modrm(size: int, only_test: bool, undecided: tuple[Any, ...] | None, byte: int) -> Step:
    if only_test and byte & 0x30:
        size = 0
    mode, base = byte >> 6, byte & 7
    event: Event = None
    if undecided:
        encoding, map_, opcode, prefix, wide, width = undecided
        event = features_of(Opcode(encoding, map_, opcode, traits(prefix, wide, width, byte)))
    if mode == 0 and base == 5:
        return _skipping(4 + size), event or RIP[size]
    if mode != 3 and base == 4:
        return (_sib, mode, size), event or None
    return _skipping((0, 1, 4, 0)[mode] + size), event or None


def _sib(mode: int, size: int, byte: int) -> Step:
    displacement = 4 if mode == 0 and byte & 7 == 5 else (0, 1, 4)[mode]
    return _skipping(displacement + size), TABLE if (mode, byte >> 6, size) == (2, 2, 0) else None


def _skipping(count: int) -> Phase:
    return (_skip, count) if count else START


def _skip(count: int, byte: int) -> Step:
    return _skipping(count - 1), None


def length(code: bytes) -> int | None:
    """The size of the first instruction in `code`; None if it is cut short."""
    phase = START
    for index, byte in enumerate(code):
        phase, _ = phase[0](*phase[1:], byte)
        if phase == START:
            return index + 1
    return None
