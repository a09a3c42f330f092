"""Whether two crashes are one bug, when they may come from different builds."""

import re

from crashsite.diagnose import BUILT_IN, blame, module_name
from crashsite.model import Crash

MEMORY_KINDS = ("segfault", "bus-error", "heap-corruption")
_ALLOCATOR = (
    r"(?:_int_|__libc_|__GI_(?:__libc_)?|py|mi_)?(?:c?free|[mc]alloc|realloc)(?:$|_(?:consolidate|alloc|free|merge))"
    r"|unlink_chunk|tcache_|_PyObject_(?:Malloc|Free)|Rtlp?\w*Heap"
)
_ALLOCATING = r"^(?:_int_|__libc_|__GI_(?:__libc_)?|sys)?[mc]alloc$|^Rtlp?AllocateHeap"
_OVERWRITTEN = r"^(?:[mc]alloc|malloc_consolidate)\(\): |^corrupted "
"""glibc's words for damage that it meets in blocks other than the one that it was given."""
_GENERATED = re.compile(
    r"(?<=\+)0x[0-9a-f]+"  # An offset in a stripped library.
    r"|(?<=__pyx_)\S+"  # Cython numbers its functions.
    r"|\.(?:isra|part|constprop|cold|lto_priv|llvm)[.\w]*"
)


def same(a: Crash, b: Crash, *, rebuilt: bool = False, apart: bool = False) -> bool:
    """Whether they match on the strongest key that both have.

    `rebuilt`: their code may have moved. `apart`: the run of one had none of the other's tests.
    """
    if _is_one_corruption(a, b, apart):
        return True
    if a.kind != b.kind:
        return False
    if a.native_key and b.native_key:
        if a.native_key == b.native_key or not rebuilt:
            return a.native_key == b.native_key
        if _stable(a.native_key) == _stable(b.native_key) and "+0x" not in a.native_key:
            return True
        # Without a name on one side, the library and the Python caller are all that is left.
        nameless = "+0x" in a.native_key + b.native_key
        alike = _library(a.native_key) == _library(b.native_key)
        return nameless and alike and (a.python_key == b.python_key or _test(a) == _test(b))
    if a.python_key and b.python_key:
        return a.python_key == b.python_key
    return a.signature == b.signature


def _is_one_corruption(a: Crash, b: Crash, apart: bool) -> bool:
    """Where damage to the heap is noticed is chance, but a bad free is its caller's own fault."""
    damaged = [_is_heap_damage(crash) for crash in (a, b)]
    if not any(damaged):
        return False
    first, second = (_caller(crash) for crash in (a, b))
    one_test = bool(a.test) and _test(a) == _test(b)
    two_libraries = bool(first and second) and first != second
    if not all(damaged):
        together = one_test or not (a.test or b.test or two_libraries)
        return together and (_is_wild(a) or _is_wild(b))
    freeing = [_is_freeing(crash) for crash in (a, b)]
    if two_libraries:
        return not (all(freeing) if one_test else any(freeing) or apart)
    return one_test or not apart or bool(first and first == second)


def _caller(crash: Crash) -> str | None:
    """The library that was running, unless that is Python itself."""
    culprit = blame(crash.native_stack, BUILT_IN).culprit
    return module_name(culprit) if culprit and culprit.module else None


def _is_freeing(crash: Crash) -> bool:
    """Whether the allocator refused a pointer, and did not come upon overwritten memory."""
    if crash.message and re.search(_OVERWRITTEN, crash.message):
        return False
    names = (frame.function or "" for frame in crash.native_stack[:12])
    return not any(re.search(_ALLOCATING, name) for name in names)


def related(a: Crash, b: Crash) -> bool:
    """Whether they could be of one family: one place, or memory faults around a damaged heap."""
    kinds = {a.kind, b.kind}
    keys = (a.native_key, b.native_key), (a.python_key, b.python_key)
    return (
        any(x and y and x.partition(": ")[2] == y.partition(": ")[2] for x, y in keys)
        or bool(a.test and _test(a) == _test(b) and a.fatal and b.fatal)
        or ("heap-corruption" in kinds and kinds <= set(MEMORY_KINDS))
    )


def _is_heap_damage(crash: Crash) -> bool:
    names = (frame.function or "" for frame in crash.native_stack[:4])
    in_allocator = crash.kind in MEMORY_KINDS and any(re.match(_ALLOCATOR, name) for name in names)
    return crash.kind == "heap-corruption" or in_allocator


def _is_wild(crash: Crash) -> bool:
    """A fault on a pointer that was overwritten, not on one that is null."""
    far = (crash.fault_address or 0) >= 1 << 16 or crash.signal_code == "SI_KERNEL"
    return crash.kind == "segfault" and far


def _test(crash: Crash) -> str:
    return (crash.test or "").partition("[")[0]


def _library(key: str) -> str:
    return re.split(r"[!+]", key)[0]


def _stable(key: str) -> str:
    def keep(match: re.Match[str]) -> str:
        return re.sub(r"\d+", "", match[0]) if match[0][0] not in "0." else ""

    return _GENERATED.sub(keep, key)
