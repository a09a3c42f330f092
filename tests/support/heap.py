"""Projects whose tests call the misuses of the heap in `heapbugs.cpp`."""

import shutil
import subprocess
from pathlib import Path

from live import FLAGS, built
from windows_project import WindowsProject

SOURCE = Path(__file__).with_name("heapbugs.cpp")


def add_heap_tests(project, tests):
    """`tests` holds the body of each test, by its name."""
    if isinstance(project, WindowsProject):
        shutil.copy(project.extension(SOURCE), project.folder)
        runtime = "'ucrtbase'"
    else:
        ask = "import sysconfig; print(sysconfig.get_path('include'))"
        include = subprocess.check_output([project.python, "-c", ask], text=True).strip()
        command = ["g++", *FLAGS, "-g", "-fPIC", "-pthread", f"-I{include}", str(SOURCE), "-o"]
        shutil.copy(built("heapbugs.so", SOURCE, command), project.folder)
        runtime = None
    lines = [f"def test_{name}():\n    {body}" for name, body in tests.items()]
    libc = f"free = ctypes.CDLL({runtime}).free; free.argtypes = [ctypes.c_void_p]"
    project.write("test_h.py", "\n".join(["import ctypes", "from heapbugs import *", libc, *lines]))
    return project
