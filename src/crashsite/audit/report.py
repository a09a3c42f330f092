"""The result of an audit, and its text for a terminal."""

from collections import defaultdict
from itertools import groupby
from typing import Literal

from click import style
from msgspec import Struct

from crashsite.render import printable

Rule = Literal["load", "python", "export", "pointer", "shared", "stray-evex"]
_SHOWN = 5
_LONGEST_NAME = 160


class Finding(Struct, kw_only=True):
    file: str
    function: str | None
    start: int
    end: int
    address: int
    """Of `instruction`; like `start` and `end`, relative to the image base."""
    instruction: str
    requires: list[str]
    """What `instruction` needs."""
    missing: list[str]
    """What the CPU lacks, of all that the function's unguarded instructions need."""
    rule: Rule
    reason: str
    fingerprint: str
    """Stays the same when the function only moves."""


class Unchecked(Struct):
    file: str | None
    reason: str


class AuditReport(Struct, kw_only=True):
    schema: int = 1
    cpu: str
    files: int
    """How many binaries were read."""
    findings: list[Finding]
    in_baseline: int | None = None
    """How many findings are left out because the baseline has them too."""
    not_checked: list[Unchecked]


def describe(report: AuditReport, *, verbose: bool = False) -> str:
    lines = [style(printable(_headline(report)), bold=True)]
    for file, group in groupby(report.findings, key=lambda finding: finding.file):
        findings = list(group)
        lines += ["", style(printable(file), bold=True)]
        for finding in findings if verbose else findings[:_SHOWN]:
            lines += _finding(finding)
        if not verbose and len(findings) > _SHOWN:
            lines.append(f"  and {len(findings) - _SHOWN:,} more (-v shows all)")
    files: dict[str, list[str]] = defaultdict(list)
    for unchecked in report.not_checked:
        files[unchecked.reason] += [unchecked.file] if unchecked.file else []
    lines += ["", "Not checked:"]
    for reason, names in files.items():
        if not verbose and len(names) > 2:
            names = [f"{names[0]} and {len(names) - 1:,} more"]
        lines.append(printable(f"  {', '.join(names)}: {reason}" if names else f"  {reason}"))
    return "\n".join(lines)


def _headline(report: AuditReport) -> str:
    if not report.files:
        return "Nothing was checked: there is no x86-64 ELF or PE binary to read."
    read = f"{report.files:,} {'binary' if report.files == 1 else 'binaries'} read"
    if report.in_baseline is not None:
        read += f"; {report.in_baseline:,} left out, as in the baseline"
    if not (count := len(report.findings)):
        new = "" if report.in_baseline is None else "new "
        return f"No {new}findings for {report.cpu} ({read}). That is no proof that it runs there."
    subject = "1 function needs" if count == 1 else f"{count:,} functions need"
    return f"{subject} more than {report.cpu} has, with no CPU check to guard it ({read})."


def _finding(finding: Finding) -> list[str]:
    name = finding.function or "unnamed function"
    name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
    needs = style(f"needs {', '.join(finding.requires)}", fg="red")
    return [
        f"  {printable(name)}  {finding.start:#x}-{finding.end:#x}",
        f"    {finding.address:#x}  {finding.instruction}  {needs}",
        f"    {printable(finding.reason)}",
    ]
