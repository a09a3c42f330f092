"""Native stacks and minidumps, through Windows' dbghelp."""

import ctypes
import msvcrt
import os
import struct
from contextlib import suppress
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p, c_wchar_p

from crashsite.binaries import demangle, pe_function_at
from crashsite.capture.windows._api import RBP, RIP, RSP, Context, library
from crashsite.capture.windows._debuggee import Debuggee, Fault, Module
from crashsite.model import NativeFrame

_P, _DWORD, _ADDRESS = c_void_p, c_uint32, c_uint64
_dbghelp = library(
    "dbghelp",
    {
        "SymInitializeW": (c_int, _P, c_wchar_p, c_int),
        "SymCleanup": (c_int, _P),
        "SymLoadModuleExW": (_ADDRESS, _P, _P, c_wchar_p, _P, _ADDRESS, _DWORD, _P, _DWORD),
        "SymFunctionTableAccess64": (_P, _P, _ADDRESS),
        "StackWalk64": (c_int, _DWORD, _P, _P, _P, _P, _P, _P, _P, _P),
        "SymFromAddrW": (c_int, _P, _ADDRESS, _P, _P),
        "SymGetLineFromAddrW64": (c_int, _P, _ADDRESS, _P, _P),
        "MiniDumpWriteDump": (c_int, _P, _DWORD, _P, _DWORD, _P, _P, _P),
    },
)
_Lookup = ctypes.WINFUNCTYPE(_ADDRESS, _P, _ADDRESS)

_AMD64, _FLAT, _FUNCTION = 0x8664, 3, 5
_OPTIONS = 0x2 | 0x4 | 0x10 | 0x200 | 0x80000
"""Plain names, deferred loads, lines, and no dialog of either kind."""
_FRAMES = 256
_NAME = 2000
_WITH_REFERENCED_MEMORY_AND_THREADS = 0x1040

_known: dict[tuple[str, int, int], NativeFrame] = {}


class Symbols:
    def __init__(self, process: Debuggee) -> None:
        self._process, self._handle = process, process.handle
        self._loaded: set[int] = set()
        _dbghelp.SymSetOptions(_OPTIONS)
        # Beside each module only: a symbol server in _NT_SYMBOL_PATH would stall the run.
        folders = dict.fromkeys(os.path.dirname(m.path) for m in process.modules.values())
        _dbghelp.SymInitializeW(self._handle, ";".join(folders), False)

    def close(self) -> None:
        _dbghelp.SymCleanup(self._handle)

    def _base(self, _: int, address: int) -> int:
        module = self._process.module_at(address)
        if module and module.base not in self._loaded:
            self._loaded.add(module.base)
            _dbghelp.SymLoadModuleExW(
                self._handle, None, module.path, None, module.base, module.size, None, 0
            )
        return module.base if module else 0

    def _table(self, _: int, address: int) -> int:
        self._base(0, address)
        return _dbghelp.SymFunctionTableAccess64(self._handle, address) or 0

    def stack(self, tid: int, start: Context) -> list[NativeFrame]:
        process, context, frames = self._process, Context(start), []
        if not process.read(context[RIP], 1):
            # A call through a bad pointer: nothing ran there, so the caller is one step back.
            frames.append(NativeFrame(None))
            context[RIP] = process.integer(context[RSP])
            context[RSP] += 8
        frame = ctypes.create_string_buffer(512)
        for offset, register in ((0, RIP), (32, RBP), (48, RSP)):
            struct.pack_into("Q4xI", frame, offset, context[register], _FLAT)
        lookups = _Lookup(self._table), _Lookup(self._base)
        thread = process.threads[tid]
        while len(frames) < _FRAMES and _dbghelp.StackWalk64(
            _AMD64, self._handle, thread, frame, context.address, None, *lookups, None
        ):
            (pc,) = struct.unpack_from("Q", frame)
            inside = pc - bool(frames)
            if module := process.module_at(inside):
                frames.append(self._frame(module, pc, inside))
            elif process.read(pc, 1):
                frames.append(NativeFrame(None))
            else:
                break
        return frames

    def _frame(self, module: Module, pc: int, inside: int) -> NativeFrame:
        age = os.stat(module.path).st_mtime_ns if os.path.exists(module.path) else 0
        key = module.path, age, inside - module.base
        if key not in _known:
            _known[key] = self._look_up(module, pc, inside)
        return _known[key]

    def _look_up(self, module: Module, pc: int, inside: int) -> NativeFrame:
        self._base(0, inside)
        start, name = pe_function_at(module.path, inside - module.base) or (None, None)
        symbol = ctypes.create_string_buffer(struct.pack("I76xI", 88, _NAME), 88 + 2 * _NAME)
        if not name and _dbghelp.SymFromAddrW(self._handle, inside, byref(_ADDRESS()), symbol):
            address, tag = struct.unpack_from("56xQ8xI", symbol)
            (size,) = struct.unpack_from("28xI", symbol)
            # Without a PDB, dbghelp offers the nearest export, however far away it is.
            if address - module.base == start or (tag == _FUNCTION and inside < address + size):
                start = address - module.base
                name = demangle(ctypes.wstring_at(ctypes.addressof(symbol) + 84))
        file, number, line = None, None, ctypes.create_string_buffer(struct.pack("I", 40), 40)
        if _dbghelp.SymGetLineFromAddrW64(self._handle, inside, byref(_DWORD()), line):
            number, path = struct.unpack_from("16xI4xQ", line)
            file = ctypes.wstring_at(path)
        offset = pc - module.base - (start or 0 if name else 0)
        return NativeFrame(module.name, name, offset, bool(name), file, number)


def write_minidump(process: Debuggee, tid: int, fault: Fault | None, path: str) -> bool:
    information = None
    if fault and fault.record:
        code, address, parameters = fault.record
        fields = struct.pack(
            f"I12xQI4x{len(parameters)}Q", code, address, len(parameters), *parameters
        )
        record = ctypes.create_string_buffer(fields, 152)
        pointers = (_ADDRESS * 2)(ctypes.addressof(record), fault.context.address)
        information = struct.pack("=IQI", tid, ctypes.addressof(pointers), 0)
    with suppress(OSError), open(path, "wb") as file:
        handle, what = msvcrt.get_osfhandle(file.fileno()), _WITH_REFERENCED_MEMORY_AND_THREADS
        return bool(
            _dbghelp.MiniDumpWriteDump(
                process.handle, process.pid, handle, what, information, None, None
            )
        )
    return False
