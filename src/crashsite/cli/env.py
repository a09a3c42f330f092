"""`crashsite env`."""

import click


@click.command("env")
@click.option("--python", metavar="PATH", help="An interpreter, or an environment's folder.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole record as JSON.")
def command(python: str | None, as_json: bool) -> None:
    """Record the active Python environment and its machine.

    Into a file or a pipe it writes the whole record, as --json does, so that `crashsite diff`
    can read it.

    \b
    Examples:
      crashsite env > good.json
      crashsite env --python /opt/venv/bin/python
    """
    import sys

    from crashsite import render
    from crashsite.environment.active import record_active
    from crashsite.redact import Redactor

    found = Redactor().record(record_active(python))
    if as_json or not sys.stdout.isatty():
        render.show(render.to_json({"schema": 1, "environment": found}))
    else:
        render.show(render.environment_summary(found))
