"""crashsite repro"""

from typing import Any

import click

from crashsite.cli.searches import COUNT, SETTINGS, common_options, masked, searching


@click.command("repro", context_settings=SETTINGS)
@click.option(
    "--runs", type=COUNT, metavar="N", help="Runs that measure the rate.  [default: 3 to 60]"
)
@click.option("--budget", type=COUNT, metavar="N", help="Runs in all.  [default: 500 more]")
@click.option(
    "--amplify/--no-amplify",
    default=None,
    help="Try debug allocators and the like.  [default: for rare crashes]",
)
@common_options
def command(
    runs: int | None, budget: int | None, amplify: bool | None, as_json: bool, **common: Any
) -> None:
    """Measure how often a command crashes, and find the fewest tests that do it.

    \b
    Examples:
      crashsite repro -- pytest tests
      crashsite repro --runs 200 -j 4 -- python train.py
    """
    from crashsite.experiments.repro.search import repro
    from crashsite.render import experiments, show, to_json

    with searching(common) as options:
        result = masked(repro(options, runs, budget, amplify))
    show(to_json(result) if as_json else experiments.reproduction(result))
