"""`run --guard` makes the bad access the crash, and breaks no correct program."""
# ruff: noqa: E501

import sys

import pytest
from heap import SOURCE, add_heap_tests
from live import TOOLS, Project

PYTHONS = [sys.executable, *(TOOLS / f"python{x}/bin/python" for x in ("3.9", "3.12", "3.14t"))]
EACH_PYTHON = pytest.mark.parametrize("python", PYTHONS, ids=["own", "3.9", "3.12", "3.14t"])
GUARD = ["--guard", "heapbugs"]


def heap_project(folder, tests, python=sys.executable):
    return add_heap_tests(Project(folder, python), tests)


def functions(stack):
    return [frame["function"] for frame in stack["native_stack"] + stack["python_stack"]]


BUGS = {
    "one_past": ("write_at(13)", "overflow", "poke", "a write 0 bytes after a block of 13 bytes"),
    "far_past": ("write_at(5000)", "overflow", "poke", "a write 4,987 bytes after a block of 13 bytes"),
    "read_past": ("read_at(32)", "overflow", "peek", "a read 0 bytes after a block of 32 bytes"),
    "one_before": ("write_at(-1)", "underflow", "poke", "a write 1 byte before a block of 13 bytes"),
    "far_before": ("read_at(-5000)", "underflow", "peek", "a read 5,000 bytes before a block of 32 bytes"),
    "unwatched": ("write_old(14)", "overflow", None, "an earlier write 1 byte after a block of 13 bytes"),
    "freed": ("release(0); use_released(0)", "use-after-free", "peek", "a read 8 bytes inside a freed block of 48 bytes"),
    "twice": ("release(0); free_again(0)", "double-free", "free_again", "a second free of a block of 48 bytes"),
    "freed_elsewhere": ("free(keep(0)); use_released(0)", "use-after-free", "peek", "a read 8 bytes inside a freed block of 48 bytes"),
    **{
        f"kind_{kind}": (f"overflow_kind({kind})", "overflow", "poke", "a write 0 bytes after a block of 64 bytes")
        for kind in range(10)
    },
}  # fmt: skip


@EACH_PYTHON
def test_each_misuse_is_the_crash_of_the_test_that_made_it(tmp_path, python):
    project = heap_project(tmp_path, {name: bug[0] for name, bug in BUGS.items()}, python)
    result = project.pytest(options=GUARD)
    assert result.outcomes == {f"test_{name}": "failed" for name in BUGS}
    culprits = {name: result.crash_in(f"test_{name}")["culprit"] or {} for name in BUGS}
    found = {
        name: (x.get("bug"), x.get("function"), x.get("detail")) for name, x in culprits.items()
    }
    assert found == {name: bug[1:] for name, bug in BUGS.items()}

    culprit = culprits["freed"]
    line = SOURCE.read_text().splitlines()[culprit["line"] - 1]
    assert (culprit["module"], culprit["test"]) == ("heapbugs.so", "test_h.py::test_freed")
    assert "return block[at]" in line
    expected = {"access": "use_released", "freed": "drop", "allocated": "make"}
    for name, function in expected.items():
        assert {function, "test_freed"} <= set(functions(culprit["stacks"][name]))


@EACH_PYTHON
def test_correct_code_keeps_working(tmp_path, python):
    python_free = "ctypes.pythonapi.PyMem_Free(ctypes.c_void_p(python_block(0)))"
    tests = {
        name: f"{name}(0)" for name in ("aligned", "copied", "masked", "grown", "threads", "forked")
    }
    tests |= {
        "freed_by_libc": "for _ in range(300): free(keep(0))",
        "freed_by_python": f"for _ in range(300): {python_free}",
        "grown_by_python": "x = handed_to_python(0); x.extend(range(1000)); handed_to_python(0)",
        "child": "import subprocess; subprocess.run(['true'], check=True)",
    }
    result = heap_project(tmp_path, tests, python).pytest(options=GUARD)
    assert (set(result.outcomes.values()), result.crashes) == ({"passed"}, [])


def test_a_numpy_buffer_is_guarded_too(tmp_path):
    project = heap_project(tmp_path, {"a": "import numpy; overflow_buffer(numpy.zeros(250))"})
    assert project.pytest(options=GUARD).crash["culprit"]["function"] == "poke"


def test_when_memory_runs_out_it_goes_on_unguarded_and_says_so(tmp_path):
    limit = "size = int(open('/proc/self/statm').read().split()[0]) * 4096 + (60 << 20)"
    body = (
        f"import resource; {limit}; resource.setrlimit(resource.RLIMIT_AS, (size, -1)); many(12000)"
    )
    result = heap_project(tmp_path, {"a": body}).pytest(options=GUARD)
    assert result.status == 0 and "The guard covered" in result.notes


def test_a_script_and_its_child_are_guarded(tmp_path):
    project = heap_project(tmp_path, {})
    child = [project.python, "-c", "import heapbugs; heapbugs.write_at(13)"]
    result = project.run(
        [project.python, "-c", f"import subprocess; subprocess.run({child})"], GUARD
    )
    assert result.crash["culprit"]["function"] == "poke"


def test_a_name_that_covers_nothing_is_noted(tmp_path):
    result = heap_project(tmp_path, {"a": "write_at(13)"}).pytest(options=["--guard", "heapbug"])
    assert result.status == 0 and "Nothing was guarded for heapbug:" in result.notes


def test_the_guard_needs_the_debugger(tmp_path):
    result = Project(tmp_path).pytest(options=[*GUARD, "--no-trace"])
    assert result.status == 2 and "leave out --cpu and --no-trace" in result.stderr


@pytest.mark.parametrize("name", ["./heapbugs.so", "heapbugs.so", "a,b", "--"])
def test_what_is_no_import_name_is_refused(tmp_path, name):
    result = Project(tmp_path).pytest(options=[f"--guard={name}"])
    assert result.status == 2 and "is not a module" in result.stderr
