"""Start the command so that it ends with us, shows no dialog, and finds the agent."""

import ctypes
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from crashsite.capture.windows.api import kernel32
from crashsite.capture.windows.debuggee import Debuggee

_KILL_ON_CLOSE, _BREAKAWAY_OK, _EXTENDED_LIMITS = 0x2000, 0x800, 9
_NO_DIALOGS = 0x8003
_COMMIT_AND_RESERVE, _EXECUTE_READWRITE = 0x3000, 0x40


class JobObject:
    """Ends the processes when we exit. We are in it too, so that no child can start outside it."""

    def __init__(self) -> None:
        self._handle = kernel32.CreateJobObjectW(None, None)
        self._limit(_KILL_ON_CLOSE | _BREAKAWAY_OK)
        kernel32.AssignProcessToJobObject(self._handle, kernel32.GetCurrentProcess())
        kernel32.SetErrorMode(_NO_DIALOGS)

    def keep_processes_on_close(self) -> None:
        self._limit(_BREAKAWAY_OK)

    def _limit(self, flags: int) -> None:
        limits = ctypes.create_string_buffer(struct.pack("16xI", flags), 144)
        kernel32.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, len(limits))


def command_line(command: Sequence[str]) -> str:
    program = shutil.which(command[0]) or command[0]
    if not program.lower().endswith((".bat", ".cmd")):
        return subprocess.list2cmdline([program, *command[1:]])
    if not os.path.isfile(program):
        raise FileNotFoundError(program)
    if any("\n" in word or "\r" in word for word in command):
        raise OSError(0, "a batch file cannot be given a line break")
    words = " ".join(_for_cmd(word) for word in (os.path.abspath(program), *command[1:]))
    shell = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    return f'"{shell}" /e:ON /v:OFF /d /s /c "{words}"'


def _for_cmd(word: str) -> str:
    """cmd.exe acts on & | < > ^ outside quotes, and on %NAME% inside them too."""
    if re.fullmatch(r"[\w./\\:+@-]+", word):
        return word
    word = re.sub(r'(\\*)("|$)', r"\1\1\2\2", word)
    if word.count("%") > 1:
        word = word.replace("%", "%%cd:~,%")  # An empty expansion, which breaks up the name.
    return f'"{word}"'


def put_on_pythonpath(process: Debuggee, tid: int, folder: str) -> None:
    """`set PYTHONPATH=src` drops the agent. At the loader's breakpoint, call Windows to add it."""
    import psutil

    old = ""
    with suppress(psutil.Error, OSError):
        old = psutil.Process(process.pid).environ().get("PYTHONPATH", "")
    function = process.find_export("kernelbase.dll", "SetEnvironmentVariableW")
    if old.split(";")[0] == folder or function is None:
        return
    name = "PYTHONPATH\0".encode("utf-16-le")
    value = (";".join(filter(None, [folder, old])) + "\0").encode("utf-16-le", "surrogatepass")
    size = 2 + len(name) + len(value)
    page = kernel32.VirtualAllocEx(
        process.handle, None, size, _COMMIT_AND_RESERVE, _EXECUTE_READWRITE
    )
    if not page:
        return
    process.write(page + 2, name + value)
    before = process.registers(tid)
    call = before | {"rcx": page + 2, "rdx": page + 2 + len(name), "pc": function}
    call["sp"] = (before["sp"] - 256 & ~15) - 8
    process.write(call["sp"], struct.pack("Q", page))
    process.set_breakpoint(page, lambda *_: process.set_registers(tid, before))
    process.set_registers(tid, call)
