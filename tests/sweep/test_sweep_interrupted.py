"""Real processes: cut off, side by side, and on a cluster."""

import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from ci_logs import SEGFAULT, ask, call, coverage, crashes, log
from ci_server import Job
from live import eventually

from crashsite.store import open_store

SWEEP = [sys.executable, "-m", "crashsite", "sweep", "github:o/r"]


def fill(ci, runs=10):
    for number in range(runs):
        ci.add([Job(f"test ({n})", log(SEGFAULT if n == number % 2 else None)) for n in range(4)])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_finished_work_survives(ci, here, how):
    fill(ci)
    held, release = [f"/{job.id}/" for job in ci.runs[1].jobs], threading.Event()
    ci.before = lambda path: any(job in path for job in held) and release.wait(60)

    def scanned():
        with open_store() as store:
            return store.coverage().scanned

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(SWEEP, stderr=subprocess.PIPE, preexec_fn=interruptible) as process:
        eventually(lambda: len(ci.downloads) == 36 and scanned() == 36)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=20)[1]
    assert process.returncode in (130, -signal.SIGKILL)
    release.set()
    assert coverage(ask("groups")) == (36, {"not read yet": 4})
    found = ask("sweep", "github:o/r")
    assert (coverage(found), crashes(found), len(ci.downloads)) == ((40, {}), 10, 40)


def test_a_full_disk_loses_no_finished_work(ci):
    fill(ci, 2)
    ask("sweep", "github:o/r")
    for number in range(20):
        ci.add([Job(f"test {number} {'x' * 20000}", log())])

    def small():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    done = subprocess.run(SWEEP, capture_output=True, text=True, preexec_fn=small)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert coverage(ask("groups"))[0] >= 8
    assert coverage(ask("sweep", "github:o/r")) == (28, {})


def test_sweeps_side_by_side_count_each_job_once(ci):
    fill(ci)
    processes = [subprocess.Popen(SWEEP, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    found = ask("groups")
    assert (coverage(found), crashes(found)) == ((40, {}), 10)


def test_a_cluster_that_loses_a_worker_gives_the_local_result(ci, here):
    fill(ci)
    local = ask("sweep", "github:o/r", "--store=local.db")
    with ExitStack() as stack:

        def start(program, *options):
            words = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host=127.0.0.1"]
            words += [
                "--no-dashboard",
                "--dashboard-address=127.0.0.1:0",
                "--scheduler-file=s.json",
            ]
            process = subprocess.Popen([*words, *options], stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port=0")
        options = ["--no-nanny", "--nthreads=2", f"--local-directory={here}"]
        victim, _ = start("worker", *options), start("worker", *options)
        # Only both workers together have four calls under way, so the victim dies at work.
        together = threading.Barrier(4, victim.kill, timeout=40)

        def hold(path):
            if "/jobs" in path and victim.poll() is None and not together.broken:
                together.wait()
                victim.wait()

        ci.before = hold
        eventually(lambda: (here / "s.json").exists() and (here / "s.json").read_text()[-1:] == "}")
        address = json.loads((here / "s.json").read_text())["address"]
        from distributed import Client

        with Client(address) as client:
            client.wait_for_workers(2, timeout=60)
        remote = ask("sweep", "github:o/r", "--scheduler", address)
        assert victim.poll() == -signal.SIGKILL
    del local["sweep"], remote["sweep"]
    assert remote == local
    assert crashes(remote) == 10


def test_a_scheduler_that_does_not_answer(ci, monkeypatch):
    monkeypatch.setattr("crashsite.executors._PATIENCE", 0.2)
    address = ci.blobs.replace("http", "tcp")
    assert "no Dask scheduler" in call("sweep", "github:o/r", "--scheduler", address, status=2)
