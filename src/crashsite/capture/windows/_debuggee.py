"""One debugged process: its memory, threads and modules, and our breakpoints in it."""

import ctypes
import os
import struct
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from crashsite.capture.windows._api import RIP, Context, Record, kernel32, ntdll

_PAGE = 4096
_DONT_RESOLVE_DLL_REFERENCES = 1


class Module(NamedTuple):
    base: int
    size: int
    path: str

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class Fault(NamedTuple):
    record: Record | None
    """None for a call of `abort`."""
    context: Context


class Debuggee:
    def __init__(self, pid: int, handle: int) -> None:
        self.pid, self.handle = pid, handle
        self.threads: dict[int, int] = {}
        """Handles by id, the main thread first."""
        self.modules: dict[int, Module] = {}
        self.faults: defaultdict[int, deque[Fault]] = defaultdict(lambda: deque(maxlen=4))
        self.started = self.exiting = self.examined = False
        self._traps: dict[int, tuple[bytes, Callable[[int, Context], object]]] = {}
        emulated = ctypes.c_int()
        kernel32.IsWow64Process(handle, ctypes.byref(emulated))
        self.is_64_bit = not emulated.value

    @property
    def name(self) -> str:
        return next(iter(self.modules.values())).name

    def parent(self) -> int:
        information = (ctypes.c_uint64 * 6)()
        ntdll.NtQueryInformationProcess(self.handle, 0, information, 48, None)
        return int(information[5])

    def read(self, address: int, size: int) -> bytes:
        """As much as is mapped."""
        buffer = ctypes.create_string_buffer(size)
        if kernel32.ReadProcessMemory(self.handle, address, buffer, size, None):
            return buffer.raw
        first = (size // 2 + address) // _PAGE * _PAGE - address
        first += _PAGE * (first <= 0)
        if first >= size:
            return b""
        head = self.read(address, first)
        return head + self.read(address + first, size - first) if len(head) == first else head

    def integer(self, address: int, size: int = 8, *, signed: bool = False) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=signed)

    def string(self, address: int) -> str:
        return self.read(address, 2048).partition(b"\0")[0].decode(errors="replace")

    def write(self, address: int, data: bytes) -> None:
        kernel32.WriteProcessMemory(self.handle, address, data, len(data), None)
        kernel32.FlushInstructionCache(self.handle, address, len(data))

    def context(self, tid: int) -> Context:
        context = Context()
        kernel32.GetThreadContext(self.threads[tid], context.address)
        return context

    def set_context(self, tid: int, context: Context) -> None:
        kernel32.SetThreadContext(self.threads[tid], context.address)

    def add_module(self, file: int, base: int) -> Module:
        path = ctypes.create_unicode_buffer(4096)
        if not (file and kernel32.GetFinalPathNameByHandleW(file, path, len(path), 0)):
            kernel32.K32GetMappedFileNameW(self.handle, base, path, len(path))
        if file:
            kernel32.CloseHandle(file)
        header = self.read(base, 1024).ljust(1024, b"\0")
        at = min(struct.unpack_from("I", header, 0x3C)[0] + 0x50, 1020)
        name = path.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")
        self.modules[base] = Module(base, struct.unpack_from("I", header, at)[0], name)
        return self.modules[base]

    def remove_module(self, base: int) -> None:
        if module := self.modules.pop(base, None):
            self._traps = {a: x for a, x in self._traps.items() if not 0 <= a - base < module.size}

    def module_at(self, address: int) -> Module | None:
        return next((m for m in self.modules.values() if 0 <= address - m.base < m.size), None)

    def module_named(self, name: str) -> Module | None:
        return next((m for m in self.modules.values() if m.name.lower() == name), None)

    def trap(self, address: int, on_hit: Callable[[int, Context], object]) -> None:
        """Call back when a thread first gets there, with its id and registers."""
        self._traps[address] = self.read(address, 1), on_hit
        self.write(address, b"\xcc")

    def spring(self, tid: int, address: int) -> bool:
        """Handle a breakpoint if it is ours. Several threads may have hit it at once."""
        if address not in self._traps:
            return False
        original, on_hit = self._traps[address]
        self.write(address, original)
        context = self.context(tid)
        context[RIP] = address
        self.set_context(tid, context)
        on_hit(tid, context)
        return True

    def remove_traps(self) -> None:
        for address, (original, _) in self._traps.items():
            self.write(address, original)


def export(module: Module | None, name: str) -> int | None:
    offset = module and _export_offset(module.path, name)
    return module.base + offset if module and offset and 0 < offset < module.size else None


@cache
def _export_offset(path: str, name: str) -> int | None:
    image = kernel32.LoadLibraryExW(path, None, _DONT_RESOLVE_DLL_REFERENCES)
    if not image:
        return None
    address = kernel32.GetProcAddress(image, name.encode())
    kernel32.FreeLibrary(image)
    return int(address - image) if address else None
