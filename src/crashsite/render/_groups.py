"""What a history of crashes adds up to."""

import shlex
from collections.abc import Iterator, Sequence

from click import style

from crashsite.diagnose import BUILT_IN, Knowledge
from crashsite.model import Coverage, Factor, Job, Overview, Point, Subject, Trend
from crashsite.render._safe import printable, to_json
from crashsite.render._terminal import _few, _row, describe

_GROUPS, _OCCURRENCES = 10, 25


def coverage_line(coverage: Coverage) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in coverage.reasons.items())
    line = (
        f"{_some(coverage.jobs, 'job')}: {coverage.scanned:,} scanned, {coverage.missing:,} missing"
    )
    return printable(f"{line} ({reasons}). A missing log is not a pass." if reasons else f"{line}.")


def overview(found: Overview, *, store: str | None = None, verbose: bool = False) -> str:
    """Styled for `click.echo`. `store` is the path that the next command has to be given."""
    if not found.groups:
        hint = "" if found.coverage.jobs else "\nFill the store with: crashsite sweep SOURCE"
        return f"No crash found. {coverage_line(found.coverage)}{hint}"
    crashes = _some(sum(group.count for group in found.groups), "crash", "es")
    blocks = [f"{crashes} in {_some(len(found.groups), 'group')}. {coverage_line(found.coverage)}"]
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
        rows = {label: lines if verbose else _few(lines) for label, lines in rows.items()}
        blocks.append(f"{_title(top, title)}\n{_rows(rows | _trend(top, verbose))}")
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
        rows["family"] = [f"{family.id}, {_some(family.count, 'crash', 'es')}", *family.reasons]
    if family is trend:
        rows["groups"] = [f"{g.id}  {g.count:>3}  {g.signature}" for g in found.groups]
    rows |= _trend(trend, verbose)
    rows |= {kind: [to_json(result)[:300]] for kind, result in found.experiments.items()}
    title = f"a family of {len(found.groups)} groups" if family is trend else found.crash.signature
    shown = found.occurrences[0 if verbose else -_OCCURRENCES :]
    table = [("Date UTC", "Context", "SHA", "Job", "Crashing test", "Log")] + [
        (
            _minute(each.time),
            context(each.job),
            (each.job.commit or "")[:7],
            each.job.name + (f" (attempt {each.job.attempt})" if each.job.attempt > 1 else ""),
            each.test or "",
            each.job.url or "",
        )
        for each in shown
    ]
    stack = describe(found.crash, verbose=verbose, knowledge=knowledge)
    earlier = len(found.occurrences) - len(shown)
    return "\n\n".join(
        [
            f"{_title(trend, title)}\n{stack}",
            _rows(rows),
            _table(table) + f"\nAnd {earlier:,} earlier; -v shows them." * bool(earlier),
            f"{coverage_line(found.coverage)}\nNext: {printable(next_command(found))}",
        ]
    )


def context(job: Job) -> str:
    """Why a job ran, as in `#2947` or `scheduled on main`."""
    if job.pull_request:
        return f"#{job.pull_request}"
    event = "scheduled" if job.event == "schedule" else job.event
    return " on ".join(filter(None, (event, job.branch)))


def next_command(found: Subject) -> str:
    """A search for the commit where there is a window, and else for a reproducer."""
    trend = found.trend
    path, _, name = (test := next(iter(trend.tests), "")).partition("::")
    if path.endswith(".py") and not test.startswith("-"):
        tests = [test]
    else:
        tests = [f"-k={(name or path).partition('[')[0].rpartition('::')[2]}"] if test else []
    words, command = ["repro"], ["pytest", *tests]
    if not test and (local := [o.job.command for o in found.occurrences if o.job.command]):
        command = local[-1]
    if trend.regression and trend.last_good and trend.first_bad:
        good, bad = trend.last_good.commit, trend.first_bad.commit
        moved = [window for window in trend.regression.dependencies if window.good != window.bad]
        if good and bad and good != bad:
            words = ["bisect", "--good", good, "--bad", bad]
        elif moved:
            words = [
                "bisect",
                "--repo",
                moved[0].name,
                "--good",
                moved[0].good,
                "--bad",
                moved[0].bad,
            ]
    return shlex.join(["crashsite", *words, "--match", found.id, "--", *command])


