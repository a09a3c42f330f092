"""Keep our own files off the numbers of the standard streams, where those are closed."""

from __future__ import annotations

import os
from os import close, devnull
from os import open as os_open


def fill_standard_streams() -> list[int]:
    """Open the null device in place of each closed one. A program that is started inherits none."""
    filled = []
    try:
        while (fd := os_open(devnull, os.O_RDWR)) <= 2:
            filled.append(fd)
        close(fd)
    except OSError:
        pass
    return filled


class AboveStandardStreams:
    """A context in which no new descriptor can be mistaken for a standard stream."""

    def __enter__(self) -> None:
        self._filled = fill_standard_streams()

    def __exit__(self, *error: object) -> None:
        for fd in self._filled:
            close(fd)
