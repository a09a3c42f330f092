"""AVX2 code into which a compiler has let AVX-512's extra registers slip, as MSVC has.

Real AVX-512 kernels hold many functions that look the same. What tells them apart is their company:
they lie among code with 512-bit and mask registers, and no plain AVX2 code calls them.
"""

import re
from collections.abc import Iterator

import numpy as np

from crashsite.audit._names import promised
from crashsite.audit._search import Leak, Search

_HIGH_REGISTER = re.compile(r"[xy]mm(1[6-9]|[23]\d)")
_NO_VEX_TWIN = re.compile(
    r"\?|k|v(align|rcp14|rsqrt14|get|scalef|fixup|range|reduce|cvt\w*(u[dqs]|qq)|shuf[if]|dbpsad)"
    r"|vp?(compress|expand|scatter)|vp(ternlog|erm[it]2|erm[bw]|ro[lr]|opcnt|lzcnt|madd52|dp|sh[lr]d)"
    r"|vp(mov(u?s)?(q[dwb]|d[wb]|wb)|(abs|m(ax|in)[su]|srav?|mull)q)$"
)
_FEW_KERNELS = 16
_APART_FROM_FEW, _APART_FROM_MANY = 16 << 10, 128 << 10
_CALLERS_TRIED = 4


def stray(search: Search) -> Iterator[Leak]:
    program = search.program
    narrow, wide = (
        np.array(sorted(s), np.int64) for s in (program.avx512 - program.wide, program.wide)
    )
    after = wide.searchsorted(narrow)
    gaps = np.minimum(
        np.append(program.starts[wide], 1 << 40)[after] - program.ends[narrow],
        program.starts[narrow] - np.append(program.ends[wide], -1 << 40)[after - 1],
    )
    few = len(wide) < _FEW_KERNELS
    for function, gap in zip(narrow.tolist(), gaps.tolist(), strict=True):
        says_avx2 = "avx2" in promised(program.name(function))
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
        if not search.affordable(function):
            continue
        body = search.body(function)
        rows = body.unguarded_rows(body.visible_tests)
        rows = [index for index in rows if _HIGH_REGISTER.search(body.rows[index][3])]
        if rows and not any(_NO_VEX_TWIN.match(body.rows[index][2]) for index in body.lacking):
            reason = (
                "It uses AVX-512's registers 16 to 31 but nothing else of AVX-512, and "
                f"{evidence}: the compiler let them into code that is meant for AVX2."
            )
            yield Leak(function, "stray-evex", reason, rows)


def _says_avx512(search: Search, function: int) -> bool:
    return "avx512f" in promised(search.program.name(function))


def _avx2_caller(search: Search, function: int) -> int | None:
    callers = [f for f in search.program.true_callers(function) if f not in search.program.avx512]
    for caller in sorted(callers, key=search.program.size)[:_CALLERS_TRIED]:
        if search.affordable(caller) and not _says_avx512(search, caller):
            body = search.body(caller)
            called = map(
                search.program.behind_stub, body.unavoidable(body.callees, body.visible_tests)
            )
            if body.uses("ymm", vex=True) and function in called:
                return caller
    return None


def _has_avx2_rival(search: Search, function: int) -> bool:
    """Whether a dispatcher has another choice for AVX2, which leaves this one for AVX-512."""
    program = search.program
    users = {
        *search.program.true_callers(function),
        *program.takes.into_any([program.span(function)[0]]),
    }
    if any(_says_avx512(search, user) for user in users):
        return True
    users &= search.checks.aware
    choices = program.calls.from_any(users) | program.starting(program.takes.from_any(users))
    rivals = set(map(search.program.behind_stub, choices)) - program.avx512
    return any(search.affordable(f) and search.body(f).uses("ymm", vex=True) for f in rivals)
