"""Time `crashsite run` beside plain pytest, its crash plugins and gdb, as whole processes.

Usage: python benchmarks/run.py [overhead] [recovery] [torch] [memory]

Peers and PyTorch are installed on first use. TORCH_PYTHON may name a Python that has PyTorch.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
ENVIRON = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "CI"))}
ENVIRON["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
RUN = [sys.executable, "-m", "crashsite", "run", "--"]
OPTIONS = ["-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider", "--junitxml=junit.xml"]
PYTEST = [sys.executable, *OPTIONS]
XDIST = [*PYTEST, "-p", "xdist", "-n1", "--max-worker-restart=99"]


def python_with(name, *packages):
    folder, uv = ROOT / ".tools" / name, Path(sys.executable).with_name("uv")
    if not folder.exists():
        subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
        install = [uv, "pip", "install", "-q", "--python", folder, "--compile-bytecode"]
        subprocess.run([*install, *packages], check=True)
    return folder / "bin/python"


def forked():
    """pytest-forked needs an older pytest."""
    python = python_with("peers", "pytest==9.1.1", "pytest-forked")
    return [python, *OPTIONS, "-p", "pytest_forked", "--forked"]


def timed(command, folder, expected):
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=ENVIRON, capture_output=True, text=True)
    assert expected in done.stdout + done.stderr, done
    return time.perf_counter() - start


def compare(title, commands, folder, expected, rounds):
    """The rounds interleave, and each command's fastest counts."""
    rows = [
        {name: timed(x, folder, expected) for name, x in commands.items()} for _ in range(rounds)
    ]
    best = {name: min(row[name] for row in rows) for name in commands}
    print(f"{title}:", "   ".join(f"{name} {seconds:.2f} s" for name, seconds in best.items()))


def trivial(folder, count):
    for start in range(0, count, 100):
        tests = range(start, min(start + 100, count))
        text = "".join(f"def test_{i}(): pass\n" for i in tests)
        (folder / f"test_{start}.py").write_text(text)


def overhead(folder):
    for count in (1, 5000):
        trivial(folder, count)
        commands = {"pytest": PYTEST, "crashsite": [*RUN, *PYTEST], "xdist": XDIST}
        compare(f"{count} tests", commands, folder, f"{count} passed", 9)


def crashing(folder, prelude, crash="ctypes.string_at(0)"):
    (folder / "test_it.py").write_text(
        f"import ctypes, threading, time, pytest\n{prelude}\n"
        "@pytest.mark.parametrize('i', range(200))\n"
        "def test(i):\n"
        f"    if i % 10 == 5: {crash}\n"
    )


def recovery(folder):
    busy = "end = time.process_time() + 2\nwhile time.process_time() < end: pass"
    thread = "\nthreading.Thread(target=time.sleep, args=[999], daemon=True).start()"
    commands = {"crashsite": [*RUN, *PYTEST], "xdist": XDIST}
    for title, prelude, peers in (
        ("fork is safe", busy, {"pytest-forked": forked()}),
        ("fork is unsafe, import computes", busy + thread, {}),
        ("fork is unsafe, import waits", "time.sleep(2)" + thread, {}),
    ):
        crashing(folder, prelude)
        compare(f"20 crashes, {title}", commands | peers, folder, "20 failed, 180 passed", 1)


JOB = """
import ctypes, sys, time, torch
x = torch.ones(1000); (x + x).sum()
ctypes.c_void_p.from_address(x.untyped_storage()._cdata + 16).value = 64
if sys.argv[1:]:
    libc = ctypes.CDLL(None)
    libc.prctl(0x59616D61, ctypes.c_long(-1))  # Let gdb attach,
    libc.signal(11, libc.pause)  # and wait for it at the fault.
print(time.time(), file=open("fault", "w"), flush=True)
print(flush=True)
x.sum()
"""


def torch(folder):
    """From the moment before the fault until the tool has printed the stack and ended."""
    (folder / "job.py").write_text(JOB)
    job = [os.environ.get("TORCH_PYTHON") or python_with("torch", "torch==2.13.*"), "job.py"]
    gdb = ["gdb", "-q", "-batch"]

    def attached():
        with subprocess.Popen([*job, "wait"], cwd=folder, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            timed([*gdb, "-p", str(process.pid), "-ex", "bt"], folder, "libtorch_cpu")
            process.kill()

    ways = {
        "crashsite": lambda: timed([*RUN, *job], folder, "libtorch_cpu"),
        "gdb attached at the fault": attached,
        "gdb from the start": lambda: timed(
            [*gdb, "-ex", "run", "-ex", "bt", "--args", *job], folder, "libtorch_cpu"
        ),
    }
    rows = {name: [] for name in ways}
    for name in 3 * list(ways):
        start = time.time()
        ways[name]()
        end = time.time()
        rows[name].append((end - float((folder / "fault").read_text()), end - start))
    for name, times in rows.items():
        print("PyTorch, {}: {:.2f} s after the fault, {:.1f} s in all".format(name, *min(times)))


def memory(folder):
    trivial(folder, 50_000)
    for index in range(0, 50_000, 5000):
        with (folder / f"test_{index}.py").open("a") as file:
            file.write("def test_crash(): __import__('ctypes').string_at(0)\n")
    start, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([*RUN, *PYTEST], cwd=folder, env=ENVIRON, **quiet)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    seconds = time.perf_counter() - start
    print(f"50,000 tests and 10 crashes: supervisor peak {peak / 1e6:.0f} MB, {seconds:.0f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["overhead", "recovery", "torch", "memory"]:
        with tempfile.TemporaryDirectory() as temporary:
            globals()[name](Path(temporary))
