"""Successors as new interpreters, where no fork is safe."""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Iterator

from . import keeper, link, protocol


def _command(function: str, session: int) -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [
        sys.executable,
        *flags,
        "-c",
        f"import _crashsite.spawning as s; s.{function}({session})",
    ]


def _environment() -> dict[str, str]:
    folder = os.path.join(link.settings["workspace"], "boot")
    path = os.environ.get("PYTHONPATH", "")
    if folder not in path:
        path = os.pathsep.join(filter(None, [folder, path]))
    return {**os.environ, "PYTHONPATH": path}


class Spawner:
    def __init__(self, session: int) -> None:
        self._session = session
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self) -> int:
        environment = {**_environment(), protocol.SUCCESSOR: str(self._session)}
        child = subprocess.Popen(
            _command("succeed", self._session), env=environment, close_fds=False
        )
        self._children.append(child)
        return child.pid

    def ended(self) -> Iterator[tuple[int, int]]:
        for child in list(self._children):
            if child.poll() is not None:
                self._children.remove(child)
                yield child.pid, child.returncode


def start_standby(session: int) -> None:
    """Leave a keeper beside a script that must run the tests in its own process."""
    subprocess.call(_command("stand_by", session), env=_environment(), close_fds=False)


def stand_by(session: int) -> None:
    standby = os.fork()
    if standby:
        link.ask("standby", session=session, child=standby)
        os._exit(0)
    keeper.keep(session, Spawner(session), "standby")


def succeed(session: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, keeper.RELAYED)
    launch = link.ask("launch", session=session)
    sys.argv[:], sys.path[:] = launch["argv"], launch["path"]
    if launch["script"]:
        import pytest

        sys.exit(pytest.main(launch["args"], launch["plugins"] or None))
    runpy.run_module("pytest", run_name="__main__")
