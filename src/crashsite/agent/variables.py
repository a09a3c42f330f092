"""Tell the supervisor of variables that a process sets, as from a .env file: they may be secret."""

from __future__ import annotations

import os

from . import connection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHORTEST = 8
_BUSY = ("PYTEST_CURRENT_TEST", b"PYTEST_CURRENT_TEST")


def follow() -> None:
    """`os.environ` sets each variable through `os.putenv`."""
    original, decode, told = os.putenv, os.fsdecode, set()

    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        if name not in _BUSY and len(text := decode(value)) >= _SHORTEST:
            variable = decode(name), text
            if variable not in told:
                told.add(variable)
                connection.ask("variables", variables=dict([variable]))

    putenv.__module__, putenv.__qualname__ = "os", "putenv"
    os.putenv = putenv
