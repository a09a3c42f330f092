"""The readers for Windows run on any platform, on snapshots that were saved under Wine."""

import re

import pytest
from saved_snapshots import CRASHES, PAGE, load

from crashsite.stacks import cxx_exceptions, win32
from crashsite.stacks.cpython import python_stacks
from crashsite.stacks.evidence import read_evidence
from crashsite.stacks.snapshot import module_identity

THROWN = "terminate called after throwing an instance of '{}'\n  what():  {}"


def places(stack):
    return [(frame.function, frame.line) for frame in stack if frame.file == "C:/app/main.py"]


@pytest.mark.parametrize("version", CRASHES)
def test_the_python_frames_of_each_thread(version):
    snapshot = load(version)
    stacks = python_stacks(snapshot)
    assert places(stacks.pop(snapshot.main_thread_id)) == [("试", 6), ("<module>", 12)]
    ((tid, stack),) = stacks.items()
    assert places(stack) == [("größe", 4)]
    assert tid in [thread.id for thread in snapshot.threads]


def test_an_exception_of_msvc_through_the_whole_pipeline():
    evidence, _ = read_evidence(load("3.12"))
    assert (evidence.stated_kind, evidence.exit_code) == ("cpp-exception", 0xE06D7363)
    assert evidence.message == THROWN.format("std::out_of_range", "invalid vector subscript")
    assert places(evidence.python_stack)[0] == ("试", 6)


def test_an_exception_of_gcc_is_found_on_the_stack_of_abort():
    snapshot = load("3.14t")
    assert snapshot.fault.signal == "SIGABRT"
    thrown = cxx_exceptions.in_flight(snapshot.memory, snapshot.fault.registers["sp"])
    message = cxx_exceptions.describe(snapshot.memory, thrown)
    assert message == THROWN.format("std::runtime_error", "the pool is still in use")


@pytest.mark.parametrize("version", CRASHES)
def test_any_one_page_may_be_missing(version):
    snapshot = load(version)
    pages = snapshot.memory.pages
    for lost in pages:
        snapshot.memory.pages = {at: page for at, page in pages.items() if at != lost}
        functions = {f.function for stack in python_stacks(snapshot).values() for f in stack}
        assert functions <= {"试", "größe", "<module>"}


def test_a_module_is_known_by_its_timestamp_and_size():
    snapshot = load("3.12")
    (dll,) = [module for module in snapshot.modules if module.name == "python312.dll"]
    assert re.fullmatch(f"[0-9A-F]{{8}}{dll.size:x}", module_identity(snapshot.memory, dll.base))
    assert module_identity(snapshot.memory, PAGE) is None


def test_registers_survive_a_context():
    registers = {name: number + 1 for number, name in enumerate(win32.CONTEXT)}
    assert win32.parse_context(win32.make_context(registers).raw) == registers
