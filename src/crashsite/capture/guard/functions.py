"""The allocation functions that the guard serves, and what each one's arguments are."""

import re
from typing import Literal, NamedTuple


class Function(NamedTuple):
    """The fields that are numbers are the positions of arguments."""

    action: Literal["allocate", "reallocate", "free", "measure", "mask"]
    sizes: tuple[int, ...] = ()
    """Their product is the size."""
    alignment: int | None = None
    result: int | None = None
    """Where it stores the block, if it returns 0 instead."""
    copies_text: bool = False
    """Whether the block gets the first argument's text, of which `sizes` is the longest."""


_MALLOC, _CALLOC = Function("allocate", (0,)), Function("allocate", (0, 1))
_REALLOC, _FREE = Function("reallocate", (1,)), Function("free")
_NOTHROW, _ALIGNED = "RKSt9nothrow_t", "St11align_val_t"


def _python(prefix: str) -> dict[str, Function]:
    kinds = {"Malloc": _MALLOC, "Calloc": _CALLOC, "Realloc": _REALLOC, "Free": _FREE}
    return {prefix + name: function for name, function in kinds.items()}


NUMPY = re.compile(r"_multiarray_umath\.")
PLAIN = {"malloc": _MALLOC, "calloc": _CALLOC, "realloc": _REALLOC, "free": _FREE}
PLAIN |= _python("PyMem_Raw")
"""NumPy gets its buffers through these."""

FUNCTIONS = {
    **PLAIN,
    "reallocarray": Function("reallocate", (1, 2)),
    "aligned_alloc": Function("allocate", (1,), alignment=0),
    "memalign": Function("allocate", (1,), alignment=0),
    "posix_memalign": Function("allocate", (2,), alignment=1, result=0),
    **dict.fromkeys(("strdup", "__strdup"), Function("allocate", copies_text=True)),
    **dict.fromkeys(("strndup", "__strndup"), Function("allocate", (1,), copies_text=True)),
    **dict.fromkeys(("pthread_sigmask", "sigprocmask"), Function("mask")),
    "malloc_usable_size": Function("measure"),
    **_python("PyMem_"),
    # `PyObject_Free` is called for each object, so it is left to fault on the few that are ours.
    **{name: x for name, x in _python("PyObject_").items() if x is not _FREE},
    # C++ `new`, `new[]`, `delete` and `delete[]`.
    **{f"_Zn{x}m{rest}": _MALLOC for x in "wa" for rest in ("", _NOTHROW)},
    **{
        f"_Zn{x}m{_ALIGNED}{rest}": Function("allocate", (0,), alignment=1)
        for x in "wa"
        for rest in ("", _NOTHROW)
    },
    **{
        f"_Zd{x}Pv{rest}": _FREE
        for x in "la"
        for rest in ("", "m", _NOTHROW, _ALIGNED, f"m{_ALIGNED}", _ALIGNED + _NOTHROW)
    },
}

EVERYWHERE = {name for name, x in FUNCTIONS.items() if x.action in ("reallocate", "measure")}
"""Any module may call these on a guarded block, and we cannot finish such a call once it faults."""
