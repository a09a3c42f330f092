"""An issue, ready to paste."""

from collections import Counter

from msgspec import structs

from crashsite.diagnose import BUILT_IN, Knowledge
from crashsite.diagnose.same_bug import ids_of
from crashsite.model import Case, Environment, Report
from crashsite.redact import Redactor
from crashsite.render._record import ci_line
from crashsite.render._results import advice
from crashsite.render._safe import printable
from crashsite.render._trend import next_command
from crashsite.render.markdown import _crash, _history
from crashsite.render.markdown._pen import Pen, fenced, fitted, folded, joined, section

LIMIT = 60_000
"""In bytes. GitHub takes 65,536 characters, and the one who posts it will want to add a few."""
_LONGEST_TITLE, _SIMILAR, _COMPARED = 250, 5, 25


def draft(case: Case, knowledge: Knowledge = BUILT_IN) -> Report:
    case = _shareable(case)
    return _report(case, fitted(lambda pen: _draft(pen, case, knowledge), LIMIT))


def verdicts(case: Case) -> Report:
    """A comment that says which of `case.duplicates` it is, with the evidence."""
    case = _shareable(case)
    counts = Counter(each.verdict for each in case.duplicates)
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    opened = max(1, min(_SIMILAR, counts["same"] + counts["related"]))

    def write(pen: Pen) -> str:
        return joined(
            f"{_crash.heading(pen, case.crash)}, compared with other crashes: {tally or 'none'}.",
            _history.comparisons(pen, case.duplicates, _COMPARED, opened=opened),
        )

    return _report(case, fitted(write, LIMIT))


def _shareable(case: Case) -> Case:
    redactor = Redactor(homes=True)
    # Of the other crashes, no stack is shown.
    bare: dict[str, object] = {
        "python_stack": [],
        "native_stack": [],
        "other_threads": [],
        "output": None,
        "environment": None,
    }
    crashes = [structs.replace(crash, **bare) for crash in case.crashes]
    command = case.command and redactor.command(case.command)
    return redactor.record(structs.replace(case, crashes=crashes, command=command))


def _report(case: Case, markdown: str) -> Report:
    title = " ".join(filter(None, (text for pair in _crash.title(case.crash) for text in pair)))
    return Report(
        group=case.history.id if case.history else case.crash.group,
        title=printable(title)[:_LONGEST_TITLE],
        markdown=markdown,
        search=_search_words(case),
        known_issue=case.crash.known_issue,
        duplicates=case.duplicates,
    )


def _search_words(case: Case) -> list[str]:
    """A search ignores punctuation. The Python key finds it from a log with no native frames."""
    ids = ids_of(case.crash)
    ids += [group.id for group in case.history.groups[:_SIMILAR]] if case.history else []
    return [f"crashsite{each}" for each in dict.fromkeys(ids)]


def _draft(pen: Pen, case: Case, knowledge: Knowledge) -> str:
    crash, history = case.crash, case.history
    similar = [each for each in case.duplicates if each.verdict != "different"]
    steps = [*advice(crash, history)]
    if history and not history.experiments.keys() & {"repro", "bisect"}:
        steps.append(f"Narrow it down: {next_command(history)}")
    words = " ".join(map(pen.code, _search_words(case)))
    place = case.environment and _essentials(case.environment)
    record = ci_line(structs.replace(crash, log=None, minidump=None, environment=None), place)
    return joined(
        f"# {_crash.heading(pen, crash)}",
        _crash.opening(pen, crash),
        section("Reproducer", _history.reproducer(pen, case)),
        section("Frames", _crash.frames(pen, crash, knowledge), _crash.whole_stacks(pen, crash)),
        section("History", _history.trend(pen, history)),
        section("Experiments", _history.experiments(pen, history)),
        section("Occurrences", _history.occurrences(pen, case)),
        section("Similar crashes", _history.comparisons(pen, similar, _SIMILAR, opened=0)),
        section("What to try", _crash.advice(pen, steps)),
        section("Environment", _crash.environment(pen, case.environment)),
        section("Other crashes of this run", _others(pen, case)),
        section("Notes", *map(pen.prose, pen.few(case.notes, 10))),
        f"To find duplicates, search the issues for one of: {words}",
        folded("Record, which crashsite reads back", fenced(record) * (len(record) < LIMIT // 3)),
    )


def _essentials(found: Environment) -> Environment:
    packages = {name: x for name, x in found.packages.items() if name in found.native_packages}
    return structs.replace(found, packages=packages, some_packages=True, build={}, variables={})


def _others(pen: Pen, case: Case) -> str:
    others = [crash for crash in case.crashes if crash.group != case.crash.group]
    counts, firsts = Counter(c.group for c in others), {c.group: c for c in reversed(others)}
    rows = [
        (
            pen.code(group),
            str(count),
            pen.code(firsts[group].signature),
            pen.code(firsts[group].test),
            pen.link("known", firsts[group].known_issue),
        )
        for group, count in counts.most_common(min(pen.rows, _COMPARED))
    ]
    left = f"And {len(counts) - len(rows):,} more groups." * (len(counts) > len(rows))
    return joined(pen.table(("Group", "Crashes", "Signature", "First in", "Issue"), rows), left)