def factor_line(factor: Factor) -> str:
    """It never says that a factor is needed: only how rare the crash is without it."""
    return (
        f"{factor.name} {factor.value}: {factor.crashed:,} of {factor.jobs:,} jobs crashed; "
        f"without it {factor.crashed_without:,} of {factor.jobs_without:,}, "
        f"so up to {_percent(factor.bound_without)} may (p = {max(factor.p, 1e-300):.1g})"
    )


def _trend(trend: Trend, verbose: bool) -> dict[str, list[str]]:
    tests = [f"{test} ({count})" for test, count in trend.tests.items()]
    rows = {"tests": tests if verbose else _few(tests)}
    if trend.first_seen:
        times = dict.fromkeys(map(_minute, (trend.first_seen, trend.last_seen)))
        rows["seen"] = [" to ".join(times) + " UTC"]
    if rate := trend.rate:
        interval = f"95% interval {_percent(rate.low)} to {_percent(rate.high)}"
        jobs = f"{rate.crashed:,} of {rate.jobs:,} {trend.compared_with}"
        rows["rate"] = [f"{_percent(rate.value)} ({interval}): {jobs}"]
        rows["factors"] = list(_factors(trend.factors)) or ["none that the data support"]
    if (regression := trend.regression) and trend.last_good and trend.first_bad:
        rows["last good"] = [_point(trend.last_good)]
        if (clean := regression.latest_clean).commit != trend.last_good.commit:
            rows["last good"].append(f"clean up to {(clean.commit or '')[:10]}, perhaps by luck")
        since = f"then {regression.rate.crashed:,} of {regression.rate.jobs:,} jobs"
        rows["first bad"] = [_point(trend.first_bad), f"{since} on {regression.branch} crashed"]
        rows["window"] = [*filter(None, [regression.compare_url])] + [
            f"{window.name} stayed at {window.good}"
            if window.good == window.bad
            else f"{window.name} {window.good}..{window.bad}  {window.url or ''}".rstrip()
            for window in regression.dependencies
        ]
        rows["symptom"] = [
            f"{'changed to' if at else 'began as'} {symptom.signature} at {_point(symptom.first)}"
            for at, symptom in enumerate(regression.symptoms)
        ]
    return rows


def _factors(factors: list[Factor]) -> Iterator[str]:
    told: set[str] = set()
    for factor in factors:
        if f"{factor.name} {factor.value}" not in told:
            yield factor_line(factor)
            if factor.confounded_with:
                yield f"  cannot be told apart from {'; '.join(factor.confounded_with)}"
                yield f"  to separate them, run {factor.separate_by}"
            told.update(factor.confounded_with)


def _point(point: Point) -> str:
    pins = "".join(f", {name} {commit[:10]}" for name, commit in point.dependencies.items())
    return f"{(point.commit or '')[:10]}{pins}  {_minute(point.time)}  {point.url or ''}".rstrip()


def _title(trend: Trend, title: str) -> str:
    count = _some(trend.count, "crash", "es")
    return style(printable(f"{trend.id}  {count}  {title}"), fg="red", bold=True)


def _rows(rows: dict[str, list[str]]) -> str:
    return "\n".join(_row(label, lines) for label, lines in rows.items() if lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    columns = [[*map(printable, column)] for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    padded = [[cell.ljust(width) for cell in c] for c, width in zip(columns, widths, strict=True)]
    head, *body = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
    return "\n".join([style(head, bold=True), *body])


def _at(store: str | None) -> list[str]:
    return ["--store", store] if store else []


def _some(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"


def _minute(time: str | None) -> str:
    return (time or "")[:16].replace("T", " ")


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
