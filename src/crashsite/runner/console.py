"""The end of the command's standard error, where last words go when pytest is not capturing.

A file is read back and a pipe is relayed. A terminal is left alone.
"""

import os
import select
import stat
import sys
import threading
from contextlib import suppress

_TAIL = 1 << 16
_CHUNK = 1 << 20


class Console:
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}
        """What the command gets in place of our standard output and error."""
        self.merged = False
        """Whether standard output goes to the same place."""
        self._tail = b""
        self._offset: int | None = None
        self._mark = b"\0" + os.urandom(12).hex().encode()
        self._reached = threading.Event()
        self._relay: threading.Thread | None = None
        try:
            status = os.fstat(2)
            self.merged = _is_merged()
        except OSError:
            return
        is_file = stat.S_ISREG(status.st_mode)
        if is_file and os.name == "posix":  # Windows cannot read it back.
            self._offset = status.st_size
        elif is_file or stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            self._source, self._sink = os.pipe()
            self.streams = dict.fromkeys((1, 2) if self.merged else (2,), self._sink)

    def start(self) -> None:
        if self.streams:
            self._relay = threading.Thread(target=self._copy, daemon=True)
            self._relay.start()

    def _copy(self) -> None:
        # If the reader has gone, the command finds its own pipe broken, as it would without us.
        with suppress(OSError), open(self._source, "rb", buffering=0) as source:
            while chunk := source.read(_CHUNK):
                data = chunk.replace(self._mark, b"")
                self._tail = (self._tail + data)[-_TAIL:]
                _write(data)
                if len(data) < len(chunk):
                    self._reached.set()
        self._reached.set()

    def _catch_up(self) -> None:
        self._reached.clear()
        with suppress(OSError):
            os.write(self._sink, self._mark)
            self._reached.wait()

    def take(self) -> str:
        """What was written since the last call."""
        if self._relay:
            self._catch_up()
        elif self._offset is not None:
            with suppress(OSError), open("/dev/fd/2", "rb") as file:
                start, self._offset = self._offset, os.fstat(2).st_size
                self._tail = os.pread(file.fileno(), _TAIL, max(start, self._offset - _TAIL))
        tail, self._tail = self._tail, b""
        return tail.decode(errors="replace")

    def close(self) -> None:
        if not self._relay:
            return
        self._catch_up()
        os.close(self._sink)
        self._relay.join(0.25)
        if self._relay.is_alive() and os.name == "posix":
            import subprocess

            # A daemon still writes there, and must not find the pipe broken.
            with suppress(OSError):
                subprocess.Popen(["cat"], stdin=self._source, stdout=2)


def _is_merged() -> bool:
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        handles = (ctypes.c_void_p(msvcrt.get_osfhandle(fd)) for fd in (1, 2))
        return bool(ctypes.WinDLL("kernelbase").CompareObjectHandles(*handles))
    return os.path.sameopenfile(1, 2)


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:
            select.select([], [2], [])
