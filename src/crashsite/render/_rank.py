"""Which crash does the most harm. A child's comes last, since it changes no test's outcome."""

from collections.abc import Iterable

from crashsite.model import Crash, Subject


def by_harm(crashes: Iterable[Crash]) -> list[list[Crash]]:
    """The groups of one run or log. Of equals, the earlier comes first."""
    groups: dict[str, list[Crash]] = {}
    for crash in sorted(crashes, key=lambda crash: crash.role == "child"):
        groups.setdefault(crash.group, []).append(crash)
    return sorted(
        groups.values(),
        key=lambda group: (group[0].role == "child", group[0].strength == "weak", -len(group)),
    )


def jobs_hit(subject: Subject) -> int:
    return len({each.job.key for each in subject.occurrences})


def ranked(subjects: Iterable[Subject]) -> list[Subject]:
    """The groups of a store, by the jobs that each hit. Of equals, the more recent comes first."""
    return sorted(
        subjects,
        key=lambda s: (
            s.crash.role != "child",
            jobs_hit(s),
            s.trend.count,
            s.trend.last_seen or "",
        ),
        reverse=True,
    )
