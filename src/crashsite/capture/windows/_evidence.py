"""Read the evidence out of a process that is stopped at its death."""

import os
from contextlib import closing, suppress

from crashsite.binaries import instruction_at
from crashsite.capture.windows import _api, _thrown
from crashsite.capture.windows._dbghelp import Symbols, write_minidump
from crashsite.capture.windows._debuggee import Debuggee, Fault
from crashsite.capture.windows._python import python_stacks
from crashsite.diagnose import TERMINATE
from crashsite.environment import distributions
from crashsite.model import Evidence, ThreadStack

_OTHER_THREADS = 32


def examine(
    process: Debuggee, tid: int | None, code: int, fault: Fault | None, dumps: str | None
) -> Evidence:
    """Without `tid` it hangs, and the main thread stands in."""
    main = next(iter(process.threads))
    shown = [main] if tid else process.threads
    tid = tid or main
    others = [thread for thread in shown if thread != tid][:_OTHER_THREADS]
    context = fault.context if fault else process.context(tid)
    record = fault.record if fault else None
    evidence = Evidence(main_thread=tid == main, exit_code=record.code if record else code)
    if fault and not record:
        evidence.signal, evidence.exit_code = "SIGABRT", None
    if record and record.code in (_api.ACCESS_VIOLATION, _api.IN_PAGE_ERROR):
        evidence.fault_address = (*record.parameters, None, None)[1]
    if record and record.code == _api.ILLEGAL_INSTRUCTION:
        module = process.module_at(record.address)
        evidence.fault_file = module.path if module else None

    python = {}
    with suppress(Exception):
        python = python_stacks(process)
    evidence.python_stack = python.get(tid, [])
    with closing(Symbols(process)) as symbols:
        evidence.native_stack = symbols.stack(tid, context)
        evidence.other_threads = [
            ThreadStack(python.get(other, []), symbols.stack(other, process.context(other)))
            for other in others
        ]
    names = {frame.module for frame in evidence.native_stack}
    files = (module.path for module in process.modules.values() if module.name in names)
    evidence.distributions = distributions(files)
    innermost = evidence.native_stack[0].function if evidence.native_stack else None
    if record and innermost not in ("RaiseException", "RtlRaiseException"):
        evidence.instruction = instruction_at(process.read(record.address, 16), "x86_64")

    if any(frame.function in TERMINATE for frame in evidence.native_stack):
        evidence.stated_kind = "cpp-exception"
        record = _thrown.in_flight(process, context[_api.RSP])
    if record and (message := _thrown.describe(process, record)):
        evidence.stated_kind, evidence.message = "cpp-exception", message
    if dumps:
        path = os.path.join(dumps, f"crash-{process.pid}.dmp")
        evidence.minidump = path if write_minidump(process, tid, fault, path) else None
    return evidence
