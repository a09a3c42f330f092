"""Unwind and name Windows stacks with the system's dbghelp.dll."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref, c_int, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

from crashsite.binaries import demangle, pe_function_at
from crashsite.model import NativeFrame
from crashsite.stacks.snapshot import Module, Registers, Snapshot
from crashsite.stacks.unwinder import MAX_FRAMES, FrameAddress, FrameCache, Unwinder
from crashsite.stacks.win32 import load_library, make_context

assert sys.platform == "win32"

_P, _DWORD, _ADDRESS = c_void_p, c_uint32, c_uint64
dbghelp = load_library(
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
_Read = ctypes.WINFUNCTYPE(c_int, _P, _ADDRESS, _P, _DWORD, POINTER(_DWORD))
_Lookup = ctypes.WINFUNCTYPE(_ADDRESS, _P, _ADDRESS)

_AMD64, _FLAT, _FUNCTION = 0x8664, 3, 5
_OPTIONS = 0x2 | 0x4 | 0x10 | 0x200 | 0x80000
"""Plain names, deferred loads, lines, and no dialog of either kind."""
_NAME = 2000


class DbghelpUnwinder(Unwinder):
    """dbghelp is told of a module only when a frame is in it, because loading one is slow."""

    def __init__(self, snapshot: Snapshot, cache: FrameCache | None = None) -> None:
        super().__init__(snapshot, cache)
        self._handle = snapshot.memory.handle or id(self)
        self._loaded: set[Module] = set()
        dbghelp.SymSetOptions(_OPTIONS)
        # Look only beside each module: a symbol server in _NT_SYMBOL_PATH would stall the run.
        folders = dict.fromkeys(os.path.dirname(module.path) for module in snapshot.modules)
        dbghelp.SymInitializeW(self._handle, ";".join(folders), False)

    def close(self) -> None:
        dbghelp.SymCleanup(self._handle)

    def _read(self, _: int, address: int, buffer: int, size: int, count: Any) -> bool:
        data = self.snapshot.memory.read(address, size)
        ctypes.memmove(buffer, data, len(data))
        if count:
            count[0] = len(data)
        return bool(data) or not size

    def _base(self, _: int, address: int) -> int:
        module = self.snapshot.module_at(address)
        if module and module not in self._loaded:
            self._loaded.add(module)
            dbghelp.SymLoadModuleExW(
                self._handle, None, module.path, None, module.base, module.size, None, 0
            )
        return module.base if module else 0

    def _table(self, _: int, address: int) -> int:
        self._base(0, address)
        return dbghelp.SymFunctionTableAccess64(self._handle, address) or 0

    def _walk(self, registers: Registers, *, in_call: bool) -> list[FrameAddress]:
        frame, context = ctypes.create_string_buffer(512), make_context(registers)
        for offset, name in ((0, "pc"), (32, "rbp"), (48, "sp")):
            struct.pack_into("Q4xI", frame, offset, registers[name], _FLAT)
        callbacks = _Read(self._read), _Lookup(self._table), _Lookup(self._base)
        addresses: list[FrameAddress] = []
        # With a callback that reads memory, any number may stand for the thread's handle.
        while len(addresses) + in_call < MAX_FRAMES and dbghelp.StackWalk64(
            _AMD64, self._handle, registers["sp"], frame, context, *callbacks, None
        ):
            (pc,) = struct.unpack_from("Q", frame)
            addresses.append((pc, pc - bool(addresses or in_call)))
        return addresses

    def _look_up(self, module: Module, pc: int, inside: int) -> Iterator[NativeFrame]:
        self._base(0, inside)
        start, name = pe_function_at(module.path, inside - module.base) or (None, None)
        symbol = ctypes.create_string_buffer(struct.pack("I76xI", 88, _NAME), 88 + 2 * _NAME)
        if not name and dbghelp.SymFromAddrW(self._handle, inside, byref(_ADDRESS()), symbol):
            address, tag = struct.unpack_from("56xQ8xI", symbol)
            (size,) = struct.unpack_from("28xI", symbol)
            # Without a PDB, dbghelp offers the nearest export, however far away it is.
            if address - module.base == start or (tag == _FUNCTION and inside < address + size):
                start = address - module.base
                name = demangle(ctypes.wstring_at(ctypes.addressof(symbol) + 84))
        file, number, line = None, None, ctypes.create_string_buffer(struct.pack("I", 40), 40)
        if dbghelp.SymGetLineFromAddrW64(self._handle, inside, byref(_DWORD()), line):
            number, path = struct.unpack_from("16xI4xQ", line)
            file = ctypes.wstring_at(path)
        offset = pc - module.base - (start or 0 if name else 0)
        yield NativeFrame(module.name, name, offset, bool(name), file, number)
