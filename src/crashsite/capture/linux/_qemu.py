"""A guest of QEMU's user mode, as if it had run on the processor.

Its memory is the emulator's own, at the same addresses. QEMU's trace events say where the
guest's registers are, and where each signal's frame was written.
"""

import os
import re
import signal
import struct
import time
from contextlib import suppress

from crashsite.capture.linux import _proc
from crashsite.capture.linux._death import Death, Thread
from crashsite.capture.linux._ptrace import CPU, Fault, Registers

_LOG = "qemu-trace."
_EVENTS = ("queue_signal", "handle_signal", "setup_rt_frame", "dump_core_and_abort")
_EVENT = re.compile(r"user_(\w+) env=(\w+) (?:signal |frame_addr=)(\w+)")
_IN_STATE = (10, 11, 12, 5, 19, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0, 16)
_IN_FRAME = (9, 8, 7, 6, 3, 2, 1, 0, 14, 13, 4, 5, 12, 10, 11, 19, 16)
"""Where each register of CPUX86State, and of a signal frame, goes in `user_regs_struct`."""
_FRAME_REGISTERS = 48
_SI_TKILL, _SI_KERNEL = -6, 0x80


def tracing_options(folder: str) -> list[str]:
    events = ",".join(f"trace:user_{event}" for event in _EVENTS)
    return ["-d", f"{events},tid", "-D", os.path.join(folder, f"{_LOG}%d")]


def dying_thread(host: Death, threads: list[Thread]) -> Death:
    """The emulator ends by a signal to the whole process, which any of its threads may take."""
    logs = _logs(host.thread.tid)
    if f"{_LOG}{host.thread.tid}" in logs:
        return host
    return host._replace(thread=next((t for t in threads if f"{_LOG}{t.tid}" in logs), host.thread))


def guest_death(pid: int, host: Death, memory: _proc.Memory) -> Death:
    """Without registers where the guest did not die of a signal."""

    def registers(address: int, order: tuple[int, ...]) -> Registers:
        values = [0] * CPU.size
        saved = struct.unpack("17Q", memory.read(address, 136).ljust(136, b"\0"))
        for index, value in zip(order, saved, strict=True):
            values[index] = value
        return values

    faults: list[Fault] = []
    queued, pending, last = False, None, None
    for event, state, value in _events(host.thread.tid):
        if event == "queue_signal":
            queued = True
        elif event == "handle_signal":
            pending, queued = _fault(pid, int(value), host.thread, genuine=queued), False
        elif pending and event == "setup_rt_frame":
            saved = registers(int(value, 16) + _FRAME_REGISTERS, _IN_FRAME)
            if saved[CPU.sp]:  # Or there was no stack left to write it on.
                faults.append(pending._replace(registers=saved))
        elif pending:
            last = pending._replace(registers=registers(int(state, 16), _IN_STATE))
    if last is None:
        return Death(Thread(host.thread.tid, None, []), None, host.own)
    return Death(Thread(host.thread.tid, last.registers, [*faults, last]), last, host.own)


def _fault(pid: int, number: int, host: Thread, *, genuine: bool) -> Fault:
    """A bad access faults in the emulator too, which tells its address."""
    if not genuine:
        return Fault(number, _SI_TKILL, 0, pid, None, time.monotonic())
    real = [fault for fault in host.faults if fault.signal == number and fault.sender is None]
    unknown = _SI_KERNEL if number == signal.SIGSEGV else 1
    code, address = (real[-1].code, real[-1].address) if real else (unknown, 0)
    return Fault(number, code, address, None, None, time.monotonic())


def _events(tid: int) -> list[tuple[str, str, str]]:
    """A fork goes on writing to its parent's log, so the name does not tell which is open."""
    logs = _logs(tid)
    return logs.get(f"{_LOG}{tid}") or max(logs.values(), default=[])


def _logs(tid: int) -> dict[str, list[tuple[str, str, str]]]:
    """By name, the events of the last death in each open log that tells of one."""
    logs = {}
    for fd in os.listdir(f"/proc/{tid}/fd"):
        with suppress(OSError):
            name = os.path.basename(os.readlink(f"/proc/{tid}/fd/{fd}"))
            if name.startswith(_LOG):
                text = _proc.read(tid, f"fd/{fd}")[-2000:].decode("ascii", "replace")
                events = _EVENT.findall(text)
                ends = [i for i, event in enumerate(events) if event[0] == _EVENTS[-1]]
                if ends:
                    start = ends[-2] + 1 if len(ends) > 1 else 0
                    logs[name] = events[start : ends[-1] + 1]
    return logs


def guest_regions(mapped: list[_proc.Region]) -> list[_proc.Region]:
    """The emulator only reads the guest's code, so none of it is marked executable."""
    return [r._replace(permissions=r.permissions + "x") if r.path[:1] == "/" else r for r in mapped]
