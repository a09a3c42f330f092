"""Which CPU features an x86-64 instruction needs, read from its encoding.

Disassemblers lag years behind CPUs, and the newest instructions are the likeliest to be illegal,
so this asks none.
"""

import functools
import re
from typing import NamedTuple

from crashsite.binaries._x86_table import FIXED_WIDTH, RULES


class Opcode(NamedTuple):
    encoding: str
    """legacy, vex, xop or evex."""
    map: int
    opcode: int
    traits: frozenset[str]
    """The prefix (np, 66, f3, f2), w0 or w1, the vector width, reg or mem, /digit and =modrm."""


_PREFIXES = re.compile(rb"([\x26\x2e\x36\x3e\x64-\x67\xf0\xf2\xf3]*)([\x40-\x4f]?)")
PREFIX_NAMES = ("np", "66", "f3", "f2")
_Table = dict[tuple[str, int, int], list[tuple[list[set[str]], tuple[str, ...]]]]


@functools.cache
def _table(rules: str) -> _Table:
    table: _Table = {}
    for line in rules.strip().splitlines():
        (encoding, map_), opcodes, traits, features = (cell.split() for cell in line.split("|"))
        rule = [set(trait.split(",")) for trait in traits], tuple(features)
        for span in opcodes:
            for opcode in range(int(span[:2], 16), int(span[-2:], 16) + 1):
                table.setdefault((encoding, int(map_), opcode), []).append(rule)
    return table


def _look_up(rules: str, opcode: Opcode) -> tuple[str, ...]:
    for wanted, features in _table(rules).get(opcode[:3], ()):
        if not any(map(opcode.traits.isdisjoint, wanted)):
            return features
    return ()


def parse(code: bytes) -> Opcode:
    """The opcode of the first instruction in `code`."""
    match = _PREFIXES.match(code)
    assert match
    rest = code[match.end() :].ljust(6, b"\0")
    first, a, b, c = rest[:4]
    width = 0
    if first == 0x62:
        encoding, map_, at, prefix, wide, width = "evex", a & 7, 4, b & 3, b >> 7, c >> 5 & 3
        if c & 0x10 and rest[5] >= 0xC0:  # The width's bits hold a rounding mode instead.
            width = 2
    elif first == 0xC5:
        encoding, map_, at, prefix, wide, width = "vex", 1, 2, a & 3, 0, a >> 2 & 1
    elif first == 0xC4 or (first == 0x8F and a & 31 >= 8):
        encoding = "vex" if first == 0xC4 else "xop"
        map_, at, prefix, wide, width = a & 31, 3, b & 3, b >> 7, b >> 2 & 1
    else:
        encoding, wide = "legacy", match[2] >= b"\x48"
        map_ = {0x38: 2, 0x3A: 3}.get(a, 1) if first == 0x0F else 0
        at = min(map_, 2)
        prefix = max((0, *(b"\x66\xf3\xf2".find(byte) + 1 for byte in match[1])))
    return Opcode(encoding, map_, rest[at], traits(prefix, wide, width, rest[at + 1]))


@functools.cache
def traits(prefix: int, wide: int, width: int, modrm: int) -> frozenset[str]:
    operand = f"={modrm:02x}", f"/{modrm >> 3 & 7}", "reg" if modrm >= 0xC0 else "mem"
    return frozenset((PREFIX_NAMES[prefix], f"w{wide:d}", str(128 << width), *operand))


def all_features() -> set[str]:
    named = {name for line in RULES.splitlines() for name in line.rpartition("|")[2].split()}
    return named | {"avx512vl"}


@functools.cache
def decided_by_modrm() -> set[tuple[str, int, int]]:
    """The opcodes whose features depend on the byte after them."""
    return {
        key
        for key, rules in _table(RULES).items()
        if any(word[0] in "/=rm" for wanted, _ in rules for choice in wanted for word in choice)
    }


def requires(code: bytes) -> tuple[str, ...]:
    """What the first instruction in `code` needs beyond SSE2, spelled as in /proc/cpuinfo."""
    return features_of(parse(code))


def features_of(opcode: Opcode) -> tuple[str, ...]:
    features = _look_up(RULES, opcode)
    if opcode.encoding == "evex":
        features = features or ("avx512f",)
        if "512" not in opcode.traits and not _look_up(FIXED_WIDTH, opcode):
            features += ("avx512vl",)
    return features
