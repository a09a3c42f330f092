"""Say in one sentence why the process died, and what to try next."""

import re
import shlex

from crashsite.diagnose._frames import (
    Blame,
    blame,
    file_of,
    is_eval_loop,
    is_helper,
    meanwhile,
    name_of,
    owner,
    short_name,
)
from crashsite.diagnose._match import telling_line
from crashsite.diagnose._messages import gist
from crashsite.diagnose._older_cpus import is_trap, older_cpu_checks
from crashsite.diagnose._schema import Knowledge, KnownCause
from crashsite.model import MASK, Environment, Evidence, Kind, NativeFrame, PythonFrame

_NULL_PAGE = 0x10000
_SENT = ("SI_USER", "SI_TKILL", "SI_QUEUE")

_WHAT: dict[Kind, str] = {
    "segfault": "An invalid memory access",
    "bus-error": "An access to memory that has nothing behind it",
    "illegal-instruction": "An illegal instruction",
    "arithmetic": "An arithmetic fault, such as an integer division by zero,",
    "abort": "The process aborted itself",
    "heap-corruption": "The heap was corrupted earlier; the damage was only noticed",
    "stack-overflow": "The native stack overflowed",
    "cpp-exception": "An uncaught C++ exception ended the process",
    "fatal-python-error": "The interpreter stopped on a fatal error",
    "gpu-fault": "The GPU faulted; the error surfaced",
    "killed": "The process was killed",
    "timeout": "The time limit passed",
    "abnormal-exit": "The process exited before its work was done",
    "exception": "The failure hides an exception of another thread or process, raised",
}

_NODE = re.compile(r"(?s)(?![-@]).*\.py")
"""An id that pytest can be given: it takes - and @ as options."""
_UNTHROWN = {
    "ure virtual": "A pure virtual method was called, as on an object that is being destroyed,",
    "without an active exception": (
        "std::terminate was called with no exception, as when a thread is never joined,"
    ),
}
"""By the C++ runtime's words, what happened where nothing was thrown."""
_ALONE = "Run it alone: "
_DEBUG_HEAP = "Look for an earlier bad write: PYTHONMALLOC=debug MALLOC_PERTURB_=165 {rerun}"
_ADVICE: dict[Kind, tuple[str, ...]] = {
    "segfault": (_DEBUG_HEAP,),
    "heap-corruption": ("Find the write itself: PYTHONMALLOC=malloc valgrind -q {rerun}",),
    "stack-overflow": (
        "Unless it recurses without end, give it more stack: ulimit -s 65536; {rerun}",
    ),
    "gpu-fault": ("Make the error surface at its kernel: CUDA_LAUNCH_BLOCKING=1 {rerun}",),
    "illegal-instruction": ("Install a build for this CPU, or build it on this machine.",),
    "killed": ("See who sent it; the kernel logs its kills for lack of memory: dmesg | tail",),
    "exception": ("Fix that exception; the test's own failure only follows from it.",),
    "timeout": ("If it is slow and not stuck, raise the time limit.",),
    "abnormal-exit": ("Raise an exception there instead, or run that code in a child process.",),
}


def explain(
    evidence: Evidence,
    kind: Kind,
    rule: KnownCause | None,
    environment: Environment,
    knowledge: Knowledge,
) -> tuple[str, list[str]]:
    blamed = blame(evidence.native_stack, knowledge)
    said = gist(evidence.message)
    where = _where(evidence, kind, blamed, knowledge)
    if rule and rule.certain:
        cause = f"{rule.cause}; it died{where}" if where and evidence.fatal else rule.cause
        said = gist(telling_line(rule, evidence)) or said
    elif kind == "cpp-exception" and blamed.destructor and not _unthrown(said):
        cause = f"A C++ exception escaped the destructor {_describe(blamed.destructor)}"
        if blamed.culprit and blamed.culprit != blamed.destructor:
            cause += f"; it was thrown in {_describe(blamed.culprit)}"
    else:
        cause = (_what(evidence, kind, environment) + where).removesuffix(",")
        cause = re.sub(
            r"; (?:the damage was only noticed|the error surfaced)$|, raised$", "", cause
        )
    if name := knowledge.exit_code_names.get(evidence.exit_code or 0):
        cause += f" (0x{evidence.exit_code:08X}, {name})"
    if said:
        cause += f": {said}"
    elif evidence.log and not (where or evidence.instruction or kind in ("killed", "timeout")):
        cause += "; the log holds no stack"
    return cause.removesuffix(".") + ".", _advice(evidence, kind, blamed, rule, environment)


def advice_for(advice: list[str], tests: list[str]) -> list[str]:
    """The advice for a crash that has been found to need all these tests."""
    alone = next((line for line in advice if line.startswith(_ALONE)), None)
    if alone is None or len(tests) < 2 or not all(map(_NODE.match, tests)):
        return advice
    old, new = alone.removeprefix(_ALONE), f"python -m pytest {shlex.join(map(runnable, tests))}"
    return [line.replace(old, new) for line in advice if line != alone]


def runnable(test: str) -> str:
    """An id that pytest accepts. Where a parameter is masked, it runs each case of the test."""
    function, _, parameters = test.partition("[")
    return function if MASK in parameters and "::" in function else test


