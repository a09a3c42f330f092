"""Which fault a thread is dying of."""

import struct

from crashsite.capture.windows._api import RIP, RSP
from crashsite.capture.windows._debuggee import Debuggee, Fault

_HANDLER_STACK = 1 << 18


def first_fault(process: Debuggee, tid: int, last: Fault | None) -> Fault | None:
    """Handlers abort, exit or fault again: the truth is the fault that they handle.

    While a handler runs, the fault's CONTEXT lies on the stack between it and the fault.
    """
    sp = (last.context if last else process.context(tid))[RSP]
    for fault in process.faults[tid]:
        depth = fault.context[RSP] - sp
        if not 0 < depth < _HANDLER_STACK:
            continue
        if fault.record is None:
            return fault  # `abort` never returns.
        stack, saved = process.read(sp, depth), struct.pack("Q", fault.context[RSP])
        at = -1
        while (at := stack.find(saved, at + 1)) >= 0:
            pc = int.from_bytes(stack[at + RIP - RSP :][:8], "little")
            if pc == fault.context[RIP]:
                return fault
    return last
