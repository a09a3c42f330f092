"""Ways to die, and what crashsite must say of each on every platform."""

from typing import NamedTuple


class Death(NamedTuple):
    code: str
    kind: str
    function: str | None = None
    """Must stand in the native stack; in the `faults` module if it is one of its own."""
    message: str | None = None
    python: bool = True
    """Whether it dies in a thread that runs Python."""


EVERYWHERE = {
    "null": Death("faults.write_null()", "segfault", "faults::write_null"),
    "wild": Death("faults.read_wild()", "segfault", "faults::read_wild"),
    "call_null": Death("faults.call_null()", "segfault", "faults::call_null"),
    "divide": Death("faults.divide()", "arithmetic", "faults::divide"),
    "trap": Death("faults.trap()", "illegal-instruction", "faults::trap"),
    "foreign": Death("faults.foreign()", "illegal-instruction", "faults::foreign"),
    "abort": Death("faults.give_up()", "abort", "faults::give_up", "the model file is damaged"),
    "assert": Death("faults.check()", "abort", "faults::check", "zero == 1"),
    "fatal": Death("faults.fatal()", "fatal-python-error", "faults::fatal", "pool is exhausted"),
    "destructor": Death(
        "faults.destructor()", "cpp-exception", "faults::MemPool::~MemPool", "still in use"
    ),
    "throw": Death("faults.throw_out()", "cpp-exception", "faults::throw_out", "index 7 of 3"),
    "heap": Death("faults.corrupt()", "heap-corruption", "faults::corrupt"),
    "overflow": Death("faults.overflow()", "stack-overflow", "faults::recurse"),
    "thread": Death("faults.thread_null()", "segfault", "faults::write_null", python=False),
    "thread_overflow": Death(
        "faults.thread_overflow()", "stack-overflow", "faults::recurse", python=False
    ),
    "race": Death("faults.race()", "segfault", "faults::write_null", python=False),
    "exit_0": Death("os._exit(0)", "abnormal-exit"),
    "exit_3": Death("faults.quit()", "abnormal-exit", "faults::quit"),
}

LINUX = EVERYWHERE | {
    "bus": Death("faults.bus()", "bus-error", "faults::bus"),
    "masked": Death("faults.masked()", "segfault", "faults::write_null"),
    "reported": Death("faults.reported()", "segfault", "faults::write_null"),
    "after_handled": Death("faults.handled(); faults.check()", "abort", "faults::check"),
    "sigkill": Death("os.kill(os.getpid(), 9)", "killed"),
    "sigterm": Death("os.kill(os.getpid(), 15)", "killed"),
}

WINDOWS = EVERYWHERE | {
    "raised": Death("import faulthandler as f; f.enable(); f._sigsegv()", "segfault"),
    "fail_fast": Death("faults.fail_fast()", "abort", "faults::fail_fast"),
    "msvc": Death("faults.msvc_throw()", "cpp-exception", "faults::msvc_throw", "vector subscript"),
    "after_handled": Death("faults.handled(); faults.check()", "abort", "faults::check"),
}


def suite(deaths):
    """Each death between two tests that pass."""
    lines = ["import os, faults", "def test_first(): pass"]
    for name, death in deaths.items():
        lines.append(f"def test_{name}():\n    print('before {name}', flush=True); {death.code}")
        lines.append(f"def test_after_{name}_(): pass")
    return "\n".join(lines)


def check_survived(result, deaths):
    expected = {"test_first": "passed"}
    for name in deaths:
        expected |= {f"test_{name}": "failed", f"test_after_{name}_": "passed"}
    assert result.outcomes == expected
    assert sorted(result.started) == sorted(expected)
    assert result.stdout.count(f"{len(deaths)} failed, {len(deaths) + 1} passed") == 1
    assert sorted(c["test"].partition("::test_")[2] for c in result.crashes) == sorted(deaths)
    assert result.status == 1
    assert not [note for note in result.findings["notes"] if "crashsite itself" in note]


def check_diagnosis(result, name, death):
    crash = result.crash_in(f"test_{name}")
    assert (crash["kind"], crash["phase"], crash["fatal"]) == (death.kind, "call", True), crash
    if death.function:
        named = [frame["function"] for frame in crash["native_stack"] if frame["trusted"]]
        assert death.function in named, crash["native_stack"]
        if death.kind != "fatal-python-error":
            assert crash["native_module"].startswith("faults.")
    if death.message:
        assert death.message in crash["message"]
        assert death.message in result.failure(f"test_{name}")
    if death.python:
        assert crash["python_stack"][0]["function"] == f"test_{name}"
    assert f"before {name}" in result.stdout
    assert crash["cause"] and crash["advice"]
