"""Which thread ended the process, and with which fault."""

import signal
import struct
import time
from typing import NamedTuple

from crashsite.capture.linux import _proc, _ptrace
from crashsite.capture.linux._ptrace import CPU, Fault, Registers

FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_HANDLER_STACK = 1 << 17
_HANDLER_SECONDS = 60
_AT_ONCE = 2
_LARGEST_PROBE = 1 << 16


class Thread(NamedTuple):
    tid: int
    registers: Registers | None
    faults: list[Fault]


class Death(NamedTuple):
    thread: Thread
    fault: Fault | None
    own: bool
    """False where another program sent the signal."""


def who_died(pid: int, status: int, threads: list[Thread]) -> Death:
    """The main thread stands in where no thread was the cause."""
    fatal = [(t, t.faults[-1]) for t in threads if t.faults and t.faults[-1].signal == -status]
    if fatal:
        thread, fault = max(fatal, key=lambda pair: pair[1].time)
        return Death(thread, fault, fault.sender in (None, pid))
    calls = ("kill", "tgkill") if status < 0 else ("exit_group",)
    for thread in threads:
        if _ptrace.in_syscall(thread.registers, *calls):
            return Death(thread, None, True)
    return Death(next((t for t in threads if t.tid == pid), threads[0]), None, status >= 0)


def first_fault(death: Death, memory: _proc.Memory) -> Fault | None:
    """Handlers raise the signal again, abort or exit: the truth is the fault that they handle.

    While a handler runs, the kernel's frame above it holds the fault's stack pointer and pc.
    """
    recent = [
        (fault, (fault.registers[CPU.sp], fault.registers[CPU.pc]))
        for fault in death.thread.faults
        if fault.signal in FAULTS and fault.registers
        if time.monotonic() - fault.time < _HANDLER_SECONDS
    ]
    if death.thread.registers is None:
        return death.fault
    last = death.thread.registers[CPU.sp], death.thread.registers[CPU.pc]
    first, (sp, pc) = death.fault, last
    wiped = False
    for fault, place in reversed(recent):
        # The same place again: the handler returned, or found no stack to run on.
        if place != (sp, pc) and struct.pack("QQ", *place) not in memory.read(sp, _HANDLER_STACK):
            # A second handler that overflows the first one's stack wipes those frames.
            prompt = first and first.signal == fault.signal and first.time - fault.time < _AT_ONCE
            if not (prompt and (wiped or fault.sender is not None)):
                break
            wiped = fault.sender is not None
        first, (sp, pc) = fault, place
    return first


def is_stack_overflow(fault: Fault, mapped: list[_proc.Region]) -> bool:
    if fault.signal != signal.SIGSEGV or fault.sender is not None or fault.registers is None:
        return False
    sp = fault.registers[CPU.sp]
    if fault.address < sp:
        return sp - fault.address <= _LARGEST_PROBE
    # The stack pointer has left its stack, and the access lies between it and that stack.
    writable = [region for region in mapped if "w" in region.permissions and region.end > sp]
    return bool(writable) and sp <= fault.address < writable[0].start < sp + (1 << 30)
