"""The command line: one thin module a command, each imported only when it is called."""

import importlib
from typing import Any

import click

from crashsite.errors import UserError

COMMANDS = ("run", "explain", "sweep", "groups", "show", "env", "diff", "audit")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            problem = str(error)
        except click.UsageError as error:
            problem = f"{error.format_message()} See '{(error.ctx or ctx).command_path} --help'."
        click.echo(f"crashsite: {problem}", err=True)
        raise click.exceptions.Exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="crashsite", prog_name="crashsite")
def _crashsite() -> None:
    """Find out why Python died."""


def main() -> None:
    _crashsite(prog_name="crashsite")
