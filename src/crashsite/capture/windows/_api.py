"""The Windows functions that we call, and the layouts of x86-64."""

import ctypes
import struct
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any, NamedTuple

_P, _DWORD = c_void_p, c_uint32


def library(name: str, signatures: dict[str, tuple[Any, ...]]) -> Any:
    dll = ctypes.WinDLL(name, use_last_error=True, winmode=0x800)  # From System32 only.
    for function, (result, *arguments) in signatures.items():
        getattr(dll, function).restype, getattr(dll, function).argtypes = result, arguments
    return dll


kernel32 = library(
    "kernel32",
    {
        "WaitForDebugEvent": (c_int, _P, _DWORD),
        "ContinueDebugEvent": (c_int, _DWORD, _DWORD, _DWORD),
        "DebugActiveProcessStop": (c_int, _DWORD),
        "CloseHandle": (c_int, _P),
        "ReadProcessMemory": (c_int, _P, _P, _P, c_size_t, _P),
        "WriteProcessMemory": (c_int, _P, _P, c_char_p, c_size_t, _P),
        "FlushInstructionCache": (c_int, _P, _P, c_size_t),
        "VirtualAllocEx": (_P, _P, _P, c_size_t, _DWORD, _DWORD),
        "GetThreadContext": (c_int, _P, _P),
        "SetThreadContext": (c_int, _P, _P),
        "SuspendThread": (_DWORD, _P),
        "ResumeThread": (_DWORD, _P),
        "TerminateProcess": (c_int, _P, _DWORD),
        "IsWow64Process": (c_int, _P, _P),
        "GetFinalPathNameByHandleW": (_DWORD, _P, c_wchar_p, _DWORD, _DWORD),
        "K32GetMappedFileNameW": (_DWORD, _P, _P, c_wchar_p, _DWORD),
        "LoadLibraryExW": (_P, c_wchar_p, _P, _DWORD),
        "GetProcAddress": (c_uint64, _P, c_char_p),
        "FreeLibrary": (c_int, _P),
        "CreateJobObjectW": (_P, _P, _P),
        "SetInformationJobObject": (c_int, _P, c_int, _P, _DWORD),
        "AssignProcessToJobObject": (c_int, _P, _P),
        "GetCurrentProcess": (_P,),
    },
)
ntdll = library("ntdll", {"NtQueryInformationProcess": (c_int, _P, c_int, _P, _DWORD, _P)})

EXCEPTION, CREATE_THREAD, CREATE_PROCESS, EXIT_THREAD, EXIT_PROCESS, LOAD_DLL, UNLOAD_DLL = range(
    1, 8
)
CONTINUE, NOT_HANDLED = 0x10002, 0x80010001

BREAKPOINT, WOW64_BREAKPOINT = 0x80000003, 0x4000001F
ACCESS_VIOLATION, IN_PAGE_ERROR, INVALID_HANDLE = 0xC0000005, 0xC0000006, 0xC0000008
ILLEGAL_INSTRUCTION, STACK_OVERFLOW, FAIL_FAST = 0xC000001D, 0xC00000FD, 0xC0000409
MSVC_EXCEPTION, GCC_EXCEPTION = 0xE06D7363, 0x20474343

RAX, RCX, RDX, RSP, RBP, RIP = 0x78, 0x80, 0x88, 0x98, 0xA0, 0xF8
_CONTEXT_SIZE, _CONTEXT_FLAGS, _CONTEXT_FULL = 1232, 0x30, 0x10000B


class Context:
    """A thread's registers, by their offset in CONTEXT, which must be aligned."""

    def __init__(self, source: "Context | None" = None) -> None:
        self._buffer = ctypes.create_string_buffer(_CONTEXT_SIZE + 16)
        self.address = (ctypes.addressof(self._buffer) + 15) & ~15
        self[_CONTEXT_FLAGS] = _CONTEXT_FULL
        if source:
            ctypes.memmove(self.address, source.address, _CONTEXT_SIZE)

    def __getitem__(self, register: int) -> int:
        return c_uint64.from_address(self.address + register).value

    def __setitem__(self, register: int, value: int) -> None:
        c_uint64.from_address(self.address + register).value = value


class Record(NamedTuple):
    """An EXCEPTION_RECORD."""

    code: int
    address: int
    parameters: tuple[int, ...]

    @classmethod
    def parse(cls, data: bytes, offset: int = 0) -> "Record":
        code, _, _, address, count = struct.unpack_from("IIQQI", data, offset)
        return cls(code, address, struct.unpack_from(f"{min(count, 15)}Q", data, offset + 32))
