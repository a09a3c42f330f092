"""Name the test and phase of a death, from its stacks and the runner's progress."""

import re
from itertools import takewhile

from crashsite.diagnose import BUILT_IN, is_exiting, is_python_noise
from crashsite.logs._lines import Window
from crashsite.logs._progress import NODE_ID, REPORTING, Place, function_of
from crashsite.logs._sighting import Sighting
from crashsite.model import Evidence, Phase, PythonFrame

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("_callSetUp", "_handleClassSetUp", "_handleModuleFixture"), "setup"),
    **dict.fromkeys(("pytest_runtest_setup", "pytest_fixture_setup"), "setup"),
    **dict.fromkeys(("pytest_runtest_call", "pytest_pyfunc_call", "_callTestMethod"), "call"),
    **dict.fromkeys(("pytest_runtest_teardown", "_teardown_yield_fixture"), "teardown"),
    **dict.fromkeys(("_callTearDown", "_callCleanup", "_tearDownPreviousClass"), "teardown"),
    **dict.fromkeys(("pytest_collection", "perform_collect", "importtestmodule"), "collection"),
    **dict.fromkeys(("_importconftest", "loadTestsFromName", "_find_test_path"), "collection"),
    **dict.fromkeys(("pytest_sessionfinish", "pytest_unconfigure", "_ensure_unconfigure"), "exit"),
}
_PYTEST_PHASES = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown")
_CALLS_TEST = ("pytest_pyfunc_call", "_callTestMethod")
_TEST_FILE = re.compile(r"(?i)test[^\\/]*\.py$|[\\/]test(?:s|ing)?[\\/]")


def has_frame(stack: list[PythonFrame], pattern: str) -> bool:
    return any(re.search(pattern, frame.file) for frame in stack)


def in_worker(stack: list[PythonFrame]) -> bool:
    return has_frame(stack[-40:], r"[\\/](?:xdist|execnet)[\\/]")


def phase_of(stack: list[PythonFrame]) -> Phase | None:
    """pytest's own phase wins over those of unittest and fixtures, which run inside it."""
    names = [frame.function for frame in stack if frame.function in _PHASES]
    name = next((name for name in names if name in _PYTEST_PHASES), names[0] if names else "")
    return _PHASES.get(name)


def test_frame(stack: list[PythonFrame]) -> PythonFrame | None:
    """The outermost frame that is named as a test, inside the runner's call if that is shown."""
    inner = list(takewhile(lambda frame: frame.function not in _CALLS_TEST, stack))
    called = len(inner) < len(stack)
    for frame in reversed(inner):
        named = frame.function.startswith("test") and not is_python_noise(frame, BUILT_IN)
        if named and "libregrtest" not in frame.file and (called or _TEST_FILE.search(frame.file)):
            return frame
    return None


def settle(sighting: Sighting, place: Place, window: Window) -> None:
    """Fill in the `test`, `phase` and `role` that the log supports."""
    evidence, offset = sighting.evidence, sighting.start
    stack = sighting.test_stack or evidence.python_stack
    forked = has_frame(stack, r"multiprocessing[\\/]process\.py")
    if evidence.fatal and (
        place.state == "captured" or forked or (place.state == "failure" and place.test)
    ):
        evidence.role = evidence.role or "child"
    if place.state in REPORTING and place.test:
        evidence.test = _full_id(place.test, window, offset)
        evidence.phase = place.phase
        return
    if in_worker(stack):
        evidence.role = evidence.role or "worker"
    phase = evidence.phase or phase_of(stack)
    if not phase and is_exiting(evidence.native_stack):
        phase = "exit"
    frame = test_frame(stack) if phase in (None, "call") else None
    if not phase and not frame:
        script = bool(stack) and stack[-1].function == "<module>" and not has_frame(stack, "pytest")
        if place.state == "ended" and not script:
            phase = "exit"
        elif place.state == "collecting":
            phase = "collection"
        elif stack and stack[-1].function in ("_shutdown", "_exitfunc", "_python_exit"):
            phase = "exit"
    evidence.phase = (
        phase
        or place.phase
        or ("call" if frame and frame.function == function_of(place.test) else None)
    )
    if evidence.phase not in ("exit", "collection") and not evidence.test:
        evidence.test = _test(evidence, frame, place, window, offset)


def _test(
    evidence: Evidence, frame: PythonFrame | None, place: Place, window: Window, offset: int
) -> str | None:
    current = place.state == "running" or (
        place.state == "between" and evidence.phase == "teardown"
    )
    shown = function_of(place.test) or ""
    if frame is None:
        # The workers of xdist share one progress display.
        return place.test if current and evidence.role != "worker" else None
    # Test generators add to the function's name, and a test can be another one under a new name.
    if current and shown and (shown.startswith(frame.function) or evidence.role != "worker"):
        return place.test
    path = frame.file.replace("\\", "/")
    file = (place.file or "\0").replace("\\", "/")
    if not path.endswith(file):
        at = window.find("rootdir: ", 0, offset, last=True)
        root = "" if at is None else window.line(at).text[9:].partition(",")[0].replace("\\", "/")
        inside = root and path.startswith(root + "/")
        file = path[len(root) + 1 :] if inside else path.rpartition("/")[2]
    return f"{file}::{frame.function}"


def _full_id(test: str, window: Window, offset: int) -> str:
    """A failure's header lacks the file, which the short summary gives."""
    at: int | None = offset
    for _ in range(0 if ".py::" in test else 20):
        if at is None or (at := window.find(f".py::{test}", at, offset + (1 << 18))) is None:
            break
        line = window.line(at)
        if (node := re.search(NODE_ID, line.text)) and node[0].endswith(f".py::{test}"):
            return node[0]
        at = line.end
    return test
