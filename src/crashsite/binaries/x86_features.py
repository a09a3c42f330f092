"""Tell from its encoding which CPU features an x86-64 instruction needs.

Disassemblers lag years behind CPUs, and the newest instructions are the likeliest to be illegal,
so this module uses its own tables of the opcodes that need more than SSE2.
"""

import functools
import re
from typing import NamedTuple

# Encoding and map | opcodes | traits, where a comma means "or" | features. The first match wins.
RULES = """
legacy 0 | 9e 9f | | lahf_lm
legacy 0 | c6 c7 | =f8 | rtm
legacy 0 | db dd df | /1 mem | pni
legacy 1 | 01 | =d0 | xsave
legacy 1 | 01 | =d5,=d6 | rtm
legacy 1 | 01 | =e8 np | serialize
legacy 1 | 01 | =ee,=ef np | pku
legacy 1 | 01 | =f9 | rdtscp
legacy 1 | 0e 0f | | 3dnow
legacy 1 | 12 7c 7d d0 f0 | f2 | pni
legacy 1 | 12 16 | f3 | pni
legacy 1 | 7c 7d d0 | 66 | pni
legacy 1 | 2b 78 79 | f2 | sse4a
legacy 1 | 2b | f3 | sse4a
legacy 1 | 78 79 | 66 | sse4a
legacy 1 | ae | /4,/5 mem np | xsave
legacy 1 | ae | /6 mem 66 | clwb
legacy 1 | ae | /7 mem 66 | clflushopt
legacy 1 | ae | /6 reg 66,f2,f3 | waitpkg
legacy 1 | b8 | f3 | popcnt
legacy 1 | bd | f3 | abm
legacy 1 | c7 | /1 w1 | cx16
legacy 1 | c7 | /6 reg np,66 | rdrand
legacy 1 | c7 | /7 reg f3 | rdpid
legacy 1 | c7 | /7 reg | rdseed
legacy 2 | 00-0b 1c-1e | | ssse3
legacy 2 | 10 14 15 17 20-25 28-2b 30-35 38-41 | | sse4_1
legacy 2 | 37 | | sse4_2
legacy 2 | c8-cd | | sha_ni
legacy 2 | cf | | gfni
legacy 2 | db-df | 66 | aes
legacy 2 | f0 f1 | f2 | sse4_2
legacy 2 | f0 f1 | | movbe
legacy 2 | f6 | 66,f3 | adx
legacy 2 | f8 | 66 | movdir64b
legacy 2 | f9 | | movdiri
legacy 3 | 0f | | ssse3
legacy 3 | 08-0e 14-17 20-22 40-42 | | sse4_1
legacy 3 | 44 | | pclmulqdq
legacy 3 | 60-63 | | sse4_2
legacy 3 | cc | | sha_ni
legacy 3 | ce cf | | gfni
legacy 3 | df | | aes
vex 1 | 41-47 4a 4b 90-93 98 99 | w1 | avx512bw
vex 1 | 92 93 | f2 | avx512bw
vex 1 | 4b | np | avx512bw
vex 1 | 4b | | avx512f
vex 1 | 41-47 90-93 98 | np | avx512f
vex 1 | 41-47 4a 90-93 98 99 | | avx512dq
vex 1 | 60-6d 70-76 d1-d5 d7-e5 e8-ef f1-fe | 256 | avx2
vex 1 | 00-ff | | avx
vex 2 | 13 | | f16c
vex 2 | 18 19 | reg | avx2
vex 2 | 0c-0f 17-1a 2c-2f | | avx
vex 2 | 16 36 45-47 58-5a 78 79 8c 8e 90-93 | | avx2
vex 2 | 49 4b | | amx_tile
vex 2 | 50-53 | 66 | avx_vnni
vex 2 | 50 51 | | avx_vnni_int8
vex 2 | 5c | f3 | amx_bf16
vex 2 | 5c | | amx_fp16
vex 2 | 5e | | amx_int8
vex 2 | 6c | | amx_complex
vex 2 | 72 b0 b1 | | avx_ne_convert
vex 2 | 96-9f a6-af b6-bf | | fma
vex 2 | b4 b5 | | avx_ifma
vex 2 | cb-cd | f2 | avx sha512
vex 2 | cf | | avx gfni
vex 2 | d2 d3 | | avx_vnni_int16
vex 2 | da | np,66 | avx sm3
vex 2 | da | | avx sm4
vex 2 | dc-df | 256 | vaes
vex 2 | db-df | | aes avx
vex 2 | e0-ef | | cmpccxadd
vex 2 | f2 f3 | | bmi1
vex 2 | f7 | np | bmi1
vex 2 | f5-f7 | | bmi2
vex 2 | 00-ff | 256 | avx2
vex 2 | 00-ff | | avx
vex 3 | 00-02 38 39 46 | | avx2
vex 3 | 0e 0f 42 4c | 256 | avx2
vex 3 | 1d | | f16c
vex 3 | 30 32 | w0 | avx512dq
vex 3 | 30 32 | | avx512f
vex 3 | 31 33 | | avx512bw
vex 3 | 44 | 256 | vpclmulqdq
vex 3 | 44 | | avx pclmulqdq
vex 3 | 48 49 | | xop
vex 3 | 5c-5f 68-6f 78-7f | | fma4
vex 3 | ce cf | | avx gfni
vex 3 | de | | avx sm3
vex 3 | df | | aes avx
vex 3 | f0 | | bmi2
vex 3 | 00-ff | | avx
xop 9 | 01 02 | | tbm
xop 10 | 10 | | tbm
xop 8 | 00-ff | | xop
xop 9 | 00-ff | | xop
evex 1 | 54-57 | | avx512dq
evex 1 | 5b | np w1 | avx512dq
evex 1 | 78-7b | 66 | avx512dq
evex 1 | 7a e6 | f3 w1 | avx512dq
evex 1 | 7a | f2 w1 | avx512dq
evex 1 | 6f 70 7f | f2 | avx512bw
evex 1 | 70 | f3 | avx512bw
evex 1 | 73 | /3,/7 | avx512bw
evex 1 | 60 61 63-65 67-69 6b 71 74 75 c4 c5 d1 d5 d8-da dc-de e0 e1 e3-e5 | | avx512bw
evex 1 | e8-ea ec-ee f1 f5 f6 f8 f9 fc fd | | avx512bw
evex 2 | 11 12 | f3 | avx512f
evex 2 | 00 04 0b 10-12 1c 1d 20 26 30 3c 3e 66 78-7b | | avx512bw
evex 2 | 28 29 | f3 | avx512bw
evex 2 | 2b 38 3a | 66 | avx512bw
evex 2 | 38 39 | f3 | avx512dq
evex 2 | 2a 3a | f3 | avx512cd
evex 2 | 19 1b 59 5b | w0 | avx512dq
evex 2 | 1a 40 5a | w1 | avx512dq
evex 2 | 44 c4 | | avx512cd
evex 2 | 52 | f3 | avx512_bf16
evex 2 | 72 | f2,f3 | avx512_bf16
evex 2 | 52 53 | f2 | avx512_4vnniw
evex 2 | 9a 9b aa ab | f2 | avx512_4fmaps
evex 2 | 50-53 | | avx512_vnni
evex 2 | 54 8f | | avx512_bitalg
evex 2 | 55 | | avx512_vpopcntdq
evex 2 | 62 63 70-73 | | avx512_vbmi2
evex 2 | 68 | | avx512_vp2intersect
evex 2 | 75 7d 8d | w1 | avx512bw
evex 2 | 75 7d 83 8d | | avx512vbmi
evex 2 | b4 b5 | | avx512ifma
evex 2 | c6 c7 | | avx512pf
evex 2 | c8 ca-cd | | avx512er
evex 2 | cf | | avx512f gfni
evex 2 | dc-df | | avx512f vaes
evex 3 | 08 0a 26 27 56 57 66 67 c2 | np,f3 | avx512_fp16
evex 3 | 0f 14 15 20 3e 3f 42 | | avx512bw
evex 3 | 16 22 50 51 56 57 66 67 | | avx512dq
evex 3 | 18 19 38 39 | w1 | avx512dq
evex 3 | 1a 1b 3a 3b | w0 | avx512dq
evex 3 | 44 | | avx512f vpclmulqdq
evex 3 | 70-73 | | avx512_vbmi2
evex 3 | ce cf | | avx512f gfni
evex 4 | 00-ff | | apx
evex 5 | 00-ff | | avx512_fp16
evex 6 | 00-ff | | avx512_fp16
"""

# EVEX instructions of one width only, which need no AVX512VL however narrow they are.
FIXED_WIDTH = """
evex 1 | 10 11 2a 2c 2d 51 58-5a 5c-5f 78 79 7b c2 | f2,f3 | fixed
evex 1 | 12 16 | np,66 | fixed
evex 1 | 13 17 2e 2f 6e 7e c4 c5 d6 | | fixed
evex 2 | 2d 43 4d 4f 99 9b 9d 9f a9 ab ad af b9 bb bd bf cb cd | | fixed
evex 3 | 0a 0b 14-17 20-22 27 51 55 57 67 | | fixed
evex 3 | c2 | f3 | fixed
evex 4 | 00-ff | | fixed
evex 5 | 10 11 2a 2c-2f 6e 7e | | fixed
evex 5 | 51 58-5a 5c-5f 78 79 7b | f2,f3 | fixed
evex 5 | 1d | np | fixed
evex 6 | 13 | np | fixed
evex 6 | 2d 43 4d 4f 57 99 9b 9d 9f a9 ab ad af b9 bb bd bf d7 | | fixed
"""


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