def _what(evidence: Evidence, kind: Kind, environment: Environment) -> str:
    if evidence.out_of_memory:
        return "The kernel killed the process for lack of memory"
    if kind == "killed" and evidence.signal:
        return f"The process was killed by {evidence.signal}"
    if kind == "timeout" and evidence.timeout:
        return f"The time limit of {evidence.timeout:g} s passed"
    if kind == "abnormal-exit" and evidence.exit_code is not None and evidence.exit_code < 1 << 30:
        return f"The process exited with status {evidence.exit_code} before its work was done"
    if evidence.signal_code in _SENT and evidence.signal != "SIGABRT":
        return f"{evidence.signal} was sent by a program, not raised by a fault,"
    if kind == "segfault" and evidence.fault_address is not None:
        if evidence.fault_address < _NULL_PAGE:
            return f"A null pointer was used (address {evidence.fault_address:#x})"
        return f"An invalid memory access (address {evidence.fault_address:#x})"
    if kind == "cpp-exception" and (what := _unthrown(evidence.message or "")):
        return what
    if evidence.signal_code == "FPE_INTDIV":
        return "An integer division by zero, or of the lowest integer by -1,"
    if kind == "illegal-instruction" and (instruction := evidence.instruction):
        missing = [name for name in instruction.requires if name not in environment.cpu_features]
        if missing and environment.cpu_features:
            cpu = f" ({environment.cpu})" if environment.cpu else ""
            return f"`{instruction.text}` needs {_features(missing)}, which this CPU lacks{cpu},"
        if missing:
            return (
                f"An illegal instruction (`{instruction.text}`, which needs {_features(missing)})"
            )
        if is_trap(evidence):
            return f"A deliberate trap (`{instruction.text}`), left by a check or the compiler,"
        return f"An illegal instruction (`{instruction.text}`)"
    return _WHAT[kind]


def _unthrown(message: str) -> str | None:
    return next((what for words, what in _UNTHROWN.items() if words in message), None)


def _features(names: list[str]) -> str:
    listed = ", ".join(names)
    return f"AVX-512 ({listed})" if all(name.startswith("avx512") for name in names) else listed


def _where(evidence: Evidence, kind: Kind, blamed: Blame, knowledge: Knowledge) -> str:
    innermost, culprit = blamed.innermost, blamed.culprit
    frame = owner(evidence.python_stack, knowledge)
    if kind == "stack-overflow" and blamed.cycle:
        by_python = frame if any(map(is_eval_loop, blamed.cycle)) else None
        through = _python(by_python) if by_python else _describe(blamed.cycle[0])
        return f" in a recursion through {through}"
    if innermost and is_helper(innermost, knowledge) and (culprit or frame):
        innermost = culprit
    if innermost and culprit and (culprit != innermost or name_of(culprit)):
        caller = f", called from {_describe(culprit)}" if culprit != innermost else ""
        return f" in {_describe(innermost)}{caller}"
    places = [_describe(innermost)] if innermost else []
    if frame:
        places.append(_python(frame))
    elif main := meanwhile(evidence, knowledge):
        return f" in {', in '.join([*places, 'another thread'])}, while {_python(main[0])} ran"
    return f" in {', called from '.join(places)}" if places else ""


def _python(frame: PythonFrame) -> str:
    return f"{frame.function} ({file_of(frame)}:{frame.line or '?'})"


def _describe(frame: NativeFrame) -> str:
    name = short_name(frame)
    module = "generated code" if frame.generated else frame.module
    return f"{name} ({module})" if name and module else name or module or "unknown code"


def _advice(
    evidence: Evidence, kind: Kind, blamed: Blame, rule: KnownCause | None, environment: Environment
) -> list[str]:
    is_node = _NODE.match(evidence.test or "")
    rerun = f"python -m pytest {shlex.quote(runnable(evidence.test or ''))}" if is_node else ""
    rerun = rerun or evidence.command or "COMMAND"
    file, _, name = (evidence.test or "").partition("::")
    if is_node and evidence.log and name.isidentifier():
        # A stack shows the test's function, but not its class.
        rerun = f"python -m pytest {shlex.quote(file)} -k {name}"
    known = rule is not None and rule.certain
    advice = list(rule.advice) if rule else []
    if rule and not known:
        advice.insert(0, f"Possible, but not shown: {rule.cause}.")
    if is_node and not (environment.cpu or "").endswith("emulated"):
        advice.append(_ALONE + "{rerun}")
    trap = kind == "illegal-instruction" and is_trap(evidence)
    if kind == "illegal-instruction" and not trap:
        advice += older_cpu_checks(evidence, blamed, environment)
    if evidence.out_of_memory:
        advice.append("Use less memory or fewer parallel workers, or raise the memory limit.")
    elif evidence.signal == "SIGPIPE":
        advice.append("It wrote to a closed pipe or socket; see what undid Python's SIG_IGN.")
    elif not known:
        advice += () if trap else _ADVICE.get(kind, ())
        module = blamed.culprit.module if blamed.culprit else None
        if module and kind not in ("heap-corruption", "killed"):
            name, _, version = evidence.distributions.get(module, "").partition("==")
            what = f"{name}; {module} is from {name} {version}" if name else f"what ships {module}"
            advice.append(f"Try another version of {what}.")
        elif blamed.innermost and blamed.innermost.generated and "numba" in environment.packages:
            advice.append("If Numba compiled it, run it as Python: NUMBA_DISABLE_JIT=1 {rerun}")
    if evidence.log and evidence.fatal and not evidence.native_stack and kind != "killed":
        advice.append("Catch it with its native stack: crashsite run -- {rerun}")
    advice = advice or ["Run it again, to see whether it dies in the same place."]
    return [line.replace("{rerun}", rerun) for line in advice]
