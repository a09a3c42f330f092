"""The private folder through which the agent reaches the command's Pythons, and they reach us."""

import os
import re
import shutil
import signal
import tempfile
from contextlib import suppress
from typing import Any

from crashsite import agent
from crashsite.agent import position, protocol

_PREFIX = "crashsite-"
_LONGEST_FOLDER = 70
"""The path of a Unix socket holds about 100 bytes."""
_TAIL = 1 << 18
_BANNERS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}


class Workspace:
    def __init__(self) -> None:
        too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
        self.path = os.path.realpath(tempfile.mkdtemp("", _PREFIX, "/tmp" if too_long else None))
        self.boot = os.path.join(self.path, "boot")
        os.mkdir(self.boot)

    def install_agent(self, settings: dict[str, Any]) -> None:
        folder = os.path.dirname(agent.__file__)
        target = os.path.join(self.boot, "sitecustomize.py")
        shutil.copyfile(os.path.join(folder, "_sitecustomize.py"), target)
        with open(target, "a", encoding="ascii") as file:
            file.write(f"load({folder!a}, {dict(settings, workspace=self.path)!a})\n")

    def environment(self) -> dict[str, str]:
        """Ours, with this run's agent in place of that of a run around it."""
        environ = {name: x for name, x in os.environ.items() if name not in protocol.VARIABLES}
        entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
        entries = [entry for entry in entries if not re.search(rf"{_PREFIX}\w+.boot$", entry)]
        return environ | {"PYTHONPATH": os.pathsep.join([self.boot, *entries])}

    def mark_traced(self) -> None:
        os.mkdir(os.path.join(self.path, "traced"))

    def position(self, pid: int) -> position.Position | None:
        return position.read(protocol.process_file(self.path, pid, "position"))

    def text(self, pid: int, what: str) -> str:
        """The end of one of a process's files."""
        with suppress(OSError), open(protocol.process_file(self.path, pid, what), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            return file.read().decode(errors="replace")
        return ""

    def dumped_signal(self, pid: int) -> signal.Signals | None:
        """What faulthandler says that the process died of."""
        # A program that enables it again sends the dump to standard error.
        dump = self.text(pid, "dump") or (self.captured(pid, 2) if os.name == "nt" else "")
        _, fatal, banner = dump.rpartition("Fatal Python error: ")
        names = (name for text, name in _BANNERS.items() if fatal and banner.startswith(text))
        return getattr(signal, next(names, ""), None)

    def captured(self, pid: int, fd: int) -> str:
        names = (protocol.capture_name(fd, fixture=fixture) for fixture in (False, True))
        return "".join(self.text(pid, name) for name in names)

    def journal_size(self, session: int) -> int:
        path = protocol.session_file(self.path, session, "journal")
        with suppress(OSError), open(path, "rb") as file:
            return int.from_bytes(file.read(protocol.JOURNAL_LENGTH.size), "little")
        return 0

    def clear(self, pid: int) -> None:
        """Process ids are used again."""
        for what in ("position", "dump", "fd1", "fd2", "capfd1", "capfd2", "sink"):
            with suppress(OSError):
                os.unlink(protocol.process_file(self.path, pid, what))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
