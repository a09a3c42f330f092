"""Write to the user's terminal, or to whatever stands in for it."""

import os
import sys

import click

from crashsite.errors import UserError


def show(text: str) -> None:
    """Styles reach only a terminal, and characters that it lacks are written as escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    echo(text)


def echo(text: str | bytes) -> None:
    try:
        click.echo(text, color=False if os.environ.get("NO_COLOR") else None)
    except BrokenPipeError:
        raise  # click ends quietly on it.
    except OSError as error:
        sys.stdout = None  # Or Python tries again as it exits.
        raise UserError(f"cannot write the output: {error.strerror}") from None
