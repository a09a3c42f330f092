"""Whether two crashes are one bug, when they may come from different builds."""

import re

from crashsite.model import Crash

MEMORY_KINDS = ("segfault", "bus-error", "heap-corruption")
_GENERATED = re.compile(
    r"(?<=\+)0x[0-9a-f]+"  # An offset in a stripped library.
    r"|(?<=__pyx_)\S+"  # Cython numbers its functions.
    r"|\.(?:isra|part|constprop|cold|lto_priv|llvm)[.\w]*"
)


def same(a: Crash, b: Crash, *, rebuilt: bool = False) -> bool:
    """They match on the strongest key that both have. `rebuilt`: their code may have moved."""
    if a.kind != b.kind:
        return False
    if a.kind == "heap-corruption" and _test(a) == _test(b):
        return True  # Where the damage is noticed is chance.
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


def related(a: Crash, b: Crash) -> bool:
    """Whether they could be of one family: one place, or memory faults around a damaged heap."""
    kinds = {a.kind, b.kind}
    keys = (a.native_key, b.native_key), (a.python_key, b.python_key)
    return (
        any(x and y and x.partition(": ")[2] == y.partition(": ")[2] for x, y in keys)
        or bool(a.test and _test(a) == _test(b) and a.fatal and b.fatal)
        or ("heap-corruption" in kinds and kinds <= set(MEMORY_KINDS))
    )


def _test(crash: Crash) -> str:
    return (crash.test or "").partition("[")[0]


def _library(key: str) -> str:
    return re.split(r"[!+]", key)[0]


def _stable(key: str) -> str:
    def keep(match: re.Match[str]) -> str:
        return re.sub(r"\d+", "", match[0]) if match[0][0] not in "0." else ""

    return _GENERATED.sub(keep, key)
