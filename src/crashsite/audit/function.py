"""Decode one function, to find the instructions and calls that no CPU check can avoid."""

import bisect
import functools
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import numpy as np

from crashsite.audit.cpu_checks import BranchFinder, CpuChecks, rip_target
from crashsite.audit.entry_points import Tables
from crashsite.audit.program import Program
from crashsite.binaries import disassemble, requires
from crashsite.binaries.image import find

_ENDS = {"ret", "retf", "ud2", "int3", "hlt", "int"}
# What a table or a string decodes to, where nothing but a pointer says that it is code.
_DATA = re.compile(
    r"\?|(in|out)(s[bwd])?|retf|iret\w*|enter|xlatb|cli|sti|loopn?e|[sl]ahf|cmc|int1?|fwait"
)
_Key = TypeVar("_Key")


class FunctionBody:
    """One decoded function. Its instructions are called rows, and are numbered from 0."""

    def __init__(self, program: Program, checks: CpuChecks, tables: Tables, function: int) -> None:
        self._program, self._checks, self._aware = program, checks, function in checks.aware
        self.start, self.code = program.span(function)[0], program.code(function)
        self.rows = [
            (at, size, mnemonic.strip().rpartition(" ")[2] or "?", operands)
            for at, size, mnemonic, operands in disassemble(self.code, self.start)
        ]
        self.successors: dict[int, list[int]] = {}
        """For the rows that do not simply lead to the next."""
        self.live: set[int] = set()
        self.dead_calls: set[int] = set()
        self._follow()
        addresses = [row[0] for row in self.rows]
        suspects = {bisect.bisect(addresses, at) - 1 for at in program.suspects(function)}
        looks_like_data = (_DATA.fullmatch(self.rows[index][2]) for index in self.live)
        if self.start in program.unlisted and any(looks_like_data):
            suspects = set()
        self.lacking = {
            index: missing
            for index in sorted(suspects & self.live)
            if (missing := frozenset(requires(self.bytes_of(index))) - program.features)
        }
        """By row, the features that the instruction needs and the CPU lacks."""
        self.callees = self._callees(tables)

    @functools.cached_property
    def tests(self) -> dict[int, bool]:
        tests = BranchFinder(self._program, self._checks, self.rows, self.successors, self.callees)
        return tests.find(self.live)

    @functools.cached_property
    def visible_tests(self) -> set[int]:
        return {row for row, visible in self.tests.items() if visible} if self._aware else set()

    @functools.cached_property
    def open_calls(self) -> set[int]:
        return self.unavoidable(self.callees, self.tests)

    @functools.cached_property
    def open_rows(self) -> list[int]:
        # GCC and Clang compile a whole function for one CPU, so its own branches guard nothing.
        mixes = self._program.image.is_pe or self.start in self._program.unlisted
        whole = not mixes and self.uses("mm", vex=True) and not self.uses("mm", vex=False)
        return self.unguarded_rows(self.visible_tests if whole else self.tests)

    def unguarded_rows(self, tests: Collection[int]) -> list[int]:
        needed = self.unavoidable(self.lacking, tests)
        return [index for index, missing in self.lacking.items() if missing & needed]

    def bytes_of(self, index: int) -> bytes:
        at, size = self.rows[index][:2]
        return self.code[at - self.start : at - self.start + size]

    def uses(self, registers: str, vex: bool) -> bool:
        """Whether it uses such registers with, or without, the encodings that AVX brought."""
        rows = (self.rows[index] for index in self.live)
        return any(registers in text and (name[0] in "vk") == vex for _, _, name, text in rows)

    def fingerprint(self) -> int:
        """Hash the mnemonics, so that the result stays the same when the function moves."""
        return zlib.crc32(" ".join(self.rows[index][2] for index in sorted(self.live)).encode())

    def _follow(self) -> None:
        row_at = {row[0]: index for index, row in enumerate(self.rows)}
        switches = []
        for index, (_, _, mnemonic, operands) in enumerate(self.rows):
            if mnemonic in _ENDS:
                self.successors[index] = []
            elif mnemonic[0] == "j":
                target = row_at.get(int(operands, 16)) if operands.startswith("0x") else None
                after = [] if mnemonic == "jmp" else [index + 1]
                self.successors[index] = after + ([] if target is None else [target])
                if mnemonic == "jmp" and not operands.startswith("0x") and "rip" not in operands:
                    switches.append(index)
        self._find_dead_calls()
        self._reach(0)
        # A switch's cases are the code that nothing else leads to. Without a table that bounds the
        # function, such code may as well be the next function, or data.
        switches = [index for index in switches if index in self.live]
        if switches and self.start not in self._program.unlisted:
            cases: dict[int, list[int]] = {}
            for index, row in enumerate(self.rows):
                if index not in self.live and row[2] not in ("nop", "int3"):
                    switch = switches[max(0, bisect.bisect(switches, index) - 1)]
                    cases.setdefault(switch, []).append(index)
                    self._reach(index)
            self.successors |= cases

    def _find_dead_calls(self) -> None:
        """Find the calls that never return, and so do not lead to the code after them.

        Compilers put such blocks after a return. One that did go on would end in a jump.
        """
        targets = {row for rows in self.successors.values() for row in rows}
        returned = False
        for index, (_, _, mnemonic, _) in enumerate(self.rows[:-1]):
            returned = returned or mnemonic == "ret"
            followed = index + 1 in targets or self.rows[index + 1][2] == "nop"
            if mnemonic == "call" and returned and followed:
                self.dead_calls.add(index)

    def _reach(self, index: int) -> None:
        pending = [index]
        while pending:
            index = pending.pop()
            while index < len(self.rows) and index not in self.live:
                self.live.add(index)
                if index in self.successors:
                    pending += self.successors[index]
                    break
                index += 1

    def _callees(self, tables: Tables) -> dict[int, list[int]]:
        """By row, the functions that it calls, or that it hands to Python."""
        program = self._program
        direct, callees = {}, {}
        for index in self.live:
            _, _, mnemonic, operands = self.rows[index]
            goes = mnemonic == "call" or mnemonic[0] == "j"
            if goes and operands.startswith("0x"):
                if not 0 <= (target := int(operands, 16)) - self.start < len(self.code):
                    direct[index] = target & 0xFFFF_FFFF
            elif (goes or tables) and (target := rip_target(self.rows[index])):
                if mnemonic != "lea":
                    target = program.image.fixed_pointer(target) or -1
                if goes:
                    direct[index] = target
                elif target in tables:
                    callees[index] = list(tables[target])
        found = find(program.starts, np.array(list(direct.values()), np.int64)).tolist()
        return callees | {i: [f] for i, f in zip(direct, found, strict=True) if f >= 0}

    def unavoidable(self, marks: Mapping[int, Iterable[_Key]], tests: Collection[int]) -> set[_Key]:
        """Those of the rows' marks that lie ahead of the entry, however the tests come out.

        A mark lies ahead of a branch if it lies on either side, but of a test only if on both.
        """
        if not tests or not marks:
            return {key for keys in marks.values() for key in keys}
        bits: dict[_Key, int] = {}
        here, ahead = [0] * len(self.rows), [0] * (len(self.rows) + 1)
        for index, keys in marks.items():
            for key in keys:
                here[index] |= bits.setdefault(key, 1 << len(bits))
        order = sorted(self.live, reverse=True)
        for _ in range(8):  # Each pass follows one more backward jump.
            before = ahead.copy()
            for index in order:
                if (successors := self.successors.get(index)) is None:
                    after = 0 if index in self.dead_calls else ahead[index + 1]
                    ahead[index] = here[index] | after
                    continue
                sides = [ahead[successor] for successor in successors]
                if len(sides) < (1 if self.rows[index][2] == "jmp" else 2):
                    sides.append(here[index])  # The other side leaves the function.
                combine = int.__and__ if index in tests else int.__or__
                ahead[index] = functools.reduce(combine, sides)
            if ahead == before:
                break
        return {key for key, bit in bits.items() if ahead[0] & bit}
