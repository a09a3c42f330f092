"""crashsite audit"""

import sys
from pathlib import Path

import click


@click.command("audit")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--cpu",
    metavar="MODEL",
    help="A model (haswell, zen3), a level (x86-64-v2), native, or a saved /proc/cpuinfo. "
    "By default, what the wheel's tag promises.",
)
@click.option(
    "--baseline",
    type=click.Path(exists=True, path_type=Path),
    help="A good build; report only what is new since.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("-v", "--verbose", is_flag=True, help="Show every finding.")
def command(
    path: Path, cpu: str | None, baseline: Path | None, as_json: bool, verbose: bool
) -> None:
    """Find instructions that a CPU lacks and that no CPU check guards.

    PATH is a wheel, a folder, or an ELF or PE file. Nothing in it is run or imported.
    The status is 1 if there is a finding.

    \b
    Examples:
      crashsite audit dist/ --cpu x86-64-v2
      crashsite audit new.whl --cpu haswell --baseline old.whl
    """
    from crashsite.audit import audit, describe
    from crashsite.binaries import parse_cpu
    from crashsite.render import show, to_json

    target = None if cpu is None else parse_cpu(cpu)
    try:
        report = audit(path, target, baseline, _progress)
    finally:
        _progress("")
    show(to_json(report) if as_json else describe(report, verbose=verbose))
    sys.exit(1 if report.findings else 0)


def _progress(name: str) -> None:
    from crashsite.render import printable

    if sys.stderr.isatty():
        text = f"reading {printable(name)[-60:]}" if name else ""
        click.echo(f"\r{text:68}\r", err=True, nl=False)
