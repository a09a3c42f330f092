"""Judge the failures that a process survived: GPU faults, hidden exceptions and parameters."""

from crashsite.agent import messages
from crashsite.diagnose import STICKY_GPU_ERRORS, deciding_parameter
from crashsite.logs import hidden_exception
from crashsite.model import Evidence, PythonFrame, TestId
from crashsite.runner.findings import CrashRecorder
from crashsite.runner.output import Notes
from crashsite.runner.processes import Process, Session

_FEW = 5
_MESSAGE_LINES = 30
_ALIKE_FUNCTIONS, _ALIKE_TESTS = 3, 8
"""Fresh processes in a row that fault at once: in distinct test functions, or in any."""


class SurvivedFailures:
    sticky_errors = "|".join(STICKY_GPU_ERRORS)

    def __init__(self, recorder: CrashRecorder, notes: Notes) -> None:
        self._recorder, self._notes = recorder, notes
        self._gpu_streak: list[str] = []
        self._parameters: dict[str, dict[str, str]] = {}

    def gpu_fault(
        self, session: Session, process: Process, fault: messages.GpuFault
    ) -> messages.CrashReport:
        evidence = Evidence(
            fatal=False,
            stated_kind="gpu-fault",
            message="\n".join(fault.message.split("\n")[:_MESSAGE_LINES]),
            python_stack=[PythonFrame(*frame) for frame in fault.stack],
        )
        crash = self._record(process, fault, evidence)
        session.fork_obstacle = messages.GPU_IN_USE
        earlier = self._gpu_streak if fault.first else []
        self._gpu_streak = streak = [*earlier, TestId(fault.test).function][-_ALIKE_TESTS:]
        if len(set(streak)) > _ALIKE_FUNCTIONS or len(streak) >= _ALIKE_TESTS:
            crash.stop = "the GPU faults in each fresh process"
            self._notes.add(
                f"The run was stopped: {len(streak) - 1} fresh processes in a row met a GPU fault "
                "before any test passed. Suspect this machine's GPU or driver, not these tests."
            )
        return crash

    def hidden_exception(
        self, process: Process, failure: messages.HiddenException
    ) -> messages.CrashReport | None:
        evidence = hidden_exception(failure.failure, failure.output)
        return self._record(process, failure, evidence) if evidence else None

    def _record(
        self,
        process: Process,
        failure: messages.GpuFault | messages.HiddenException,
        evidence: Evidence,
    ) -> messages.CrashReport:
        evidence.test, evidence.phase = failure.test, failure.phase
        evidence.pid, evidence.role = process.pid, process.role()
        return self._recorder.add(evidence, process)

    def find_deciding_parameters(
        self, session: Session, process: Process, cases: messages.Cases
    ) -> None:
        """Say where the crashes of a parametrized test follow one parameter."""
        self._parameters |= cases.parameters
        if process.worker:
            return  # Only its controller knows which tests have run.
        crashed = set(session.crashed_tests)
        survived = set(cases.ran) - crashed
        functions: dict[str, dict[str, dict[str, str]]] = {}
        for test, case in self._parameters.items():
            functions.setdefault(TestId(test).function, {})[test] = case
        for function, tests in functions.items():
            bad = [values for test, values in tests.items() if test in crashed]
            good = [values for test, values in tests.items() if test in survived]
            for name, values in deciding_parameter(bad, good).items():
                spared = list(dict.fromkeys(case[name] for case in good))
                # Where each case has a value of its own, some value "decides" any crash.
                if len(bad) == len(values) and (len(spared) > _FEW or "".join(values).isdigit()):
                    continue
                others = ", ".join(spared[:_FEW]) + (" or others" if len(spared) > _FEW else "")
                self._notes.add(
                    f"{function} crashed only with {name}={', '.join(values)} ({len(bad)} of "
                    f"{len(bad)} cases), and not with {others} (0 of {len(good)})."
                )
