"""The agent's line to the supervisor.

Each request has its own connection, so a test never meets a socket of ours. What we call is
bound at import, before a test can patch it.
"""

from __future__ import annotations

import os
from _socket import SOCK_STREAM, socket
from os import getpid
from os import open as os_open
from os.path import exists, join

from . import protocol
from .descriptors import AboveStandardStreams
from .protocol import TIMEOUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

settings: dict[str, Any] = {}
_FLAGS = os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)


def is_traced() -> bool:
    return exists(join(settings["workspace"], "traced"))


def own_file(what: str) -> str:
    return protocol.process_file(settings["workspace"], getpid(), what)


def create_own_file(what: str, flags: int) -> int:
    """Open one of this process's files, empty."""
    return open_file(own_file(what), flags | os.O_TRUNC)


def open_file(path: str, flags: int) -> int:
    """Open a file of the workspace, which is made if need be."""
    with AboveStandardStreams():
        return os_open(path, flags | _FLAGS, 0o600)


def session_file(session: int, what: str) -> str:
    return protocol.session_file(settings["workspace"], session, what)


class Line:
    """One connection. Its methods raise OSError once the supervisor is gone."""

    def __init__(self) -> None:
        self.socket = socket(settings["family"], SOCK_STREAM)
        self._received = b""
        try:
            self.socket.settimeout(TIMEOUT)
            self.socket.connect(settings["address"])
            self.socket.sendall(settings["token"])
        except OSError:
            self.socket.close()
            raise

    def send(self, kind: str, **fields: Any) -> None:
        self.socket.settimeout(TIMEOUT)
        message = {"version": protocol.VERSION, "kind": kind, "pid": getpid(), **fields}
        self.socket.sendall(protocol.pack(message))

    def receive(self, timeout: float | None) -> Any:
        self.socket.settimeout(timeout)
        while True:
            for message, end in protocol.unpack(self._received):
                self._received = self._received[end:]
                return message
            data = self.socket.recv(1 << 16)
            if not data:
                raise ConnectionResetError("the supervisor is gone")
            self._received += data


def ask(kind: str, timeout: float | None = TIMEOUT, **fields: Any) -> Any:
    """The supervisor's answer, or None if there is none. The run never depends on one."""
    try:
        line = Line()
        try:
            line.send(kind, **fields)
            return line.receive(timeout)
        finally:
            line.socket.close()
    except OSError:
        return None


def file_time() -> float:
    """Now, by the clock of file times, which runs a little behind the system's."""
    fd = create_own_file("sink", os.O_WRONLY)
    try:
        os.write(fd, b"-")
        return os.fstat(fd).st_mtime
    finally:
        os.close(fd)
