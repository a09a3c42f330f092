"""Write to the user's terminal, or to whatever stands in for it."""

import os
import sys

import click


def show(text: str) -> None:
    """Styles reach only a terminal, and characters that it lacks are written as escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    click.echo(text, color=False if os.environ.get("NO_COLOR") else None)
