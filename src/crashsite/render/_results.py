"""What the experiments that are kept in the store found, in a few lines each."""

from crashsite.diagnose import advice_for
from crashsite.model import Bisection, Crash, Reproduction, Subject, Verification
from crashsite.render._words import at_least, percent, some


def reproduction(subject: Subject | None) -> Reproduction | None:
    return subject.result("repro", Reproduction) if subject else None


def advice(crash: Crash, subject: Subject | None) -> list[str]:
    repro = reproduction(subject)
    return advice_for(crash.advice, repro.tests if repro else [])


def experiment_rows(subject: Subject) -> dict[str, list[str]]:
    rows = {}
    if repro := reproduction(subject):
        rows["repro"] = _reproduced(repro)
    if bisect := subject.result("bisect", Bisection):
        rows["bisect"] = _bisected(bisect)
    if verify := subject.result("verify", Verification):
        word = {True: "fixed", False: "not fixed", None: "inconclusive"}[verify.fixed]
        effort = _effort(verify.runs, verify.confidence if verify.fixed else None)
        rows["verify"] = [f"{word} ({effort})" + f": {verify.reason}" * bool(verify.reason)]
    return rows


def _reproduced(found: Reproduction) -> list[str]:
    lines = [f"{found.crashed:,} of {some(found.runs, 'run')} crashed"]
    if found.interval:
        lines[0] += f" (95% interval {' to '.join(map(percent, found.interval))})"
    if seen := found.confirmed:
        lines.append(f"with the reproducer, {seen.crashed:,} of {seen.runs:,}")
    lines += [
        f"only with {name} = {', '.join(values)}" for name, values in found.parameters.items()
    ]
    for each in found.amplifiers:
        if each.finding:
            lines.append(f"{each.name} found {each.finding}")
        elif each.raises_rate:
            lines.append(f"more often with {each.how}: {each.crashed:,} of {each.runs:,}")
    return lines


def _bisected(found: Bisection) -> list[str]:
    effort = _effort(found.runs, found.confidence)
    if found.first_bad:
        title = found.titles.get(found.first_bad)
        lines = [f"first bad {found.first_bad}{f': {title}' if title else ''} ({effort})"]
    else:
        lines = [f"the first bad is one of {', '.join(found.candidates)} ({effort})"]
    lines += [f"last good {found.last_good}"] * bool(found.last_good)
    return lines + [
        f"{d.name} changed from {d.a or 'none'} to {d.b or 'none'}" for d in found.differences
    ]


def _effort(runs: int, confidence: float | None) -> str:
    return some(runs, "run") + (f", confidence {at_least(confidence)}" if confidence else "")
