"""A crash on one screen: what died, where, why, and what to do next."""

from collections.abc import Sequence

from click import style

from crashsite.diagnose import (
    BUILT_IN,
    Knowledge,
    is_python_noise,
    meanwhile,
)
from crashsite.model import Crash
from crashsite.render._safe import printable
from crashsite.render._stacks import FRAMES, native_line, python_line, telling, without_repeats
from crashsite.render._words import few, row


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
    native = crash.native_stack if verbose else telling(crash.native_stack, knowledge)
    limit = None if verbose else FRAMES
    rows = {
        "cause": [crash.cause],
        "known": [crash.known_issue] if crash.known_issue else [],
        "message": (crash.message or "").splitlines()[: None if verbose else 4],
        "executing": instruction,
        "native": without_repeats(map(native_line, native))[:limit],
        "python": without_repeats(map(python_line, python))[:limit],
        "meanwhile": without_repeats(map(python_line, meanwhile(crash, knowledge)))[:limit],
        "signature": [f"{crash.signature}  [{crash.group}, {crash.strength}]"],
        "next": crash.advice,
    }
    return "\n".join(row(label, lines) for label, lines in rows.items() if lines)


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
            lines.append(row("also in", tests if verbose else few(tests)))
        if name_logs:
            logs = list(dict.fromkeys(crash.log or "" for crash in (first, *others)))
            lines.append(row("log", logs if verbose else few(logs)))
        blocks.append("\n".join(lines))
    if notes:
        blocks.append("\n".join(f"crashsite: {printable(note)}" for note in notes))
    return "\n\n".join(blocks)
