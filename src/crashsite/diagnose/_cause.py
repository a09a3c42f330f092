"""Say in one sentence why the process died, and what to try next."""

import re
import shlex

from crashsite.diagnose._frames import Blame, name_of, owner
from crashsite.diagnose._knowledge import Knowledge, KnownCause
from crashsite.model import Environment, Evidence, Kind, NativeFrame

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
    "exception": "The failure hides another exception",
}

_DEBUG_HEAP = "Look for an earlier bad write: PYTHONMALLOC=debug MALLOC_PERTURB_=165 {rerun}"
_ADVICE: dict[Kind, tuple[str, ...]] = {
    "segfault": (_DEBUG_HEAP,),
    "heap-corruption": ("Find the write itself: PYTHONMALLOC=malloc valgrind -q {rerun}",),
    "stack-overflow": ("Bound the recursion or, if it is finite, raise the limit: ulimit -s",),
    "gpu-fault": ("Make the error surface at its kernel: CUDA_LAUNCH_BLOCKING=1 {rerun}",),
    "timeout": ("If it is slow and not stuck, raise the time limit.",),
    "abnormal-exit": ("Raise an exception there instead, or run that code in a child process.",),
}


def explain(
    evidence: Evidence,
    kind: Kind,
    blamed: Blame,
    environment: Environment | None,
    knowledge: Knowledge,
) -> tuple[str, list[str]]:
    where = _where(evidence, kind, blamed, knowledge)
    known = next((rule for rule in knowledge.causes if _applies(rule, evidence, kind)), None)
    if known:
        cause = f"{known.cause}; it died{where}" if where else known.cause
    else:
        cause = _what(evidence, kind, environment) + where
    cause = cause.removesuffix(",").removesuffix("; the damage was only noticed")
    if evidence.message:
        cause += ": " + " ".join(evidence.message.split())[:300]
    advice = list(known.advice) if known else []
    return cause.removesuffix(".") + ".", advice + _advice(evidence, kind, blamed, bool(known))


def _applies(rule: KnownCause, evidence: Evidence, kind: Kind) -> bool:
    conditions = (
        (rule.message, [evidence.message]),
        (rule.fault_file, [evidence.fault_file]),
        (rule.native_function, [name_of(frame) for frame in evidence.native_stack]),
    )
    return (not rule.kinds or kind in rule.kinds) and all(
        pattern is None or any(text and re.search(pattern, text) for text in texts)
        for pattern, texts in conditions
    )


def _what(evidence: Evidence, kind: Kind, environment: Environment | None) -> str:
    if evidence.out_of_memory:
        return "The kernel killed the process for lack of memory"
    if kind == "killed" and evidence.signal:
        return f"The process was killed by {evidence.signal}"
    if kind == "timeout" and evidence.timeout:
        return f"The time limit of {evidence.timeout:g} s passed"
    if kind == "abnormal-exit" and evidence.exit_code is not None:
        return f"The process exited with status {evidence.exit_code} before its work was done"
    if evidence.signal_code in _SENT and evidence.signal != "SIGABRT":
        return f"{evidence.signal} was sent by a program, not raised by a fault,"
    if kind == "segfault" and evidence.fault_address is not None:
        if evidence.fault_address < _NULL_PAGE:
            return f"A null pointer was used (address {evidence.fault_address:#x})"
        return f"An invalid memory access (address {evidence.fault_address:#x})"
    if kind == "illegal-instruction" and (instruction := evidence.instruction):
        if missing := _missing_features(evidence, environment):
            return f"`{instruction.text}` needs {', '.join(missing)}, which this CPU lacks,"
        if instruction.text.startswith(("ud", "brk")):
            return f"A deliberate trap (`{instruction.text}`), left by a check or the compiler,"
        return f"An illegal instruction (`{instruction.text}`)"
    return _WHAT[kind]


def _missing_features(evidence: Evidence, environment: Environment | None) -> list[str]:
    if not (evidence.instruction and environment and environment.cpu_features):
        return []
    return [name for name in evidence.instruction.requires if name not in environment.cpu_features]


def _where(evidence: Evidence, kind: Kind, blamed: Blame, knowledge: Knowledge) -> str:
    innermost, culprit = blamed.innermost, blamed.culprit
    if kind == "stack-overflow" and blamed.cycle:
        return f" in a recursion through {_describe(blamed.cycle[0])}"
    if innermost and culprit:
        caller = f", called from {_describe(culprit)}" if culprit != innermost else ""
        return f" in {_describe(innermost)}{caller}"
    places = [_describe(innermost)] if innermost else []
    if frame := owner(evidence.python_stack, knowledge):
        file = re.split(r"[\\/]", frame.file)[-1]
        places.append(f"{frame.function} ({file}:{frame.line or '?'})")
    return f" in {', called from '.join(places)}" if places else ""


def _describe(frame: NativeFrame) -> str:
    name = name_of(frame)
    if name and frame.module:
        return f"{name} ({frame.module})"
    return name or frame.module or "unknown code"


def _advice(evidence: Evidence, kind: Kind, blamed: Blame, known: bool) -> list[str]:
    is_node = evidence.test is not None and ".py" in evidence.test
    rerun = f"python -m pytest {shlex.quote(evidence.test or '')}" if is_node else "COMMAND"
    advice = [f"Run it alone: {rerun}"] if is_node else []
    if evidence.out_of_memory:
        return [*advice, "Use less memory or fewer parallel workers, or raise the memory limit."]
    if kind == "killed":
        advice.append("See who sent the signal; the kernel logs its own kills: dmesg | tail")
    if not known:
        advice += [line.format(rerun=rerun) for line in _ADVICE.get(kind, ())]
        if blamed.culprit and blamed.culprit.module and kind not in ("heap-corruption", "killed"):
            advice.append(f"Try another version of what ships {blamed.culprit.module}.")
    return advice or ["Run it again, to see whether it dies in the same place."]
