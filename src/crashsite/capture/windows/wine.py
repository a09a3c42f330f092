"""Workarounds for Wine's own faults. None of this is active on Windows."""

from crashsite.capture.windows import api
from crashsite.capture.windows.debuggee import Debuggee
from crashsite.stacks import win32

ACTIVE = hasattr(api.ntdll, "wine_get_version")

_IF_DEBUGGED = bytes.fromhex("8078020075")


def prepare(process: Debuggee) -> None:
    """The path that Wine takes to raise an exception under a debugger damages registers.

    Without it, an exception that software raises reaches us only if nothing handles it.
    """
    if ACTIVE and (start := process.find_export("ntdll.dll", "RtlRaiseException")):
        found = process.read(start, 256).find(_IF_DEBUGGED)
        if found >= 0:
            process.write(start + found + len(_IF_DEBUGGED) - 1, b"\x90\x90")


def gets_no_second_chance(process: Debuggee, code: int) -> bool:
    """Wine hangs or exits 0 after a stack overflow, and swallows a fault at DLL unload."""
    return ACTIVE and (code == win32.STACK_OVERFLOW or (process.exiting and code >> 28 == 0xC))
