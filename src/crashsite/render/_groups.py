"""The answers of `groups` and `show`, for a terminal."""

import shlex
from collections.abc import Sequence

from click import style
from msgspec.structs import replace

from crashsite.diagnose import BUILT_IN, Knowledge
from crashsite.model import Overview, Subject, Trend
from crashsite.render._results import advice, experiment_rows
from crashsite.render._safe import printable
from crashsite.render._terminal import describe
from crashsite.render._trend import context, coverage_line, next_command, no_crash, trend_rows
from crashsite.render._words import few, minute, row, some

_GROUPS, _OCCURRENCES = 10, 25


def overview(found: Overview, *, store: str | None = None, verbose: bool = False) -> str:
    """Styled for `click.echo`. `store` is the path that the next command has to be given."""
    if not found.groups:
        hint = "" if found.coverage.jobs else "\nFill the store with: crashsite sweep SOURCE"
        return no_crash(found.coverage) + hint
    crashes = some(sum(group.count for group in found.groups), "crash", "es")
    blocks = [f"{crashes} in {some(len(found.groups), 'group')}. {coverage_line(found.coverage)}"]
    groups = {group.id: group for group in found.groups}
    tops: list[Trend] = [*found.families, *(group for group in found.groups if not group.family)]
    tops.sort(key=lambda trend: -trend.count)
    families = {family.id: family for family in found.families}
    for top in tops[: None if verbose else _GROUPS]:
        if family := families.get(top.id):
            members = [f"{m}  {groups[m].count:>3}  {groups[m].signature}" for m in family.groups]
            title = f"a family of {len(members)} groups"
            rows = {"related": family.reasons, "groups": members}
        else:
            title, rows = groups[top.id].signature, {}
        listed = [groups[m] for m in (family.groups if family else [top.id])]
        rows["known"] = [
            f"{g.id}  " * bool(family) + g.known_issue for g in listed if g.known_issue
        ]
        rows = {label: lines if verbose else few(lines) for label, lines in rows.items()}
        blocks.append(f"{_title(top, title)}\n{_rows(rows | trend_rows(top, verbose))}")
    if len(tops) > _GROUPS and not verbose:
        blocks.append(f"And {len(tops) - _GROUPS:,} more; -v shows them.")
    blocks.append(f"Next: {printable(shlex.join(['crashsite', 'show', tops[0].id, *_at(store)]))}")
    return "\n\n".join(blocks)


def subject(
    found: Subject,
    *,
    verbose: bool = False,
    knowledge: Knowledge = BUILT_IN,
) -> str:
    """Styled for `click.echo`."""
    trend, family, rows = found.trend, found.family, {}
    if family:
        rows["family"] = [f"{family.id}, {some(family.count, 'crash', 'es')}", *family.reasons]
    if family is trend:
        rows["groups"] = [f"{g.id}  {g.count:>3}  {g.signature}" for g in found.groups]
    rows |= trend_rows(trend, verbose)
    rows |= experiment_rows(found)
    title = f"a family of {len(found.groups)} groups" if family is trend else found.crash.signature
    shown = found.occurrences[0 if verbose else -_OCCURRENCES :]
    table = [("Date UTC", "Context", "SHA", "Job", "Crashing test", "Log")] + [
        (
            minute(each.time),
            context(each.job),
            (each.job.commit or "")[:7],
            each.job.name + (f" (attempt {each.job.attempt})" if each.job.attempt > 1 else ""),
            each.test or "",
            each.job.url or "",
        )
        for each in shown
    ]
    crash = replace(found.crash, advice=advice(found.crash, found))
    stack = describe(crash, verbose=verbose, knowledge=knowledge)
    earlier = len(found.occurrences) - len(shown)
    return "\n\n".join(
        [
            f"{_title(trend, title)}\n{stack}",
            _rows(rows),
            _table(table) + f"\nAnd {earlier:,} earlier; -v shows them." * bool(earlier),
            f"{coverage_line(found.coverage)}\nNext: {printable(next_command(found))}",
        ]
    )


def _title(trend: Trend, title: str) -> str:
    count = some(trend.count, "crash", "es")
    return style(printable(f"{trend.id}  {count}  {title}"), fg="red", bold=True)


def _rows(rows: dict[str, list[str]]) -> str:
    return "\n".join(row(label, lines) for label, lines in rows.items() if lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    columns = [[*map(printable, column)] for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    padded = [[cell.ljust(width) for cell in c] for c, width in zip(columns, widths, strict=True)]
    head, *body = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
    return "\n".join([style(head, bold=True), *body])


def _at(store: str | None) -> list[str]:
    return ["--store", store] if store else []
