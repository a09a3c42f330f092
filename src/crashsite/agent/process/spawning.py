"""Successors as new interpreters, where no fork is safe."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
from collections.abc import Iterator

from .. import compat, connection, interpreter, protocol
from . import forking, keeper, pythonpath, signals


def _python() -> str:
    """A Windows virtual environment's python.exe only starts the real one, under another id."""
    return compat.base_executable() if os.name == "nt" else sys.executable


def _command(function: str, session: int) -> list[str]:
    return [
        _python(),
        *compat.interpreter_flags(),
        "-c",
        f"import _crashsite.process.spawning as s; s.{function}({session})",
    ]


def _environment() -> dict[str, str]:
    launcher = {"__PYVENV_LAUNCHER__": sys.executable} if _python() != sys.executable else {}
    return {**pythonpath.with_agent(os.environ), **launcher}


class Spawner:
    def __init__(self, session: int, command: list[str] | None = None) -> None:
        self._session = session
        self._command = command or _command("succeed", session)
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self) -> int:
        environment = {**_environment(), protocol.SUCCESSOR: str(self._session)}
        unblock = signals.unblock if os.name == "posix" else None
        child = subprocess.Popen(
            self._command, env=environment, close_fds=False, preexec_fn=unblock
        )
        self._children.append(child)
        return child.pid

    def ended(self) -> Iterator[tuple[int, int]]:
        for child in list(self._children):
            if child.poll() is not None:
                self._children.remove(child)
                yield child.pid, child.returncode


def keep_command() -> None:
    """Where no fork is possible, a keeper need not import pytest: it repeats its command line."""
    session = connection.ask(
        "begin",
        interpreter=interpreter.describe(),
        script=None,
        in_place=False,
        obstacle=forking.obstacle(),
        launch={},
    )
    if session is not None:
        keeper.keep(session, Spawner(session, [_python(), *sys.orig_argv[1:]]))


def start_standby(session: int) -> None:
    """Leave a keeper beside a script that must run the tests in its own process."""
    standby = subprocess.Popen(_command("stand_by", session), env=_environment(), close_fds=False)
    if os.name == "nt":
        connection.ask("standby", session=session, child=standby.pid)
        standby.returncode = 0  # Or it warns that the child still runs.
    else:
        standby.wait()


def stand_by(session: int) -> None:
    # Forked, so that a test finds no child that it did not start.
    if os.name != "nt" and (standby := os.fork()):
        connection.ask("standby", session=session, child=standby)
        os._exit(0)
    keeper.keep(session, Spawner(session), "standby")


def succeed(session: int) -> None:
    launch = connection.ask("launch", session=session)
    sys.argv[:], sys.path[:] = launch["argv"], launch["path"]
    if launch["script"]:
        import pytest

        sys.exit(pytest.main(launch["args"], launch["plugins"] or None))
    runpy.run_module("pytest", run_name="__main__")
