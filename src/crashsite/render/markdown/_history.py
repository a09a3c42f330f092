"""The parts of a draft that tell what the store and the experiments know."""

import shlex
from collections.abc import Sequence

from crashsite.model import Case, Likeness, Subject
from crashsite.render._results import experiment_rows, reproduction
from crashsite.render._safe import LINKED_ROWS
from crashsite.render._trend import context, coverage_line, trend_rows
from crashsite.render._words import minute, some
from crashsite.render.markdown._pen import Pen, bullets, folded, joined

_OPEN_ROWS = 10


def reproducer(pen: Pen, case: Case) -> str:
    found = reproduction(case.history)
    if found and (found.reproducer or found.tests) and (found.crashed or found.confirmed):
        tests = [test for test in found.tests if test[:1] not in "-@"]
        command = pen.command(found.reproducer or shlex.join(["python", "-m", "pytest", *tests]))
        listed = pen.block(found.tests) if len(found.tests) > 1 or not command else ""
        return joined(command, listed and "It takes these tests, in this order:", listed)
    if case.command and (command := pen.command(shlex.join(case.command))):
        return joined("It happened in this command:", command)
    test = pen.code(case.crash.test)
    return test and f"No reproducer is confirmed. It happened in {test}."


def experiments(pen: Pen, history: Subject | None) -> str:
    return _rows(pen, experiment_rows(history)) if history else ""


def trend(pen: Pen, history: Subject | None) -> str:
    """The rate, the factors, and when it began."""
    if history is None:
        return ""
    blocks = [_rows(pen, trend_rows(history.trend, False))]
    if family := history.family:
        whole = f"{some(family.count, 'crash', 'es')} in {len(family.groups)} groups"
        blocks.append(f"These may be one bug ({pen.code(family.id)}, {whole}):")
        blocks.append(bullets(map(pen.prose, pen.few(family.reasons, 5))))
        if family.id == history.id:
            rows = [(pen.code(g.id), str(g.count), pen.code(g.signature)) for g in history.groups]
            blocks.append(pen.table(("Group", "Crashes", "Signature"), rows[: pen.rows]))
        elif family.rate:
            blocks += ["Taken together:", _rows(pen, trend_rows(family, False))]
    if history.coverage.jobs:
        blocks.append(f"Coverage: {pen.prose(coverage_line(history.coverage))}")
    return joined(*blocks)


def _rows(pen: Pen, rows: dict[str, list[str]]) -> str:
    items = []
    for label, lines in rows.items():
        texts = [pen.prose(line, links=label in LINKED_ROWS) for line in pen.few(lines, 12)]
        if texts := list(filter(None, texts)):
            lead = "\n  - " if len(texts) > 1 else " "
            items.append(f"**{label.capitalize()}:**{lead}{lead.join(texts)}")
    return bullets(items)


def occurrences(pen: Pen, case: Case) -> str:
    """Newest first. Where the store does not have the crash, those of its own run or log."""
    head: tuple[str, ...]
    rows: list[tuple[str, ...]]
    if case.history:
        head, every = ("Date UTC", "Context", "SHA", "Job", "Test", "Log"), case.history.occurrences
        count = len(every)
        rows = [
            (
                minute(each.time),
                pen.code(context(each.job)),
                pen.code((each.job.commit or "")[:7]),
                pen.code(each.job.name) + f" attempt {each.job.attempt}" * (each.job.attempt > 1),
                pen.code(each.test),
                pen.link("log", each.job.url),
            )
            for each in every[: -pen.rows - 1 : -1]
        ]
    else:
        same = [crash for crash in case.crashes if crash.group == case.crash.group]
        head, count = ("Test", "Log"), len(same)
        rows = [(pen.code(c.test), pen.code(c.log)) for c in same[: pen.rows] if count > 1]
    left = f"And {count - len(rows):,} more." * (0 < len(rows) < count)
    more = pen.table(head, rows[_OPEN_ROWS:])
    return joined(
        pen.table(head, rows[:_OPEN_ROWS]),
        folded(f"{count - _OPEN_ROWS:,} more", more, left) if more else left,
    )


def comparisons(pen: Pen, found: Sequence[Likeness], most: int, *, opened: int) -> str:
    blocks = []
    for at, each in enumerate(found[: min(most, pen.rows)]):
        word = {"same": "Same** as", "related": "Related** to", "different": "Different** from"}
        known = pen.link("known issue", each.known_issue)
        source = pen.code(each.source) + f", {known}" * bool(known)
        named = f"{pen.code(each.signature)} ({source})"
        blocks.append(f"**{word[each.verdict]} {named}: {pen.prose(each.reason)}.")
        rows = [
            (
                side.name,
                pen.code(side.this) or "unknown",
                pen.code(side.other) or "unknown",
                ("yes" if side.this == side.other else "no") * bool(side.this and side.other),
            )
            for side in each.evidence
        ]
        table = pen.table(("Evidence", "This crash", "That one", "Equal"), rows)
        blocks.append(table if at < opened else folded("Evidence", table))
    if left := len(found) - len(blocks) // 2:
        blocks.append(f"And {left:,} more, none of them closer.")
    return joined(*blocks)
