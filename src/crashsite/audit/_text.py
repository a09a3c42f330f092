"""An audit's report for a terminal."""

from collections import defaultdict
from itertools import groupby

from click import style

from crashsite.audit._report import Finding, Report
from crashsite.render import printable

_SHOWN = 5
_LONGEST_NAME = 160


def describe(report: Report, *, verbose: bool = False) -> str:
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


def _headline(report: Report) -> str:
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
