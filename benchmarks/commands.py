"""Time each command on a small input, a usual one and ten times that, with its peak memory.

Usage: python benchmarks/commands.py [COMMAND...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy
import psutil
from bisect_search import commits
from explain import ordinary_output, real_crash, write
from run import ENVIRON, PYTEST, trivial
from sweep import history

from crashsite.store import open_store

ordinary_output = cache(ordinary_output)
POLLUTED = "import os\ndef test_a(): os.environ['X'] = '1'\n"
VICTIM = "import os\ndef test_z():\n    if 'X' in os.environ: os.abort()\n"


def tests(folder, count):
    trivial(folder, count)
    (folder / "test_0a.py").write_text(POLLUTED)
    (folder / "test_z.py").write_text(VICTIM)
    return ["--", *PYTEST]


def log(folder, megabytes):
    text = ordinary_output()[: megabytes << 20].rpartition(b"\n")[0] + b"\n"
    return [write(folder / "job.log", text, megabytes << 20, real_crash(folder))]


def logs(folder, count):
    (folder / "logs").mkdir()
    text, crash = ordinary_output()[: 1 << 18].rpartition(b"\n")[0] + b"\n", real_crash(folder)
    for n in range(count):
        (folder / f"logs/{n}.log").write_bytes(b"job %d\n" % n + text + crash * (n % 10 == 0))
    return ["logs"]


def store(folder, jobs, *, group=False):
    with open_store(folder / "store.db", create=True) as opened:
        opened.add(history(jobs))
        return ["--store", "store.db", *[opened.overview().groups[0].id] * group]


def repository(folder, count):
    commits(folder, count, count * 2 // 5)
    return ["--good", f"main~{count}", "--bad", "main", "--", sys.executable, "job.py"]


def clean_runs(folder, count):
    return ["--runs", str(count), "--", sys.executable, "-c", "pass"]


def libraries(folder, count):
    (library,) = Path(numpy.__file__).parent.glob("_core/_multiarray_umath.*")
    for n in range(count):
        shutil.copy(library, folder / f"{n}.so")
    return [".", "--cpu", "haswell"]


def packages(folder, count):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "v"], check=True)
    (site,) = folder.glob("v/lib/*/site-packages")
    for n in range(count):
        (info := site / f"p{n}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: p{n}\nVersion: 1.0\n")
    return ["--python", "v/bin/python"]


def listings(folder, count):
    for name in "ab":
        lines = (f"p{n}==1.{int(name == 'b' and n % 5 == 0)}\n" for n in range(count))
        (folder / name).write_text("".join(lines))
    return ["a", "b"]


CASES = {
    "run": (tests, "tests", 10, 1000),
    "explain": (log, "MB", 1, 20),
    "sweep": (logs, "logs of 256 kB", 10, 200),
    "groups": (store, "jobs", 1000, 10_000),
    "show": (partial(store, group=True), "jobs", 1000, 10_000),
    "report": (store, "jobs", 1000, 10_000),
    "repro": (tests, "tests", 10, 300),
    "bisect": (repository, "commits", 16, 256),
    "verify": (clean_runs, "runs", 1, 10),
    "audit": (libraries, "files of 10 MB", 1, 3),
    "env": (packages, "packages", 10, 200),
    "diff": (listings, "packages", 10, 200),
}


def measure(words, folder):
    """Seconds, and the peak of crashsite's own process in MB."""
    shutil.rmtree(folder / ".crashsite", ignore_errors=True)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "crashsite", *map(os.fspath, words)]
    process = psutil.Popen(command, cwd=folder, env=ENVIRON, **quiet)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.004)
    assert process.returncode == (words[0] == "run"), (words, process.returncode)
    return time.perf_counter() - start, peak / 1e6


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        prepare, unit, small, usual = CASES[name]
        cells = []
        for size in (small, usual, 10 * usual):
            with tempfile.TemporaryDirectory() as scratch:
                words = [name, *prepare(Path(scratch), size)]
                seconds, peak = min(measure(words, Path(scratch)) for _ in range(3))
            cells.append(f"{size:,}: {seconds:.2f} s, {peak:.0f} MB")
        print(f"| `{name}` | {unit} | {' | '.join(cells)} |", flush=True)
