"""`run --guard` on Windows."""

import pytest
from heap import add_heap_tests
from windows_project import IN_TURN, WindowsProject

pytestmark = IN_TURN
GUARD = ["--guard", "heapbugs"]
BUGS = {
    "past": ("read_at(32)", "overflow", "peek"),
    "one_past": ("write_at(13)", "overflow", None),
    "freed": ("free(keep(0)); use_released(0)", "use-after-free", "peek"),
    "twice": ("release(0); free_again(0)", "double-free", "free_again"),
    "new": ("overflow_kind(4)", "overflow", "poke"),
}


def test_each_misuse_is_the_crash_of_its_test(project):
    tests = {name: bug[0] for name, bug in BUGS.items()}
    result = add_heap_tests(project, tests).pytest(options=GUARD)
    culprits = {name: result.crash_in(f"test_{name}")["culprit"] or {} for name in BUGS}
    found = {name: (x.get("bug"), x.get("function")) for name, x in culprits.items()}
    assert found == {name: bug[1:] for name, bug in BUGS.items()}
    for name, function in {"freed": "drop", "allocated": "make"}.items():
        stack = culprits["twice"]["stacks"][name]
        assert function in [frame["function"] for frame in stack["native_stack"]]
        assert stack["python_stack"][0]["function"] == "test_twice"


@pytest.mark.parametrize("version", ["3.12", "3.14t"])
def test_correct_code_keeps_working(tmp_path, version):
    tests = {
        "grown": "grown(0)",
        "threads": "threads(0)",
        "freed_by_the_runtime": "free(keep(0))",
        "freed_by_python": "ctypes.pythonapi.PyMem_Free(ctypes.c_void_p(python_block(0)))",
        "grown_by_python": "x = handed_to_python(0); x.extend(range(1000))",
    }
    result = add_heap_tests(WindowsProject(tmp_path, version), tests).pytest(options=GUARD)
    assert (set(result.outcomes.values()), result.crashes, result.notes) == ({"passed"}, [], "")


def test_repro_names_the_write(project):
    add_heap_tests(project, {"a": "write_at(13)"})
    command = [*project.crashsite, "repro", "--runs", "1", "--", project.python, "-m", "pytest"]
    assert "A buffer overflow in poke" in project.run(command, options=None).stdout
