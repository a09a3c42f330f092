"""`crashsite diff`."""

import os
import sys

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
    from crashsite.logs import read_environment
    from crashsite.redact import Redactor

    if a == b == "-":
        raise UserError("only one of A and B can be standard input")
    sides = []
    for file in (a, b):
        path = os.path.join(file, "crashes.json") if os.path.isdir(file) else file
        source, name = (sys.stdin.buffer, "standard input") if file == "-" else (path, path)
        sides.append(read_environment(source, name))
    compared = Redactor().record(environment.compare(*sides))
    if as_json:
        render.show(render.to_json(compared))
    else:
        render.show(render.comparison(compared, (a, b), verbose=verbose))
