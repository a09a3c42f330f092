"""`crashsite diff`."""

import click

from crashsite.errors import UserError


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("-v", "--verbose", is_flag=True, help="Show every difference in full.")
def command(a: str, b: str, as_json: bool, verbose: bool) -> None:
    """Compare two environments, with what bears on a crash first.

    A and B are each a record from `crashsite env`, a run's folder or log, the text of PyTorch's
    collect_env, pip freeze, conda list or /proc/cpuinfo, or a CMakeCache.txt. - is standard input.

    \b
    Examples:
      crashsite diff good.json bad.json
      pip freeze | crashsite diff good.json -
    """
    from crashsite import environment, render
    from crashsite.cli.inputs import run_file, source
    from crashsite.logs import read_environment
    from crashsite.redact import Redactor

    if a == b == "-":
        raise UserError("only one of A and B can be standard input")
    sides = [read_environment(*source(run_file(file))) for file in (a, b)]
    compared = Redactor().record(environment.compare(*sides))
    if as_json:
        render.show(render.to_json(compared))
    else:
        render.show(render.comparison(compared, (a, b), verbose=verbose))
