"""The output folder, which several runs may use at the same time.

`crashes.json` holds the run that wrote last. So that no run erases another's findings, each also
writes a file of its own, and removes it at its end if no other run has used the folder meanwhile.
This needs no lock, and so works on any file system.
"""

import os
import socket
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from crashsite.agent.copying import copy_file
from crashsite.capture import is_running
from crashsite.errors import UserError
from crashsite.home import FINDINGS, OWN_FINDINGS, home, own_findings

_NOTHING_YET = b'{"schema":1,"crashes":[],"exit_status":null}'
_UNFINISHED = b'"exit_status":null'
_LONGEST_RUN = 24 * 3600
"""Seconds after its last write at which an unfinished run of another machine counts as dead."""


_WHAT = {
    "undeleted": "{actor} deleted {files} without knowing the whole run; crashsite put {it} back.",
    "restored": (
        "{actor} replaced {files} by less without knowing the whole run; crashsite put {it} "
        "back. What it wrote instead is in {folder}."
    ),
    "replaced": "{actor} wrote over {files} after the crash. What was there before is in {folder}.",
}


class Notes(list[str]):
    """What the user must know besides the crashes, each once."""

    def add(self, text: str) -> None:
        if text not in self:
            self.append(text)

    def add_own_fault(self, error: Exception) -> None:
        import traceback

        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename.rpartition('crashsite')[2][1:]}:{frame.lineno}"
        self.add(f"A fault in crashsite itself may have cost detail: {error!r} at {place}.")


class Output:
    def __init__(self, out: str | None) -> None:
        """Fail before the run, not after it, and leave no earlier run's crashes to be misread."""
        self._host = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
        self._name = f"crashes-{time.time_ns() // 1_000_000}-{os.getpid()}-{self._host}.json"
        try:
            self.folder = os.path.abspath(out or os.path.join(home(), "run"))
            self.write(_NOTHING_YET)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            problem = f"cannot write to {out or '.crashsite'}: {reason}"
            raise UserError(f"{problem}. Choose another folder with --out.") from None
        with suppress(OSError):
            self._remove_earlier_runs()

    def write(self, data: bytes) -> None:
        os.makedirs(self.folder, exist_ok=True)  # A test may have cleaned the tree.
        partial = os.path.join(self.folder, f"{self._name}.partial")
        try:
            for name in (self._name, FINDINGS):
                with open(partial, "wb") as file:
                    file.write(data + b"\n")
                os.replace(partial, os.path.join(self.folder, name))
        finally:
            if os.path.exists(partial):
                os.unlink(partial)

    def keep_files(self, losses: Iterable[tuple[str, str, str, str | None]]) -> Iterator[str]:
        """Move the versions that are not in place to the output folder, and yield the notes.

        Each loss is the plugin, the file, what was done about it, and that other version.
        """
        folder, grouped = "", dict[tuple[str, str], list[str]]()
        for actor, path, what, other in losses:
            grouped.setdefault((actor, what), []).append(_shown(path))
            if other:
                folder = folder or tempfile.mkdtemp(prefix="files-", dir=self.folder)
                inside = os.path.splitdrive(_shown(path))[1].lstrip("/\\")
                os.makedirs(os.path.dirname(os.path.join(folder, inside)), exist_ok=True)
                copy_file(other, os.path.join(folder, inside), follow_symlinks=False)
        for (actor, what), (first, *more) in grouped.items():
            files = f"{first} and {len(more)} more" if more else first
            fields = {"files": files, "it": "them" if more else "it", "folder": _shown(folder)}
            text = _WHAT[what].format(actor=actor, **fields)
            yield (
                text.replace("the fixture", "The fixture", 1) if actor.startswith("the ") else text
            )

    def is_shared(self) -> bool:
        """Whether another run has used the folder since this one began."""
        return any(os.path.basename(path) != self._name for path in own_findings(self.folder))

    def close(self) -> None:
        if not self.is_shared():
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, self._name))

    def _remove_earlier_runs(self) -> None:
        """Remove the files of runs that had ended before any of the running ones began."""
        starts, ended = [], []
        for path in own_findings(self.folder):
            name = OWN_FINDINGS.fullmatch(os.path.basename(path))
            assert name
            with suppress(FileNotFoundError):
                if name[0] == self._name or self._is_running(path, int(name["pid"]), name["host"]):
                    starts.append(int(name["start"]) / 1000)
                else:
                    ended.append((path, os.path.getmtime(path)))
        for path, end in ended:
            if len(starts) < 2 or end < min(starts):
                with suppress(FileNotFoundError):
                    os.unlink(path)

    def _is_running(self, path: str, pid: int, host: str) -> bool:
        with open(path, "rb") as file:
            if _UNFINISHED not in file.read():
                return False
        if host == self._host:
            return pid != os.getpid() and is_running(pid)
        return time.time() - os.path.getmtime(path) < _LONGEST_RUN


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
