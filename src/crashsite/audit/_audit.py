"""Audit the binaries of a wheel or folder together, and compare them with a baseline."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from crashsite.audit._binary import Outcome, audit_image
from crashsite.audit._inputs import members
from crashsite.audit._names import promised, stem
from crashsite.audit._report import Finding, Report, Unchecked
from crashsite.binaries import Cpu, parse_cpu
from crashsite.binaries.image import MALFORMED, Unsupported, read_image
from crashsite.errors import UserError

_NEVER_CHECKED = (
    "code that is generated or loaded at run time, and libraries outside this input",
    "most calls through pointers, and whether each CPU check asks for the right feature",
)
_LEVEL_IN_TAG = re.compile(r"x86_64_(v[234])[^-/]*\.whl(?:/|$)")
# What differs between builds of one file: a wheel's name, an ABI tag, a repair hash, a version.
_BUILD = re.compile(r"^.*\.whl/|\.(cpython-|cp\d|abi3|pypy)[^.]*|-[0-9a-f]{8,}|[-.]\d+(?=[-./]|$)")


def audit(
    path: Path,
    cpu: Cpu | None = None,
    baseline: Path | None = None,
    progress: Callable[[str], None] = lambda name: None,
) -> Report:
    """Audit a wheel, a folder or one binary, by default for the CPU that a wheel's tag promises."""
    if cpu is None and (level := _LEVEL_IN_TAG.search(path.name)):
        cpu = parse_cpu(level[1])
    known = _audit(baseline, cpu, progress) if baseline else None
    report = _audit(path, cpu, progress)
    if known:
        new = _new(report.findings, known.findings, by_file=report.files > 1 and known.files > 1)
        report.in_baseline = len(report.findings) - len(new)
        report.findings = new
    return report


def _audit(path: Path, cpu: Cpu | None, progress: Callable[[str], None]) -> Report:
    outcomes: dict[str, Outcome] = {}
    unchecked = []
    for name, file, why_not in members(path):
        progress(name)
        try:
            image = read_image(file) if file else None
        except Unsupported as kind:
            image, why_not = None, str(kind)
        except MALFORMED as error:
            where = path if name == path.name else f"{name!r} in {path}"
            raise UserError(f"{where} is truncated or malformed: {error}.") from None
        if image:
            # Every Windows that Python supports needs a little more than the first x86-64 had.
            floor = "x86-64-windows" if image.is_pe else "x86-64"
            if level := _LEVEL_IN_TAG.search(name):  # Each wheel of a folder has its own tag.
                floor = level[1]
            outcomes[name] = audit_image(name, image, cpu or parse_cpu(floor))
            del image
        else:
            unchecked.append(Unchecked(name, why_not))
    if path.is_dir() and not (outcomes or unchecked or any(path.rglob("*.whl"))):
        raise UserError(f"{path} holds no wheel and no binary.")
    _excuse_chosen_files(outcomes)
    unchecked += [Unchecked(name, note) for name, o in outcomes.items() for note in o.notes]
    return Report(
        cpu=cpu.name if cpu else min((o.cpu.name for o in outcomes.values()), default="x86-64"),
        files=len(outcomes),
        findings=[finding for outcome in outcomes.values() for finding in outcome.findings],
        not_checked=unchecked + [Unchecked(None, reason) for reason in _NEVER_CHECKED],
    )


def _excuse_chosen_files(outcomes: dict[str, Outcome]) -> None:
    """The check that guards a file may be in Python, or in another file."""
    for name, outcome in outcomes.items():
        if not outcome.findings:
            continue
        others = (other for other in outcomes.values() if other is not outcome)
        if not promised(name) <= outcome.cpu.features and _has_other_builds(name, outcomes):
            outcome.findings = []
            outcome.notes = [
                "one of several builds, named for a newer CPU: taken to be loaded only there"
            ]
        elif any(outcome.exposed_exports & other.chosen_imports for other in others):
            outcome.findings = [f for f in outcome.findings if f.rule not in ("export", "pointer")]
            outcome.notes.append(
                "its exports, which another file calls from code that checks the CPU"
            )


def _has_other_builds(name: str, outcomes: dict[str, Outcome]) -> bool:
    return any(
        stem(other) == stem(name) and promised(other) != promised(name) for other in outcomes
    )


def _new(findings: list[Finding], known: list[Finding], by_file: bool) -> list[Finding]:
    """The findings without a twin among the known: same name, or else same instructions."""

    def identity(finding: Finding) -> tuple[str, ...]:
        file = _BUILD.sub("", finding.file) if by_file else ""
        return file, finding.function or finding.fingerprint, *finding.missing

    left = Counter(map(identity, known))
    new = []
    for finding in findings:
        left[identity(finding)] -= 1
        if left[identity(finding)] < 0:
            new.append(finding)
    return new
