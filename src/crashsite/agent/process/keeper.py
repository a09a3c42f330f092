"""A process that runs no tests: it starts those that do, as the supervisor orders.

The keeper is the process that a shell, tox or make waits on, so it takes the signals meant
for pytest and ends with pytest's status. A snapshot is a second one, kept from just after
collection, whose copies need not import or collect again.
"""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn, Protocol

from .. import connection, host
from ..descriptors import AboveStandardStreams
from . import forking, signals

_POLL = 0.05


class Starter(Protocol):
    def start(self) -> int:
        """The new process's id; 0 in a forked copy."""

    def ended(self) -> Iterator[tuple[int, int]]:
        """Each process that has ended since the last call, with its status."""


def keep(
    session: int,
    starter: Starter,
    role: str = "keeper",
    prepare: Callable[[], bool] = lambda: True,
) -> None:
    """Serve until the session ends, then exit. Returns only in a forked successor.

    `prepare` runs before each start, and may refuse it.
    """
    held = signals.Held()
    status = 1
    try:
        with AboveStandardStreams():
            line = connection.Line()
        host.mark_inherited(line.socket.fileno())
        line.send("keep", session=session, role=role)
        while True:
            try:
                order = line.receive(_POLL) or {}
            except socket.timeout:
                order = {}
            if "exit" in order:
                status = order["exit"]
                break
            if "start" in order:
                if not prepare():
                    break
                pid = starter.start()
                if pid == 0:
                    line.socket.close()
                    held.release()
                    return
                line.send("started", session=session, child=pid)
            ended = list(starter.ended())
            # Signals first: one that is pending may be the reason for an end.
            for number, to_group in held.take():
                if role == "keeper":
                    line.send("signal", session=session, number=number, to_group=to_group)
            for pid, code in ended:
                line.send("ended", session=session, child=pid, status=code)
    except BaseException as error:
        # Unwinding would run the rest of the user's program a second time.
        connection.ask("note", text=f"crashsite's {role} process failed: {error!r}")
    _exit(status)


def _exit(status: int) -> NoReturn:
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status if status < 1 << 31 else status - (1 << 32))


def leave_snapshot(session: int, prepare: Callable[[], bool]) -> bool:
    """Keep a copy of this process if that is safe. True in each successor that it starts."""
    obstacle = forking.obstacle() or forking.native_threads()
    if obstacle:
        connection.ask("no_snapshot", session=session, obstacle=obstacle)
        return False
    starter = forking.Forker()
    try:
        go_between = forking.fork()
    except OSError:
        return False
    if go_between:
        os.waitpid(go_between, 0)
        return False
    # Forked twice, so that a test finds no child that it did not start.
    try:
        starter.close_files()
        snapshot = forking.fork()
    except BaseException:
        os._exit(1)
    if snapshot:
        connection.ask("snapshot", session=session, child=snapshot)
        os._exit(0)
    keep(session, starter, "snapshot", lambda: starter.reopen_files() and prepare())
    return True
