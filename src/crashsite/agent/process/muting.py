"""Replay must rebuild what hooks keep in memory, without repeating what they wrote."""

from __future__ import annotations

import builtins
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import connection
from . import forking


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


@contextmanager
def muted(*, forked: bool) -> Iterator[None]:
    """Drop writes to the console, and to each file that already holds a predecessor's.

    Those are the files that are appended to, and those that a fork shares. A file that this
    process began afresh is left alone: it needs the whole run.
    """
    saved: dict[int, int] = {}
    # A file of our own and not /dev/null, so that a descriptor that still points at it is known.
    sink = connection.create_own_file("sink", os.O_WRONLY)

    def mute(fd: int) -> None:
        if fd in saved:  # Closed since, and its number reused.
            os.close(saved.pop(fd))
        with suppress(OSError):
            saved[fd] = os.dup(fd)
            os.dup2(sink, fd, os.get_inheritable(fd))

    def open_muted(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        opened = real_open(file, mode, *args, **options)
        if mode.startswith("a") and "+" not in mode:
            mute(opened.fileno())
        return opened

    files = {
        fd
        for fd, _, flags, status in forking.open_files()
        if flags & os.O_WRONLY and stat.S_ISREG(status.st_mode)
        if forked or flags & os.O_APPEND or fd in forking.shared_outputs
    }
    forking.flush(files)
    for fd in {1, 2, *files}:
        mute(fd)
    real_open = builtins.open
    builtins.open = io.open = open_muted
    try:
        yield
    finally:
        builtins.open = io.open = real_open
        live = set()
        for fd in saved:
            with suppress(OSError):
                if _identity(fd) == _identity(sink):
                    live.add(fd)
        forking.flush(live - {1, 2})
        for fd, original in saved.items():
            if fd in live:
                os.dup2(original, fd, os.get_inheritable(fd))
            os.close(original)
        os.ftruncate(sink, 0)
        os.close(sink)
