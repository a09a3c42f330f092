"""What /proc says of a process."""

import os
import stat
import struct
from contextlib import suppress
from typing import NamedTuple

_TAIL = 1 << 16
_SHORT_STRING = 256


class Region(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str


def read(pid: int | str, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""


def number(text: bytes, label: bytes) -> int:
    """The number after a label at the start of a line, or 0."""
    return int((text.partition(b"\n" + label)[2].split(None, 1) or [b"0"])[0])


def is_running(pid: int) -> bool:
    return read(pid, "stat").rpartition(b") ")[2][:1] not in (b"", b"Z", b"X")


def regions(pid: int) -> list[Region]:
    found = []
    for line in read(pid, "maps").splitlines():
        span, permissions, _, _, _, *path = os.fsdecode(line).split(None, 5)
        start, end = (int(edge, 16) for edge in span.split("-"))
        found.append(Region(start, end, permissions, "".join(path)))
    return found


def region_at(mapped: list[Region], address: int) -> Region | None:
    return next((region for region in mapped if region.start <= address < region.end), None)


def stderr_tail(pid: int, console: os.stat_result | None) -> str | None:
    """None if it is the console. Only a file can be read back."""
    path = f"/proc/{pid}/fd/2"
    with suppress(OSError):
        status = os.stat(path)
        if console and os.path.samestat(status, console):
            return None
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                file.seek(max(0, status.st_size - _TAIL))
                return file.read(_TAIL).decode(errors="replace")
    return ""


class Memory:
    """Opened by the tracer, so that its helpers can read where Yama would refuse them."""

    def __init__(self, pid: int) -> None:
        self._fd = os.open(f"/proc/{pid}/mem", os.O_RDWR)

    def close(self) -> None:
        os.close(self._fd)

    def read(self, address: int, size: int) -> bytes:
        """As much as is mapped."""
        try:
            return os.pread(self._fd, size, address)
        except (OSError, OverflowError):
            return b""

    def word(self, address: int) -> int | None:
        data = self.read(address, 8)
        return struct.unpack("Q", data)[0] if len(data) == 8 else None

    def string(self, address: int, limit: int = 1 << 17) -> bytes:
        text, end, _ = self.read(address, min(limit, _SHORT_STRING)).partition(b"\0")
        return text if end else self.read(address, limit).partition(b"\0")[0]

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._fd, data, address)
