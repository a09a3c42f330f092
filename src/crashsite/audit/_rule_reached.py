"""Code that the loader, Python or another library reaches with no CPU check on the way."""

from collections.abc import Iterator

from crashsite.audit._entries import at_load
from crashsite.audit._search import Leak, Search

_CHOSEN_INTERFACE = 64
"""A library with more exports than this may well export its kernels."""
_SAMPLE = 300


def reached(search: Search) -> Iterator[Leak]:
    program, checks, image = search.program, search.checks, search.program.image
    methods = {f: name for table in search.tables.values() for f, name in table.items() if name}
    loading = at_load(program)
    for path in search.exposed(list(loading)):
        if called := [index for index, function in enumerate(path) if function in methods]:
            source = f"Python's call of {methods[path[called[0]]]}()"
            yield _leak(search, "python", source, path[called[0] :])
        else:
            yield _leak(search, "load", loading[path[0]], path)

    exports = program.starting(image.exports if image.is_library else ()) & search.leading
    exports -= set(loading)
    pointed = program.starting(image.targets[~image.fixed | image.is_pe].tolist())
    pointed |= program.starting(program.takes.targets.tolist())
    may_be_kernels = checks.own and len(image.exports) > _CHOSEN_INTERFACE and not _all_avx(search)
    if checks.own:
        # An export that the binary uses itself, or that says what it needs, may be a kernel.
        exports -= pointed | program.calls.from_any(program.callers.from_any(exports))
        declared = (function for function in exports if search.declares_more(function))
        exports -= program.needy if may_be_kernels else set(declared)
    named = program.starting(image.names) & program.needy
    for path in search.exposed(
        sorted(exports), program.callers.closure(named) if may_be_kernels else None
    ):
        if not may_be_kernels or _steps_up(search, path):
            yield _leak(search, "export", "an export", path)

    if not checks.own:
        pointed -= program.starting(program.takes.from_any(checks.aware)) | set(loading)
        for path in search.exposed(sorted(pointed)):
            yield _leak(search, "pointer", "a function pointer", path)


def _all_avx(search: Search) -> bool:
    """Whether a sample of the small functions shows AVX throughout, and so no older fallbacks."""
    program = search.program
    if "avx" in program.features or len(program.needy) * 20 < len(program.starts):
        return False
    every = range(0, len(program.starts), len(program.starts) // _SAMPLE + 1)
    bodies = [search.body(function) for function in every if program.size(function) < 400]
    newer, older = (sum(body.uses("mm", vex) for body in bodies) for vex in (True, False))
    return newer > 10 * (older + 1)


def _steps_up(search: Search, path: list[int]) -> bool:
    """Whether code for any CPU calls a named function that was compiled for a newer one."""
    *callers, last = (f for f in path if not search.program.is_stub(f))
    if not (callers and search.program.name(last)) or any(map(search.declares_more, path)):
        return False
    caller = search.body(callers[-1])
    if caller.lacking or search.body(last).uses("xmm", vex=False):
        return False
    others = search.program.true_callers(last)
    return caller.uses("xmm", vex=False) or any(map(search.declares_more, others))


def _leak(search: Search, rule: str, source: str, path: list[int]) -> Leak:
    names = [search.label(function) for function in path if not search.program.is_stub(function)]
    shown = names if len(names) < 6 else [*names[:2], "...", *names[-2:]]
    route = f" ({' > '.join(shown)})" if len(names) > 1 else ""
    reason = f"Reached from {source}{route} with no CPU check on the way."
    if not search.checks.own:
        reason += " This file's own code never asks what the CPU has."
    root = search.program.name(path[0])
    return Leak(path[-1], rule, reason, search.body(path[-1]).open_rows, root)
