"""A made-up month of CI, for the page's tests, its benchmark and its screenshot."""

import hashlib
import random
from itertools import product

from crashsite.diagnose import diagnose
from crashsite.model import Environment, Evidence, Job, NativeFrame, PythonFrame, Reading
from crashsite.store import open_store

START, DAY = 1_790_640_000, 86400
PROJECT = "https://github.com/example/geometry"
MATRIX = list(product(("linux", "windows", "macos"), ("3.12", "3.13", "3.14t")))
SITE = "/home/alice/.venv/lib/python3.13/site-packages"
ENVIRONMENT = Environment(
    python="3.13.1", packages={"geometry": "2.4.0", "numpy": "2.3.1"}, native_packages=["numpy"]
)


def crash(function, test, signal="SIGSEGV", module="_geometry.so", **more):
    """With the stacks' usual noise around the frames that matter."""
    file, _, name = test.partition("::")
    native = [
        NativeFrame(module, function, 132, True, "/src/mesh.cpp", 214),
        NativeFrame(module, "geometry::Mesh::refine", 48, True, "/src/mesh.cpp", 97),
        *[NativeFrame("python3.13", "_PyEval_EvalFrameDefault", n, True) for n in range(40)],
        NativeFrame("libc.so.6", "__libc_start_main", 128, True),
    ]
    python = [
        PythonFrame(f"{SITE}/geometry/mesh.py", 88, name.replace("test_", "")),
        PythonFrame(f"/home/alice/geometry/{file}", 31, name),
        *[PythonFrame(f"{SITE}/_pytest/runner.py", n, "call") for n in range(1, 30)],
    ]
    stacks = {"native_stack": native, "python_stack": python}
    return diagnose(Evidence(test=test, phase="call", signal=signal, **stacks | more), ENVIRONMENT)


def reading(run, system, python, crashes, tests, spacing=DAY // 3, **more):
    time, number = START + run * spacing, run * 10 + MATRIX.index((system, python))
    name = f"test ({system}, {python})"
    job = Job(
        key=f"job:{number}",
        name=name,
        url=f"{PROJECT}/actions/runs/{run}/job/{number}",
        project=PROJECT,
        commit=commit(run),
        branch="main",
        event="push",
        on_branch=True,
        created=time,
        started=time + 60,
    )
    return Reading(
        job=job,
        crashes=crashes,
        environment=ENVIRONMENT,
        traits=[("os", system), ("python", python), ("job", name)],
        purpose="test",
        tests="\n".join(tests).encode(),
        **more,
    )


def commit(run):
    return hashlib.sha1(str(run).encode()).hexdigest()


REGRESSION = crash(
    "geometry::Mesh::split_edge", "tests/test_mesh.py::test_refine", fault_address=16
)
RACE = crash("geometry::Cache::insert", "tests/test_cache.py::test_threads", fault_address=1 << 40)
HEAP = crash(
    "geometry::Cache::evict",
    "tests/test_cache.py::test_threads",
    "SIGABRT",
    message="double free or corruption (out)",
)
RARE = crash("proj::Grid::load", "tests/test_io.py::test_load", "SIGBUS", "libproj.so")
FIRST_BAD = 54


def month(path):
    """From run `FIRST_BAD`, each Windows job crashes. Free-threaded jobs do so now and then."""
    rng, readings = random.Random(1), []
    tests = [each.test for each in (REGRESSION, RACE, RARE)]
    for run, (system, python) in product(range(84), MATRIX):
        chances = (
            (REGRESSION, system == "windows" and run >= FIRST_BAD),
            (RACE, 0.12 * (python == "3.14t")),
            (HEAP, 0.04 * (python == "3.14t")),
            (RARE, 0.005),
        )
        crashes = [each for each, chance in chances if rng.random() < chance]
        expired = {"missing": "expired"} if run < 2 else {}
        readings.append(reading(run, system, python, [] if expired else crashes, tests, **expired))
    with open_store(path, create=True) as store:
        store.add(readings)
    return readings
