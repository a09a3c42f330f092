"""`crashsite groups`."""

import click

store_option = click.option(
    "--store", metavar="FILE", help="The history of jobs.  [default: .crashsite/store.db]"
)


@click.command("groups")
@store_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("-v", "--verbose", is_flag=True, help="Show every group and test.")
def command(store: str | None, as_json: bool, verbose: bool) -> None:
    """List the known crashes: how often, where, and since when.

    \b
    Example:
      crashsite sweep github:NVIDIA/cuda-python --since 7d
      crashsite groups
    """
    from crashsite import render
    from crashsite.config import load_knowledge
    from crashsite.store import open_store

    with open_store(store, load_knowledge()) as opened:
        found = opened.overview()
    render.show(
        render.to_json(found) if as_json else render.overview(found, store=store, verbose=verbose)
    )
