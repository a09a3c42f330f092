"""A crash on one screen: what died, where, why, and what to do next."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from click import style

from crashsite.diagnose import (
    BUILT_IN,
    Knowledge,
    blame,
    is_helper,
    is_interpreter,
    is_python_noise,
    is_system,
    meanwhile,
)
from crashsite.model import Crash, NativeFrame, PythonFrame
from crashsite.render._safe import printable

_FRAMES = 5
_TESTS = 5
_INDENT = " " * 11


def headline(crash: Crash) -> str:
    who = {"child": " of a child process", "worker": " of a worker"}.get(crash.role or "", "")
    how = f" ({crash.signal})" if crash.signal else ""
    if crash.test:
        where = f" in {crash.test}" + (f" ({crash.phase})" if crash.phase else "")
    else:
        where = {"exit": " at interpreter exit", "collection": " in collection"}.get(
            crash.phase or "", ""
        )
    return printable(f"{crash.kind}{how}{who}{where}")


def describe(crash: Crash, *, verbose: bool = False, knowledge: Knowledge = BUILT_IN) -> str:
    """The body of a crash's report, as plain text."""
    instruction = []
    if crash.instruction and (verbose or crash.kind == "illegal-instruction"):
        needs = ", ".join(crash.instruction.requires)
        instruction = [crash.instruction.text + (f"  (needs {needs})" if needs else "")]
    python = [f for f in crash.python_stack if verbose or not is_python_noise(f, knowledge)]
    native = crash.native_stack if verbose else _telling(crash.native_stack, knowledge)
    limit = None if verbose else _FRAMES
    rows = {
        "cause": [crash.cause],
        "known": [crash.known_issue] if crash.known_issue else [],
        "message": (crash.message or "").splitlines()[: None if verbose else 4],
        "executing": instruction,
        "native": _folded([_native(frame) for frame in native])[:limit],
        "python": _folded([_python(frame) for frame in python])[:limit],
        "meanwhile": _folded([_python(frame) for frame in meanwhile(crash, knowledge)])[:limit],
        "signature": [f"{crash.signature}  [{crash.group}, {crash.strength}]"],
        "next": crash.advice,
    }
    return "\n".join(_row(label, lines) for label, lines in rows.items() if lines)


def summary(
    crashes: Sequence[Crash],
    notes: Sequence[str] = (),
    *,
    verbose: bool = False,
    knowledge: Knowledge = BUILT_IN,
    name_logs: bool = False,
) -> str:
    """Each distinct crash once, with its count. Styled for `click.echo`."""
    groups: dict[tuple[str, bool], list[Crash]] = {}
    for crash in crashes:
        groups.setdefault((crash.signature, crash.role == "child"), []).append(crash)
    blocks = []
    for first, *others in groups.values():
        count = f", {len(others) + 1} times" if others else ""
        lines = [style(f"crashsite: {headline(first)}{count}", fg="red", bold=True)]
        lines.append(describe(first, verbose=verbose, knowledge=knowledge))
        tests = list(dict.fromkeys(c.test for c in others if c.test and c.test != first.test))
        if tests:
            lines.append(_row("also in", tests if verbose else _few(tests)))
        if name_logs:
            logs = list(dict.fromkeys(crash.log or "" for crash in (first, *others)))
            lines.append(_row("log", logs if verbose else _few(logs)))
        blocks.append("\n".join(lines))
    if notes:
        blocks.append("\n".join(f"crashsite: {printable(note)}" for note in notes))
    return "\n\n".join(blocks)


def _few(names: list[str]) -> list[str]:
    return names[:_TESTS] + [f"and {len(names) - _TESTS} more"] * (len(names) > _TESTS)


def _telling(stack: Sequence[NativeFrame], knowledge: Knowledge) -> list[NativeFrame]:
    """From the innermost frame that is not the system's to the last of the culprit's library."""
    frames = [frame for frame in stack if not is_system(frame, knowledge)]
    blamed = blame(stack, knowledge)
    culprit = blamed.culprit
    if culprit is None:
        return frames[:3] if len(set(frames[:_FRAMES])) > 1 else frames
    at = frames.index(culprit)
    callers = [frame for frame in frames[at : at + _FRAMES] if not is_interpreter(frame, knowledge)]
    if blamed.destructor and blamed.destructor not in callers:
        callers[_FRAMES - 1 :] = [blamed.destructor]
    inner = frames[frames.index(blamed.innermost or culprit) : at]
    return inner[:1] + [f for f in inner[1 : _FRAMES - 2] if not is_helper(f, knowledge)] + callers


def _native(frame: NativeFrame) -> str:
    module = frame.module or ("generated code" if frame.generated else "unknown code")
    if frame.function is None:
        return module if frame.offset is None else f"{module}+{frame.offset:#x}"
    name = frame.function if len(frame.function) <= 120 else frame.function[:117] + "..."
    file = re.split(r"[\\/]", frame.file or "")[-1]
    source = f"  {file}:{frame.line}" if file and frame.line else ""
    return f"{name}{'' if frame.trusted else ' (nearest export)'}  {module}{source}"


def _python(frame: PythonFrame) -> str:
    file = re.sub(r".*[\\/](?:(?:site|dist)-packages|lib/python3[\d.]+t?)[\\/]", "", frame.file)
    with suppress(OSError):
        file = file.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{frame.function}  {file}:{frame.line or '?'}"


def _folded(lines: list[str]) -> list[str]:
    runs = ((line, len(list(run))) for line, run in groupby(lines))
    return [line if count == 1 else f"{line}  (repeats)" for line, count in runs]


def _row(label: str, lines: Sequence[str]) -> str:
    return f"  {label:<11}" + f"\n  {_INDENT}".join(printable(line) for line in lines)
