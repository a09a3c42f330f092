"""The supervisor's end of the agent's connections."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crashsite.agent import protocol
from crashsite.capture import Loop

Message = dict[str, Any]
_SEND_SECONDS = 10


class Line:
    def __init__(self, loop: Loop, connection: socket.socket, server: "Server") -> None:
        self._loop, self._socket, self._server = loop, connection, server
        self._received = b""
        self._trusted = False
        self.on_close: Callable[[], None] = lambda: None
        connection.settimeout(_SEND_SECONDS)
        loop.watch(connection, self._read)

    def send(self, value: Any) -> None:
        with suppress(OSError):
            self._socket.sendall(protocol.pack(value))

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 20)
        except OSError:
            data = b""
        self._received += data
        token = self._server.token
        if not self._trusted and self._received.startswith(token):
            self._trusted, self._received = True, self._received[len(token) :]
        if not data or not (self._trusted or token.startswith(self._received)):
            self._loop.forget(self._socket)
            self._socket.close()
            self.on_close()
        elif self._trusted:
            pending = self._received
            for message, end in protocol.unpack(pending):
                self._received = pending[end:]
                self._server.handle(self, message)


class Server:
    def __init__(self, loop: Loop, path: str, handle: Callable[[Line, Message], None]) -> None:
        self.handle = handle
        self.token = os.urandom(16)
        """A loopback port is open to each user of the machine."""
        if hasattr(socket, "AF_UNIX"):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(path)
            os.chmod(path, 0o666)  # Its folder and the token decide who may speak.
        else:
            listener = socket.socket()
            listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        self.settings = {
            "family": int(listener.family),
            "address": listener.getsockname(),
            "token": self.token,
        }
        loop.watch(listener, lambda: Line(loop, listener.accept()[0], self))
