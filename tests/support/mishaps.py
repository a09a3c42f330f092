"""Seeded runs in which something goes wrong at a random moment, and what must hold after each."""

import json
import os
import random
import resource
import signal
import sqlite3
import time
from contextlib import closing, suppress

import psutil
from live import eventually

KINDS = ("tests killed", "worker killed", "crashsite killed", "race", "disk full", "pipe closed")
TESTS = 30

_SUITE = """
    import time, faults, pytest
    @pytest.mark.parametrize("i", range({count}))
    def test(i):
        print("output " * 200)
        if i == {crashing}: faults.{how}()
        time.sleep(0.002)
"""
_NOTE_PID = """
    with open("pids", "a") as f: f.write(f"{os.getpid()} ")
    def pytest_runtest_logstart():
        if os.environ.get("PYTEST_XDIST_WORKER") or not os.environ.get("WORKERS"):
            with open("pids", "a") as f: f.write(f"{os.getpid()} ")
"""


def _processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("MISHAP") == mark and process.status() != "zombie":
                found.append(process)
    return found


def _kill_latest(project, mark):
    pid = int((project.folder / "pids").read_text().split()[-1])
    for process in _processes(mark):
        if process.pid == pid:
            with suppress(psutil.Error):
                process.kill()


def check(project, seed):
    """Returns the kind of mishap."""
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    crashing = rng.randrange(TESTS)
    how = "race" if kind == "race" else "write_null"
    project.write("test_m.py", _SUITE.format(count=TESTS, crashing=crashing, how=how))
    project.add_to_conftest(_NOTE_PID)
    project.env["MISHAP"] = mark = f"{os.getpid()}-{seed}"
    project.options = rng.choice([[], [], ["--no-trace"]])
    arguments, settings = ["-q"], {}
    if kind == "worker killed":
        project.env["WORKERS"] = "1"
        arguments += ["-p", "xdist", "-n2", "--dist", rng.choice(["load", "loadfile", "worksteal"])]
    elif rng.random() < 0.25:
        project.write("pool.py", "import faults; faults.start_pool()")
        arguments += ["-p", "pool"]
    if kind == "disk full":
        size = int(2 ** rng.uniform(6, 21))
        settings["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        project.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would leave half a .pyc file.

    process = project.start(project.command(*arguments), **settings)
    if kind.endswith("killed") or kind == "pipe closed":
        project.wait_for("started.txt" if kind == "worker killed" else "pids")
        time.sleep(rng.uniform(0, 0.3))
        if kind == "crashsite killed":
            process.send_signal(signal.SIGKILL)
        elif kind == "pipe closed":
            for name in rng.choice([["stdout"], ["stderr"], ["stdout", "stderr"]]):
                getattr(process, name).close()
                setattr(process, name, None)
        else:
            _kill_latest(project, mark)
    result = project.finish(process)

    assert result.status != 0
    eventually(lambda: not _processes(mark), 20)
    assert "Traceback" not in result.stderr or kind in (
        "disk full",
        "pipe closed",
        "crashsite killed",
    )
    for store in project.folder.glob(".crashsite/*.db"):
        with closing(sqlite3.connect(store)) as database:
            assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    if kind == "disk full":
        for path in project.folder.glob(".crashsite/run/crashes.json"):
            json.loads(path.read_bytes())
        return kind
    started = result.started if (project.folder / "started.txt").exists() else []
    assert len(started) == len(set(started))
    recorded = {(c["test"] or "").partition("::")[2] for c in result.crashes}
    if f"test[{crashing}]" in started[:-1]:
        assert f"test[{crashing}]" in recorded
    if kind in ("tests killed", "worker killed", "race"):
        assert "crashsite itself" not in result.stderr
        outcomes = {name: x for name, x in result.outcomes.items() if name.startswith("test[")}
        if "test_m" not in result.outcomes:  # Unless its file died in collection.
            assert len(outcomes) == TESTS
        assert {name for name, x in outcomes.items() if x != "passed"} == recorded - {""}
    if kind == "race" and not project.options:
        assert result.crash["native_stack"][0]["function"] == "faults::write_null"
    return kind
