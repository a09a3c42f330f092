"""Judge failures that the process survived. Each function answers the agent's question."""

from typing import Any

from crashsite.diagnose import STICKY_GPU_ERRORS, deciding_parameter
from crashsite.logs import hidden_exception
from crashsite.model import Evidence, PythonFrame
from crashsite.runner._processes import Process
from crashsite.runner._run import Run
from crashsite.runner._server import Message
from crashsite.runner._session import Session

_FEW = 5
_MESSAGE_LINES = 30
_ALIKE_FUNCTIONS, _ALIKE_TESTS = 3, 8
"""Fresh processes in a row that fault at once: in distinct test functions, or in any."""


def sticky_errors(run: Run, session: Session, process: Process, request: Message) -> str:
    return "|".join(STICKY_GPU_ERRORS)


def gpu_fault(run: Run, session: Session, process: Process, request: Message) -> dict[str, Any]:
    evidence = Evidence(
        fatal=False,
        stated_kind="gpu-fault",
        message="\n".join(request["message"].split("\n")[:_MESSAGE_LINES]),
        python_stack=[PythonFrame(*frame) for frame in request["stack"]],
    )
    crash = _record(run, process, request, evidence)
    session.obstacle = "a GPU is in use"
    streak = session.gpu_streak if request["first"] else []
    session.gpu_streak = streak = [*streak, request["test"].partition("[")[0]][-_ALIKE_TESTS:]
    crash["stop"] = None
    if len(set(streak)) >= _ALIKE_FUNCTIONS + 1 or len(streak) >= _ALIKE_TESTS:
        crash["stop"] = "the GPU faults in each fresh process"
        run.note(
            f"The run was stopped: {len(streak) - 1} fresh processes in a row met a GPU fault "
            "before any test passed. Suspect this machine's GPU or driver, not these tests."
        )
    return crash


def hidden(run: Run, session: Session, process: Process, request: Message) -> Message | None:
    evidence = hidden_exception(request["failure"], request["output"])
    return _record(run, process, request, evidence) if evidence else None


def _record(run: Run, process: Process, request: Message, evidence: Evidence) -> Message:
    evidence.test, evidence.phase = request["test"], request["phase"]
    evidence.pid, evidence.role = process.pid, process.role()
    return run.ledger.add(evidence, process)


def cases(run: Run, session: Session, process: Process, request: Message) -> None:
    """Say where the crashes of a parametrized test follow one parameter."""
    session.cases |= request["cases"]
    if process.worker:
        return  # Only its controller knows which tests have run.
    crashed = set(session.crashed_tests)
    survived = set(request["ran"]) - crashed
    functions: dict[str, dict[str, dict[str, str]]] = {}
    for test, case in session.cases.items():
        functions.setdefault(test.partition("[")[0], {})[test] = case
    for function, tests in functions.items():
        bad = [values for test, values in tests.items() if test in crashed]
        good = [values for test, values in tests.items() if test in survived]
        for name, values in deciding_parameter(bad, good).items():
            spared = list(dict.fromkeys(case[name] for case in good))
            # Where each case has a value of its own, some value "decides" any crash.
            if len(bad) == len(values) and (len(spared) > _FEW or "".join(values).isdigit()):
                continue
            others = ", ".join(spared[:_FEW]) + (" or others" if len(spared) > _FEW else "")
            run.note(
                f"{function} crashed only with {name}={', '.join(values)} ({len(bad)} of "
                f"{len(bad)} cases), and not with {others} (0 of {len(good)})."
            )
