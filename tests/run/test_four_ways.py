"""The comparison that judges crashsite's work with plugins gives the right verdicts itself."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
from four_ways import DIFFERS, NOTED, SAME, FourWays, Result, Suite, UnusableSuite, compare

EARLIER = {"golden.txt": ["<file>", "one", "two"]}
PLAIN = Result(1, ["a passed"], ["1 passed"], EARLIER | {"report": ["<file>", "a"]}, [], [], "")
NOTE = ["The output of some_plugin is incomplete."]
TESTS = """
import time, uuid
def test_a():
    with open(f"{uuid.uuid4()}.txt", "w") as file:
        print(time.time(), __file__, file=file)
def test_b(): pass
"""


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, SAME),
        ({"status": 0}, DIFFERS),
        ({"outcomes": ["a skipped"]}, DIFFERS),
        ({"counts": ["2 passed"]}, DIFFERS),
        ({"files": PLAIN.files | {"stray": ["<file>"]}}, DIFFERS),
        ({"files": EARLIER}, DIFFERS),
        ({"files": EARLIER, "notes": NOTE}, NOTED),
        ({"files": EARLIER, "notes": ["The output of another is incomplete."]}, DIFFERS),
        ({"files": PLAIN.files | {"golden.txt": ["<file>", "two"]}, "notes": NOTE}, DIFFERS),
        ({"files": {"report": ["<file>", "a"]}, "notes": NOTE}, DIFFERS),
    ],
)
def test_a_note_excuses_a_difference_but_never_a_loss(changes, verdict):
    assert compare(PLAIN, replace(PLAIN, **changes), EARLIER, ["some-plugin"]).verdict == verdict


def test_a_users_folder_is_judged_in_copies(tmp_path):
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "test_it.py").write_text(TESTS)
    suite = Suite("mine", folder=folder, failing_test="test_it.py::test_b")
    runs = FourWays(suite, Path(sys.executable), tmp_path / "cache")
    result = runs.judge(Path(sys.executable).with_name("crashsite"))
    assert (result.verdict, result.differences) == (SAME, [])
    assert [path.name for path in folder.iterdir()] == ["test_it.py"]


def test_a_fault_that_is_never_reached_gives_no_verdict(tmp_path):
    suite = Suite("typo", {"test_it.py": TESTS}, failing_test="test_it.py::test_c")
    with pytest.raises(UnusableSuite):
        FourWays(suite, Path(sys.executable), tmp_path).judge(None)
