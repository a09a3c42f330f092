"""Audit one ELF or PE file."""

import re
from dataclasses import dataclass, field

from crashsite.audit._checks import Checks
from crashsite.audit._program import Program
from crashsite.audit._report import Finding
from crashsite.audit._rule_reached import reached
from crashsite.audit._rule_shared import shared
from crashsite.audit._rule_stray import stray
from crashsite.audit._search import Leak, Search
from crashsite.binaries import Cpu, demangle, instruction_at
from crashsite.binaries.image import Image


@dataclass
class Outcome:
    cpu: Cpu
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    exposed_exports: set[str] = field(default_factory=set)
    """Its unguarded exports, if it may be no more than a library of kernels."""
    chosen_imports: set[str] = field(default_factory=set)
    """What it uses of other files from code that knows the CPU."""


def audit_image(name: str, image: Image, cpu: Cpu) -> Outcome:
    program = Program(image, cpu.features)
    checks = Checks(program)
    outcome = Outcome(cpu, chosen_imports=checks.chosen_imports)
    if not program.needy:
        return outcome
    search = Search(program, checks)
    leaks: dict[int, Leak] = {}
    # Only a CPU with AVX2 is let into AVX2 code, but a level stands for every CPU from it upward.
    meets_avx2 = "avx2" in cpu.features or cpu.name.startswith("x86-64")
    if meets_avx2 and "avx512f" not in cpu.features:
        leaks = {leak.function: leak for leak in stray(search)}
    for rule in (reached, shared):
        for leak in rule(search):
            leaks.setdefault(leak.function, leak)
            search.found_one()
    outcome.findings = [_finding(name, search, leaks[function]) for function in sorted(leaks)]
    if not checks.own and all(leak.rule != "load" for leak in leaks.values()):
        outcome.exposed_exports = {leak.root for leak in leaks.values() if leak.rule == "export"}
    count = (
        f"{len(program.needy):,} of its {len(program.starts):,} functions hold instructions that "
        "the CPU lacks, guarded or not"
    )
    if search.cut_short:
        outcome.notes.append(f"the search stopped at its limit; {count}")
    elif leaks and len(program.needy) > max(len(program.starts) // 4, 4 * len(leaks)):
        outcome.notes.append(f"the whole file may be built for a newer CPU: {count}")
    return outcome


def _finding(name: str, search: Search, leak: Leak) -> Finding:
    body = search.body(leak.function)
    # The most telling instruction is the first of those that need the newest features.
    row = max(leak.rows, key=lambda index: max(map(_age, body.lacking[index])))
    address = body.rows[row][0]
    instruction = instruction_at(body.bytes_of(row), "x86_64", address)
    start, end = search.program.span(leak.function)
    return Finding(
        file=name,
        function=demangle(search.program.name(leak.function)) or None,
        start=start,
        end=end,
        address=address,
        instruction=instruction.text if instruction else body.bytes_of(row).hex(" "),
        requires=instruction.requires if instruction else sorted(body.lacking[row]),
        missing=sorted(frozenset().union(*(body.lacking[index] for index in leak.rows))),
        rule=leak.rule,
        reason=leak.reason,
        fingerprint=f"{body.fingerprint():08x}",
    )


def _age(feature: str) -> int:
    return sum(bool(re.match(newer, feature)) for newer in ("avx|fma|bmi", "avx[25]|fma", "avx5"))
