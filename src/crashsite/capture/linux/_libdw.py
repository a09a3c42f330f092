"""The part of elfutils' libdw that we call. pystack's wheel ships the library."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from pystack import _pystack

# A handle also finds the symbols of the libraries that it is linked to.
dw = ctypes.CDLL(_pystack.__file__)

_P, _WORD = c_void_p, c_uint64
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dwfl_begin": (_P, _P),
    "dwfl_standard_find_debuginfo": (
        c_int,
        _P,
        _P,
        c_char_p,
        _WORD,
        c_char_p,
        c_char_p,
        c_uint,
        _P,
    ),
    "dwfl_report_module": (_P, _P, c_char_p, _WORD, _WORD),
    "dwfl_report_end": (c_int, _P, _P, _P),
    "dwfl_attach_state": (c_bool, _P, _P, c_int, _P, _P),
    "dwfl_thread_state_registers": (c_bool, _P, c_int, c_uint, _P),
    "dwfl_thread_state_register_pc": (None, _P, _WORD),
    "dwfl_getthread_frames": (c_int, _P, c_int, _P, _P),
    "dwfl_frame_pc": (c_bool, _P, _P, _P),
    "dwfl_module_getelf": (_P, _P, _P),
    "dwfl_module_addrinfo": (c_char_p, _P, _WORD, _P, _P, _P, _P, _P),
    "dwfl_module_getsymtab": (c_int, _P),
    "dwfl_module_getsym_info": (c_char_p, _P, c_int, _P, _P, _P, _P, _P),
    "dwfl_module_getsrc": (_P, _P, _WORD),
    "dwfl_lineinfo": (c_char_p, _P, _P, _P, _P, _P, _P),
    "dwfl_module_addrdie": (_P, _P, _WORD, _P),
    "dwarf_getscopes": (c_int, _P, _WORD, _P),
    "dwarf_getscopes_die": (c_int, _P, _P),
    "dwarf_tag": (c_int, _P),
    "dwarf_attr_integrate": (_P, _P, c_uint, _P),
    "dwarf_formstring": (c_char_p, _P),
    "dwarf_formudata": (c_int, _P, _P),
    "dwarf_getsrcfiles": (c_int, _P, _P, _P),
    "dwarf_filesrc": (c_char_p, _P, ctypes.c_size_t, _P, _P),
}
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(dw, _name).restype, getattr(dw, _name).argtypes = _result, _arguments

Opaque = _WORD * 4
"""A Dwarf_Die or a Dwarf_Attribute."""
Symbol = _WORD * 3
"""An Elf64_Sym; its last word is the size."""

FindDebugInfo = CFUNCTYPE(c_int, _P, _P, c_char_p, _WORD, c_char_p, c_char_p, c_uint, _P)
NextThread = CFUNCTYPE(c_int, _P, _P, _P)
GetThread = CFUNCTYPE(c_bool, _P, c_int, _P, _P)
ReadMemory = CFUNCTYPE(c_bool, _P, _WORD, POINTER(_WORD), _P)
SetRegisters = CFUNCTYPE(c_bool, _P, _P)
OnFrame = CFUNCTYPE(c_int, _P, _P)

TAG_INLINED, TAG_SUBPROGRAM = 0x1D, 0x2E
AT_NAME, AT_CALL_FILE, AT_CALL_LINE, AT_LINKAGE_NAME = 0x03, 0x58, 0x59, 0x6E


def table(size: int, *functions: Any) -> ctypes.Array[c_void_p]:
    """A struct of callbacks. The caller keeps the functions alive."""
    return (c_void_p * size)(*(ctypes.cast(function, c_void_p) for function in functions))
