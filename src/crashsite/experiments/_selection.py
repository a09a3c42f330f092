"""Whether a run had the tests that a recorded crash may need."""

import os
import re
from collections.abc import Iterator

from crashsite.experiments._outcome import Outcome, Result
from crashsite.experiments._target import among, told
from crashsite.model import Crash


def other_failures(outcome: Outcome, tests: list[str]) -> list[Result]:
    """The failures in a run before it got to the last of these tests."""
    started = outcome.started
    last = max((at for at, test in enumerate(started) if among(test, tests)), default=0)
    earlier = {test for test in started[:last] if not among(test, tests)}
    return [r for r in outcome.results if r.outcome == "failed" and r.node in earlier]


def undone(crash: Crash, outcome: Outcome, *, same_command: bool) -> str | None:
    """What this run left undone that the run which crashed may have done."""
    if unpassed := [r for r in outcome.results if r.outcome != "passed"]:
        return f"one did not ({told(unpassed[0])}). `repro` can find the tests that it needs"
    if not outcome.started and (outcome.status or not same_command):
        return "no test ran"
    return left_out(crash.command or "", outcome, same_command=same_command)


def left_out(command: str, outcome: Outcome, *, same_command: bool = False) -> str | None:
    """Which tests a recorded command may have run, and this run has not."""
    words = command.replace("'", " ").split()
    names = [at for at, word in enumerate(words) if os.path.basename(word).startswith("pytest")]
    arguments = words[names[0] + 1 :] if names else []
    selects = any(word.startswith(("-k", "-m", "--deselect")) for word in arguments)
    theirs = [word for word in arguments if os.path.exists(word.partition("::")[0])] or ["."]
    for session in outcome.sessions.values():
        if session.deselected and not (selects and same_command):
            return f"{session.deselected[0]} was deselected"
        if same_command or not (session.launch and session.launch.targets):
            continue
        ours = "|".join(re.escape(os.path.abspath(target)) for target in session.launch.targets)
        for wanted in (path for each in theirs for path in _test_files(each)):
            if not re.match(rf"(?:{ours})(?:$|[\\/\[]|::)", os.path.abspath(wanted)):
                return f"the command that crashed ran all of {wanted}, and this one does not"
    return None


def _test_files(target: str) -> Iterator[str]:
    """The files with pytest's usual names in a folder; else the target itself."""
    found = False
    for parent, folders, files in os.walk(target):
        if "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith((".", "build")))
        for name in sorted(files):
            if re.fullmatch(r"test_.*\.py|.*_test\.py", name):
                found = True
                yield os.path.normpath(os.path.join(parent, name))
    if not found:
        yield target


def first_absent(needed: list[str], outcome: Outcome) -> str | None:
    """The first of these tests and test files that the run left out."""
    seen = [result.node for result in outcome.results]
    seen += [file for session in outcome.sessions.values() for file in session.files.values()]
    return next((test for test in needed if not any(among(x, [test]) for x in seen)), None)
