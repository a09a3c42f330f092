"""The reports of real runs under AddressSanitizer and valgrind name the culprit."""

import subprocess
from pathlib import Path

import live
import pytest

from crashsite.diagnose import BUILT_IN, diagnose
from crashsite.logs import read_log
from crashsite.logs.valgrind_xml import valgrind_culprit
from crashsite.model import Evidence

SOURCE = Path(live.__file__).with_name("misuse.c")
HEAP = {
    "overflow": ("overflow", "fill", "a write 0 bytes after a block of 13 bytes", 13),
    "underflow": ("underflow", "fill", "a write 2 bytes before a block of 13 bytes", -2),
    "memset": ("overflow", "copy", "a write 0 bytes after a block of 13 bytes", 13),
    "read": ("use-after-free", "peek", "a read 4 bytes inside a freed block of 13 bytes", 4),
    "double": ("double-free", "release_again", "a second free of a block of 13 bytes", 0),
}


def program(*flags):
    return live.built("misuse", SOURCE, ["gcc", "-g", *flags, str(SOURCE), "-o"])


def printed(*command):
    return subprocess.run(command, capture_output=True, check=False).stderr


def crashes(folder, text):
    (folder / "job.log").write_bytes(text)
    return read_log(folder / "job.log").crashes(BUILT_IN)


def check(culprit, case):
    assert (culprit.bug, culprit.function, culprit.detail, culprit.offset) == HEAP[case]
    assert f" {culprit.function}(" in SOURCE.read_text().splitlines()[culprit.line - 1]
    freed, allocated = culprit.stacks.freed, culprit.stacks.allocated
    assert "make" in [frame.function for frame in allocated.native_stack]
    if case in ("read", "double"):
        assert "release" in [frame.function for frame in freed.native_stack]
    else:
        assert freed is None


@pytest.mark.parametrize("case", HEAP)
def test_a_log_of_addresssanitizer(tmp_path, case):
    (crash,) = crashes(tmp_path, printed(program("-fsanitize=address"), case))
    check(crash.culprit, case)
    assert crash.signature == "{}: {}".format(*HEAP[case])
    assert "earlier" not in crash.cause


@pytest.mark.parametrize("case", ["global", "stack"])
def test_an_overflow_that_is_not_on_the_heap(tmp_path, case):
    (crash,) = crashes(tmp_path, printed(program("-fsanitize=address"), case))
    assert crash.signature == "overflow: fill"
    assert {"global": "global variable of 8", "stack": "local variable"}[case] in crash.cause


def test_a_live_report(tmp_path):
    project = live.Project(tmp_path)
    project.env["ASAN_OPTIONS"] = "abort_on_error=1"
    result = project.run([program("-fsanitize=address"), "read"])
    assert result.crash["signature"] == "use-after-free: peek"
    assert "it was freed in release (misuse.c:" in result.crash["cause"]
    assert "  allocated  make" in result.stderr


@pytest.mark.parametrize("case", HEAP)
def test_valgrind_as_text_and_as_xml(tmp_path, case):
    (crash,) = crashes(tmp_path, printed("valgrind", "-q", program(), case))
    check(crash.culprit, case)
    assert not crash.fatal

    xml = printed("valgrind", "-q", "--xml=yes", "--xml-fd=2", program(), case).decode()
    culprit = diagnose(Evidence(culprit=valgrind_culprit([xml[:-40]]))).culprit
    check(culprit, case)
    assert culprit.module == "misuse"


def test_valgrind_explains_a_death_only_by_an_error_that_fits_it(tmp_path):
    (crash,) = crashes(tmp_path, printed("valgrind", "-q", program(), "follow"))
    assert (crash.fatal, crash.signature) == (True, "use-after-free: follow")

    null, read = crashes(tmp_path, printed("valgrind", "-q", program(), "null"))
    assert (null.fatal, null.culprit) == (True, None)
    assert (read.fatal, read.signature) == (False, "overflow: peek")


def test_what_cpython_reads_on_purpose_is_no_culprit(tmp_path):
    log = b"""
==7== Invalid read of size 4
==7==    at 0x5A1B2C: address_in_range (obmalloc.c:1447)
==7==    by 0x5A1B2C: _PyObject_Free (obmalloc.c:2185)
==7==    by 0x5A2B2C: list_dealloc (listobject.c:340)
==7==    by 0x5A3B2C: _PyEval_EvalFrameDefault (ceval.c:1520)
==7==  Address 0x4d2f020 is 0 bytes after a block of size 32 alloc'd
==7==    at 0x48417B4: malloc (vg_replace_malloc.c:381)
"""
    assert crashes(tmp_path, log) == []
