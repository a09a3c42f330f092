"""The three rules by which a function is reported: `reached`, `shared` and `stray`."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from crashsite.audit.cpu_checks import features_in_name, rip_target
from crashsite.audit.entry_points import at_load
from crashsite.audit.graph import ordered
from crashsite.audit.report import Rule
from crashsite.audit.search import CallSearch, Unguarded

_CHOSEN_INTERFACE = 64
"""A library with more exports than this may well export its kernels."""
_SAMPLE = 300
_DEPTH = 6
_TRIED = 4
_MOST_BELOW = 200
_LONGEST_TABLE = 8
_HIGH_REGISTER = re.compile(r"[xy]mm(1[6-9]|[23]\d)")
_NO_VEX_TWIN = re.compile(
    r"\?|k|v(align|rcp14|rsqrt14|get|scalef|fixup|range|reduce|cvt\w*(u[dqs]|qq)|shuf[if]|dbpsad)"
    r"|vp?(compress|expand|scatter)|vp(ternlog|erm[it]2|erm[bw]|ro[lr]|opcnt|lzcnt|madd52|dp|sh[lr]d)"
    r"|vp(mov(u?s)?(q[dwb]|d[wb]|wb)|(abs|m(ax|in)[su]|srav?|mull)q)$"
)
_FEW_KERNELS = 16
_APART_FROM_FEW, _APART_FROM_MANY = 16 << 10, 128 << 10
_CALLERS_TRIED = 4


def reached(search: CallSearch) -> Iterator[Unguarded]:
    """Find code that the loader, Python or another library reaches past no CPU check."""
    program, checks, image = search.program, search.checks, search.program.image
    methods = {f: name for table in search.tables.values() for f, name in table.items() if name}
    loading = at_load(program)
    for path in search.exposed(list(loading)):
        if called := [index for index, function in enumerate(path) if function in methods]:
            source = f"Python's call of {methods[path[called[0]]]}()"
            yield _reached_by(search, "python", source, path[called[0] :])
        else:
            yield _reached_by(search, "load", loading[path[0]], path)

    exports = program.starting(image.exports if image.is_library else ()) & search.leading
    exports -= set(loading)
    pointed = program.starting(image.targets[~image.fixed | image.is_pe].tolist())
    pointed |= program.starting(program.takes.targets.tolist())
    may_be_kernels = checks.own and len(image.exports) > _CHOSEN_INTERFACE and not _all_avx(search)
    if checks.own:
        # An export that the binary uses itself, or that says what it needs, may be a kernel.
        exports -= pointed | program.calls.from_any(program.callers.from_any(exports))
        declared = (function for function in exports if search.declares_more(function))
        exports -= program.needs_more if may_be_kernels else set(declared)
    named = program.starting(image.names) & program.needs_more
    within = program.callers.closure(named) if may_be_kernels else None
    for path in search.exposed(sorted(exports), within):
        if not may_be_kernels or _steps_up(search, path):
            yield _reached_by(search, "export", "an export", path)

    if not checks.own:
        pointed -= program.starting(program.takes.from_any(checks.aware)) | set(loading)
        for path in search.exposed(sorted(pointed)):
            yield _reached_by(search, "pointer", "a function pointer", path)


def _all_avx(search: CallSearch) -> bool:
    """Whether a sample of the small functions shows AVX throughout, and so no older fallbacks."""
    program = search.program
    if "avx" in program.features or len(program.needs_more) * 20 < len(program.starts):
        return False
    every = range(0, len(program.starts), len(program.starts) // _SAMPLE + 1)
    bodies = [search.body(function) for function in every if program.size(function) < 400]
    newer, older = (sum(body.uses("mm", vex) for body in bodies) for vex in (True, False))
    return newer > 10 * (older + 1)


def _steps_up(search: CallSearch, path: list[int]) -> bool:
    """Whether code for any CPU calls a named function that was compiled for a newer one."""
    *callers, last = (f for f in path if not search.program.is_stub(f))
    if not (callers and search.program.name(last)) or any(map(search.declares_more, path)):
        return False
    caller = search.body(callers[-1])
    if caller.lacking or search.body(last).uses("xmm", vex=False):
        return False
    others = search.program.true_callers(last)
    return caller.uses("xmm", vex=False) or any(map(search.declares_more, others))


def _reached_by(search: CallSearch, rule: Rule, source: str, path: list[int]) -> Unguarded:
    names = [search.label(function) for function in path if not search.program.is_stub(function)]
    shown = names if len(names) < 6 else [*names[:2], "...", *names[-2:]]
    route = f" ({' > '.join(shown)})" if len(names) > 1 else ""
    reason = f"Reached from {source}{route} with no CPU check on the way."
    if not search.checks.own:
        reason += " This file's own code never asks what the CPU has."
    root = search.program.name(path[0])
    return Unguarded(path[-1], rule, reason, search.body(path[-1]).open_rows, root)


def shared(search: CallSearch) -> Iterator[Unguarded]:
    """Find functions built for a newer CPU that a dispatcher's choice for an older CPU calls.

    Each object file that uses an inline function has its own copy, and the linker keeps any one.
    But the choices for a newer CPU also share functions, rightly, and often need nothing new
    themselves. So a choice counts only with evidence that it is meant for the older CPU.
    """
    program, checks = search.program, search.checks
    below = functools.cache(functools.partial(_below, search))
    for dispatcher in sorted(checks.aware - program.needs_more) if checks.own else ():
        pointed = _pointed(search, dispatcher)
        choices = (pointed | set(program.calls.at(dispatcher))) & search.leading
        if len(choices) < 2 or search.declares_more(dispatcher):
            continue
        choices = set(map(program.behind_stub, choices)) - checks.aware
        if choices <= program.needs_more:
            continue
        users = defaultdict(list)
        for choice in sorted(choices):
            for function in (below(choice) & program.needs_more) - {choice}:
                users[function].append(choice)
        certain = None
        # What a pointer holds until the dispatcher overwrites it is the fallback.
        held = map(program.image.pointer, program.stores.at(dispatcher))
        defaults = program.starting(filter(None, held))
        for function, sharing in users.items():
            plain = (f for f in sharing if f not in program.needs_more)
            older = [f for f in plain if not search.declares_more(f)]
            if len(sharing) < 2 or not older or search.declares_more(function):
                continue
            if not all(map(search.can_decode, (dispatcher, *sharing))):
                return
            if certain is None:
                certain = _on_every_side(search, dispatcher, pointed, below)
            for choice, rival in itertools.product(older[:_TRIED], sharing[-_TRIED:]):
                if choice != rival and (
                    function in certain
                    or (choice in defaults and rival not in defaults)
                    or _built_for_less(search, choice, rival, function)
                ):
                    allowed = below(choice) - program.needs_more | {function}
                    if function in dict(search.walk([choice], allowed)):
                        yield from _shared_by(search, dispatcher, choice, rival, function)
                    break


def _shared_by(
    search: CallSearch, dispatcher: int, choice: int, rival: int, function: int
) -> Iterator[Unguarded]:
    if search.can_decode(function) and (rows := search.body(function).open_rows):
        reason = (
            f"{search.label(dispatcher)} chooses {search.label(choice)} for older CPUs, but that "
            f"calls this function just as {search.label(rival)} does: the linker may have kept "
            "the newer CPU's copy of an inline function."
        )
        yield Unguarded(function, "shared", reason, rows)


def _pointed(search: CallSearch, dispatcher: int) -> set[int]:
    """The functions whose address it takes, overwrites, or finds in a short table."""
    program = search.program
    addresses = program.takes.at(dispatcher)
    for table in {*addresses, *program.stores.at(dispatcher)}:
        for slot in range(table, table + 8 * _LONGEST_TABLE, 8):
            if not (target := program.image.pointer(slot)):
                break
            addresses.append(target)
    return program.starting(addresses) if addresses else set()


def _below(search: CallSearch, function: int) -> set[int]:
    """Return it and its near callees that lead to a lacking instruction, without dispatchers."""
    program, aware = search.program, search.checks.aware
    found = level = ({function} & search.leading) - aware
    for _ in range(_DEPTH):
        if level and len(found) < _MOST_BELOW:
            level = (program.calls.from_any(level) & search.leading) - aware - found
            found = found | level
    return found


def _built_for_less(search: CallSearch, choice: int, rival: int, function: int) -> bool:
    program = search.program
    if program.name(choice) and search.declares_more(rival):
        return True
    if rival in map(program.behind_stub, program.calls.at(choice)):
        return False
    if not (search.can_decode(function) and search.body(function).uses("mm", vex=True)):
        return False
    older, newer = search.body(choice), search.body(rival)
    if rival in program.wide and function in program.wide and older.uses("ymm", vex=True):
        return True
    # A compiler that may use AVX never emits the older SSE encodings.
    only_avx = newer.uses("mm", vex=True) and not newer.uses("xmm", vex=False)
    return only_avx and older.uses("xmm", vex=False)


def _on_every_side(
    search: CallSearch, dispatcher: int, pointed: set[int], below: Callable[[int], set[int]]
) -> set[int]:
    """The functions that are reached whatever the dispatcher finds."""
    program, body = search.program, search.body(dispatcher)
    marks = {index: set().union(*map(below, callees)) for index, callees in body.callees.items()}
    common = set.intersection(*map(below, pointed)) if len(pointed) > 1 else set()
    for index in body.live if common else ():
        address = rip_target(body.rows[index])
        if address and program.starting([address, program.image.pointer(address) or -1]) & pointed:
            marks[index] = common
    # What is called before the first test, or after the last, is not the dispatcher's choice.
    for index in body.unavoidable({index: [index] for index in body.callees}, body.visible_tests):
        del marks[index]
    return body.unavoidable(marks, body.tests)


def stray(search: CallSearch) -> Iterator[Unguarded]:
    """Find AVX2 code in which a compiler used the extra registers of AVX-512, as MSVC has done.

    Real AVX-512 kernels hold many functions that look the same. But those lie among code with
    512-bit and mask registers, and no plain AVX2 code calls them.
    """
    program = search.program
    narrow, wide = ordered(program.avx512 - program.wide), ordered(program.wide)
    after = wide.searchsorted(narrow)
    gaps = np.minimum(
        np.append(program.starts[wide], 1 << 40)[after] - program.ends[narrow],
        program.starts[narrow] - np.append(program.ends[wide], -1 << 40)[after - 1],
    )
    few = len(wide) < _FEW_KERNELS
    for function, gap in zip(narrow.tolist(), gaps.tolist(), strict=True):
        says_avx2 = "avx2" in features_in_name(program.name(function))
        if _says_avx512(search, function) or not (few or says_avx2 or gap >= _APART_FROM_MANY):
            continue
        caller = _avx2_caller(search, function)
        if caller is not None:
            evidence = f"its caller {search.label(caller)} is plain AVX2 code"
        elif says_avx2:
            evidence = "its name says AVX2"
        elif few and gap >= _APART_FROM_FEW and not _has_avx2_rival(search, function):
            evidence = "it lies apart from any AVX-512 kernel"
        else:
            continue
        if not search.can_decode(function):
            continue
        body = search.body(function)
        rows = body.unguarded_rows(body.visible_tests)
        rows = [index for index in rows if _HIGH_REGISTER.search(body.rows[index][3])]
        if rows and not any(_NO_VEX_TWIN.match(body.rows[index][2]) for index in body.lacking):
            reason = (
                "It uses AVX-512's registers 16 to 31 but nothing else of AVX-512, and "
                f"{evidence}: the compiler let them into code that is meant for AVX2."
            )
            yield Unguarded(function, "stray-evex", reason, rows)


def _says_avx512(search: CallSearch, function: int) -> bool:
    return "avx512f" in features_in_name(search.program.name(function))


def _avx2_caller(search: CallSearch, function: int) -> int | None:
    callers = [f for f in search.program.true_callers(function) if f not in search.program.avx512]
    for caller in sorted(callers, key=search.program.size)[:_CALLERS_TRIED]:
        if search.can_decode(caller) and not _says_avx512(search, caller):
            body = search.body(caller)
            callees = body.unavoidable(body.callees, body.visible_tests)
            if body.uses("ymm", vex=True) and function in map(search.program.behind_stub, callees):
                return caller
    return None


def _has_avx2_rival(search: CallSearch, function: int) -> bool:
    """Whether a dispatcher has another choice for AVX2, which leaves this one for AVX-512."""
    program = search.program
    users = program.takes.into_any([program.span(function)[0]])
    users.update(program.true_callers(function))
    if any(_says_avx512(search, user) for user in users):
        return True
    users &= search.checks.aware
    choices = program.calls.from_any(users) | program.starting(program.takes.from_any(users))
    rivals = set(map(search.program.behind_stub, choices)) - program.avx512
    return any(search.can_decode(f) and search.body(f).uses("ymm", vex=True) for f in rivals)
