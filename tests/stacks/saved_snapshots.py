"""Save and load the Windows snapshots in `saved/`, which hold only the memory that is read.

To make them again, on Linux with Wine: python tests/stacks/saved_snapshots.py
"""

import base64
import json
import re
import sys
import tempfile
import zlib
from pathlib import Path

from crashsite.stacks import evidence
from crashsite.stacks.snapshot import Fault, Memory, Module, Snapshot, Thread, module_identity

SAVED = Path(__file__).with_name("saved")
PAGE = 4096
CRASHES = {"3.12": "msvc_throw", "3.14t": "destructor"}
"""For each Windows Python, the function of `faults.cpp` that ends it."""
PROGRAM = """\
import _thread, faults
def größe():
    started.release()
    parked.acquire()
def 试(crash):
    crash()
started, parked = _thread.allocate_lock(), _thread.allocate_lock()
started.acquire(), parked.acquire()
_thread.start_new_thread(größe, ())
started.acquire()
__import__("time").sleep(0.5)
试(getattr(faults, name))
"""


class SavedMemory(Memory):
    """Pages by their address. What is read from `source` is copied into them."""

    def __init__(self, pages, source=None):
        self.pages, self.source = pages, source

    def read(self, address, size):
        data = self.source.read(address, size) if self.source else b""
        for at, byte in enumerate(data, address):
            self.pages.setdefault(at - at % PAGE, bytearray(PAGE))[at % PAGE] = byte
        found = b""
        while len(found) < size and (at := address + len(found)) - at % PAGE in self.pages:
            found += self.pages[at - at % PAGE][at % PAGE :]
        return found[:size]


def load(version):
    saved = json.loads((SAVED / f"windows-{version}.json").read_bytes())
    pages = {int(at, 16): zlib.decompress(base64.b64decode(x)) for at, x in saved["pages"].items()}
    threads = [Thread(*thread) for thread in saved["threads"]]
    return Snapshot(
        system="windows",
        architecture="x86_64",
        pid=0,
        threads=threads,
        main_thread_id=threads[0].id,
        modules=[Module(*module) for module in saved["modules"]],
        memory=SavedMemory(pages),
        thread=threads[0],
        ended_itself=True,
        fault=Fault(*saved["fault"]),
    )


def read_all(snapshot):
    """Run each reader that the tests use."""
    fault, memory = snapshot.fault, snapshot.memory
    thrown = evidence.cxx_exceptions.in_flight(memory, fault.registers["sp"])
    return (
        evidence.python_stacks(snapshot),
        [evidence.cxx_exceptions.describe(memory, x) for x in (fault, thrown) if x],
        [module_identity(memory, module.base) for module in snapshot.modules],
    )


def save(snapshot, target):
    def few(registers):
        return {name: registers[name] for name in ("pc", "sp")}

    modules = [m._replace(path=f"C:\\app\\{m.name}") for m in snapshot.modules]
    modules = [m for m in modules if m.name.startswith(("python3", "faults"))]
    fault = evidence.original_fault(snapshot)
    fault = fault._replace(registers=few(fault.registers))
    memory = SavedMemory({}, snapshot.memory)
    snapshot = snapshot._replace(memory=memory, modules=modules, fault=fault)
    expected, memory.source = read_all(snapshot), None
    # Text that no reader needs is wiped, because it may hold paths and variables.
    for page in memory.pages.values():
        for text in re.finditer(rb"[ -~]{4,}|(?:[ -~]\0){4,}", bytes(page)):
            page[text.start() : text.end()] = bytes(len(text[0]))
            if read_all(snapshot) != expected:
                page[text.start() : text.end()] = text[0]
    pages = {hex(at): zlib.compress(x, 9) for at, x in sorted(memory.pages.items())}
    saved = {
        "threads": [(t.id, t.name, few(t.registers)) for t in snapshot.threads],
        "modules": modules,
        "fault": fault,
        "pages": {at: base64.b64encode(data).decode() for at, data in pages.items()},
    }
    Path(target).write_bytes(json.dumps(saved, indent=1).encode() + b"\n")


def run_crashsite_and_save(target):
    """This part runs in the Windows Python."""
    from crashsite.cli import main

    read_evidence = evidence.read_evidence
    evidence.read_evidence = lambda snapshot: save(snapshot, target) or read_evidence(snapshot)
    main()


def record(version):
    sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))
    from windows_project import WindowsProject, start_wine, windows_path

    start_wine()
    target = SAVED.resolve() / f"windows-{version}.json"
    target.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        project = WindowsProject(Path(folder), version)
        script = Path(__file__).resolve()
        project.crashsite = [project.python, windows_path(script), windows_path(target)]
        code = f"compile({PROGRAM!a}, 'C:/app/main.py', 'exec')"
        project.write("start.py", f"exec({code}, {{'name': {CRASHES[version]!r}}})")
        project.run([project.python, "-c", "exec(open('start.py').read())"])
    assert target.exists()


if __name__ == "__main__":
    if sys.platform == "win32":
        run_crashsite_and_save(sys.argv.pop(1))
    else:
        for version in CRASHES:
            record(version)
