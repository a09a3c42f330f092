"""Read the evidence out of a process that stands at its exit."""

import os
import signal
from contextlib import closing, suppress

from pystack.engine import get_process_threads

from crashsite.binaries import demangle, instruction_at
from crashsite.capture._isolation import isolated
from crashsite.capture.linux import _proc, _qemu
from crashsite.capture.linux._death import Death, Thread, first_fault, is_stack_overflow
from crashsite.capture.linux._ptrace import CPU, Fault, Registers
from crashsite.capture.linux._unwind import Symbols, Unwinder
from crashsite.environment import distributions
from crashsite.model import Evidence, NativeFrame, PythonFrame, ThreadStack

_PYTHON_FRAMES = 200
_OTHER_THREADS = 32
_CODES = {
    signal.SIGSEGV: ("SEGV_MAPERR", "SEGV_ACCERR"),
    signal.SIGBUS: ("BUS_ADRALN", "BUS_ADRERR", "BUS_OBJERR"),
    signal.SIGILL: ("ILL_ILLOPC", "ILL_ILLOPN", "ILL_ILLADR", "ILL_ILLTRP", "ILL_PRVOPC"),
    signal.SIGFPE: ("FPE_INTDIV", "FPE_INTOVF", "FPE_FLTDIV", "FPE_FLTOVF", "FPE_FLTUND"),
}
_COMMON_CODES = {0: "SI_USER", -1: "SI_QUEUE", -6: "SI_TKILL", 0x80: "SI_KERNEL"}

_symbols: Symbols = {}


def warm_up() -> None:
    """These load their libraries on first use."""
    demangle("_Z1fv")
    instruction_at(bytes(4), CPU.name)


def examine(
    pid: int, status: int, death: Death, threads: list[Thread], *, guest: bool
) -> tuple[Evidence, dict[str, str] | None]:
    """The evidence, and the environment variables if they could be read."""
    death = _qemu.dying_thread(death, threads) if guest else death
    tid = death.thread.tid
    evidence = Evidence(main_thread=tid == pid, exit_code=status if status >= 0 else None)
    with closing(_proc.Memory(tid)) as memory:
        mapped = _proc.regions(tid)
        if guest:
            death, threads = _qemu.guest_death(pid, death, memory), []
            mapped = _qemu.guest_regions(mapped)
        fault = first_fault(death, memory)
        if fault:
            _describe(evidence, fault, mapped)
        starts = {tid: fault.registers if fault else death.thread.registers}
        # The main thread shows what a dead helper worked for. A hang may be a deadlock, with its
        # other half in any thread.
        others = [t for t in threads if t.tid != tid and (t.tid == pid or not death.own)]
        starts |= {thread.tid: thread.registers for thread in others[:_OTHER_THREADS]}

        aborted = evidence.signal == "SIGABRT"
        native_job = isolated(lambda: _native(tid, memory, mapped, starts, aborted))
        python_job = isolated(lambda: _python(pid))
        if evidence.signal_code and fault and fault.sender is None and fault.registers:
            with suppress(Exception):
                code = memory.read(fault.registers[CPU.pc], 16)
                evidence.instruction = instruction_at(code, CPU.name)
        python = python_job()
        if python is None and fault is death.fault and _only_ancestors_may_read():
            python = _python(pid)  # No handler ran, so there is no dump to fall back on.
        native, evidence.message, symbols, files, variables = native_job() or (
            {},
            None,
            {},
            [],
            None,
        )
    _symbols.update(symbols)
    evidence.distributions = distributions(reversed(files))  # Of two with one name, the innermost.

    stacks = {t: ThreadStack((python or {}).get(t, []), native.get(t, [])) for t in starts}
    evidence.python_stack, evidence.native_stack = (
        stacks[tid].python_stack,
        stacks[tid].native_stack,
    )
    evidence.other_threads = [stack for other, stack in stacks.items() if other != tid]
    return evidence, variables


def _describe(evidence: Evidence, fault: Fault, mapped: list[_proc.Region]) -> None:
    with suppress(ValueError):
        evidence.signal = signal.Signals(fault.signal).name
    own_codes = next((codes for number, codes in _CODES.items() if number == fault.signal), ())
    evidence.signal_code = (_COMMON_CODES | dict(enumerate(own_codes, 1))).get(fault.code)
    if fault.signal == signal.SIGILL and fault.registers:
        evidence.fault_file = _file_at(mapped, fault.registers[CPU.pc])
    if fault.signal in (signal.SIGSEGV, signal.SIGBUS) and fault.code not in _COMMON_CODES:
        evidence.fault_address = fault.address
        evidence.fault_file = _file_at(mapped, fault.address)
        if is_stack_overflow(fault, mapped):
            evidence.stated_kind = "stack-overflow"


def _file_at(mapped: list[_proc.Region], address: int) -> str | None:
    region = _proc.region_at(mapped, address)
    return region.path if region and region.path.startswith("/") else None


def _native(
    tid: int,
    memory: _proc.Memory,
    mapped: list[_proc.Region],
    starts: dict[int, Registers | None],
    aborted: bool,
) -> tuple[dict[int, list[NativeFrame]], str | None, Symbols, list[str], dict[str, str] | None]:
    os.environ.pop("DEBUGINFOD_URLS", None)
    unwinder = Unwinder(tid, memory, mapped, _symbols)
    stacks = {thread: unwinder.stack(start) for thread, start in starts.items() if start}
    message = unwinder.abort_message() if aborted else None
    return stacks, message, unwinder.learned, list(unwinder.files), unwinder.variables()


def _python(pid: int) -> dict[int, list[PythonFrame]] | None:
    stacks: dict[int, list[PythonFrame]] = {}
    try:
        for thread in get_process_threads(pid, stop_process=False):
            codes = [frame.code for frame in thread.frames][::-1][:_PYTHON_FRAMES]
            stacks[thread.tid] = stacks.get(thread.tid) or [
                PythonFrame(code.filename, code.location.lineno or None, code.scope)
                for code in codes
                if not code.filename.startswith("<_crashsite")
            ]
    except Exception:
        return None
    return stacks


def _only_ancestors_may_read() -> bool:
    return os.geteuid() != 0 and _proc.read("sys", "kernel/yama/ptrace_scope").strip() == b"1"
