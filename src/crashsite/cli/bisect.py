"""crashsite bisect"""

from typing import Any

import click

from crashsite.cli.searches import COUNT, SETTINGS, common_options, masked, rate_option, searching
from crashsite.errors import UserError


@click.command("bisect", context_settings=SETTINGS)
@click.option("--good", required=True, metavar="REV", help="A revision or version without it.")
@click.option("--bad", required=True, metavar="REV", help="A later one that crashes.")
@click.option(
    "--repo",
    type=click.Path(exists=True, file_okay=False),
    help="Search this checkout, such as a dependency's.",
)
@click.option("--build", metavar="LINE", help="A shell line that builds each commit.")
@click.option("--package", metavar="NAME", help="Search this package's versions, not commits.")
@click.option("--index", multiple=True, metavar="URL", help="An index besides your own.")
@click.option("--find-links", multiple=True, metavar="DIR", help="A folder or page of wheels.")
@rate_option
@click.option("--runs", type=COUNT, metavar="N", help="The most runs to make.  [default: 1000]")
@click.option("--restart", is_flag=True, help="Forget the runs of an unfinished search.")
@common_options
def command(
    good: str,
    bad: str,
    repo: str | None,
    build: str | None,
    package: str | None,
    index: tuple[str, ...],
    find_links: tuple[str, ...],
    rate: float | None,
    runs: int | None,
    restart: bool,
    as_json: bool,
    **common: Any,
) -> None:
    """Find the commit or release at which a crash begins, even a flaky one.

    Your checkout and environment stay as they are. Status 125 skips a candidate.

    \b
    Examples:
      crashsite bisect --good v1.2 --bad HEAD --build make -- pytest tests/test_io.py
      crashsite bisect --package rapidfuzz --good 2.6.0 --bad 2.11.0 -- pytest
    """
    from crashsite.experiments.bisect.candidates import BisectRange
    from crashsite.experiments.bisect.search import bisect
    from crashsite.render import experiments, printable, show, to_json

    if package and (repo or build):
        raise UserError("--repo and --build are for commits, and --package is for releases")
    if (index or find_links) and not package:
        raise UserError("--index and --find-links need --package")
    span = BisectRange(good, bad, repo, build, package, index, find_links)
    with searching(common, "The same command goes on from here.") as options:
        result = masked(bisect(options, span, rate, runs, restart=restart))
    if as_json:
        show(to_json(result))
    if result.problem:
        raise UserError(printable(result.problem))
    if not as_json:
        show(experiments.bisection(result))
