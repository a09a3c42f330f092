"""The Linux kernel's lines on faults and on kills for lack of memory."""

import re

from crashsite.logs._frames import frame
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.model import Evidence

_TRAPS = {
    "segfault": "SIGSEGV",
    "general protection": "SIGSEGV",
    "trap invalid opcode": "SIGILL",
    "trap divide error": "SIGFPE",
    "trap stack segment": "SIGBUS",
    "trap int3": "SIGTRAP",
}
_FAULT = (
    rf"\[(\d{{1,9}})\]:? ({'|'.join(_TRAPS)})(?: fault| at ([0-9a-f]{{1,16}}))? ip[ :][0-9a-f]+ "
    r"sp[ :][0-9a-f]+ error[ :]\w+(?: in ([^\s\[]+)(?: \(deleted\))?\[(?:([0-9a-f]+),)?)?"
)
_OUT_OF_MEMORY = (
    r"[Oo]ut of memory(?: \(.*\))?: Kill(?:ed)? process \d+|Killed process \d+ \(.*\).* total-vm:"
    r"|Detected \d+ oom[-_]kill event|(?:[Rr]eason\"?: +\"?|\d+/\d+ +)OOMKilled\b"
    r'|"OOMKilled": true'
)


def read(window: Window, line: Line) -> Sighting | None:
    if found := re.search(_FAULT, line.text):
        evidence = Evidence(signal=_TRAPS[found[2]], pid=int(found[1]))
        evidence.fault_address = int(found[3], 16) if found[3] else None
        if found[4]:
            # Older kernels give only the start of a mapping, which is not that of the module.
            evidence.native_stack = [frame(found[4], None, int(found[5], 16) if found[5] else None)]
    elif found := re.search(_OUT_OF_MEMORY, line.text):
        evidence = Evidence(signal="SIGKILL", out_of_memory=True)
        if victim := re.search(r"process (\d{1,9}) ", line.text):
            evidence.pid = int(victim[1])
    else:
        return None
    if is_quoted(window, line, line.text[: found.start()]):
        return None
    return Sighting(Teller.OBSERVER, evidence, line.start, line.end)
