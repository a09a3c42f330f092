"""A run's crashes, for the page of a CI job."""

from crashsite.diagnose import BUILT_IN, Knowledge
from crashsite.model import Findings
from crashsite.redact import Redactor
from crashsite.render._rank import by_harm
from crashsite.render._words import some
from crashsite.render.markdown import _crash
from crashsite.render.markdown._pen import Pen, bullets, fitted, folded, joined

_IN_FULL = 20


def job_summary(findings: Findings, limit: int, knowledge: Knowledge = BUILT_IN) -> str:
    """In at most `limit` bytes."""
    redactor, groups = Redactor(homes=True), by_harm(findings.crashes)

    def write(pen: Pen) -> str:
        shown = [(redactor.record(crashes[0]), crashes) for crashes in groups[: pen.rows]]
        rows = [
            (
                f"{len(crashes):,}",
                pen.code(first.signature),
                pen.code(first.test),
                pen.link("known", first.known_issue),
            )
            for first, crashes in shown
        ]
        details = []
        for first, crashes in shown[:_IN_FULL]:
            tests = [*dict.fromkeys(redactor.text(crash.test) for crash in crashes if crash.test)]
            details += [
                f"### {_crash.heading(pen, first)}",
                _crash.opening(pen, first),
                _crash.frames(pen, first, knowledge),
                _crash.advice(pen, first.advice),
                folded(f"All {len(tests):,} tests", pen.block(tests) * (len(tests) > 1)),
            ]
        return joined(
            f"## crashsite: {some(len(findings.crashes), 'crash', 'es')}",
            pen.table(("Times", "Crash", "First in", "Issue"), rows) * (len(findings.crashes) > 1),
            f"And {len(groups) - len(rows):,} more groups." * (len(groups) > len(rows)),
            bullets(pen.prose(redactor.text(note)) for note in pen.few(findings.notes, 10)),
            *details,
        )

    return fitted(write, limit)
