"""crashsite verify"""

import sys
from typing import Any

import click

from crashsite.cli.searches import COUNT, SETTINGS, common_options, masked, rate_option, searching


@click.command("verify", context_settings=SETTINGS)
@rate_option
@click.option(
    "--runs",
    type=COUNT,
    metavar="N",
    help="The most runs to make.  [default: 10000, or 29 where no rate is known]",
)
@click.option("--build", metavar="COMMAND", help="A shell line that builds the fix first.")
@common_options
def command(
    rate: float | None, runs: int | None, build: str | None, as_json: bool, **common: Any
) -> None:
    """Run until a crash that is still there would have shown.

    The status is 0 if it is fixed, 1 if it is not, and 2 if the runs prove nothing.

    \b
    Examples:
      crashsite verify --rate 20% -- pytest tests/test_linker.py
      crashsite verify --match 3fa4c1d09e --build make -- pytest tests
    """
    from crashsite.experiments.verify.check import verify
    from crashsite.render import experiments, printable, show, to_json

    with searching(common) as options:
        result = masked(verify(options, rate, runs, build))
    show(to_json(result) if as_json else experiments.verification(result))
    if as_json and result.fixed is None:
        click.echo(f"crashsite: inconclusive: {printable(result.reason)}", err=True)
    sys.exit({True: 0, False: 1, None: 2}[result.fixed])
