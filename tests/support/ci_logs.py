"""Made-up CI logs, and the commands that read them, called in this process."""

import json
from itertools import count

from click.testing import CliRunner

from crashsite.cli import _crashsite

TESTS = (
    "tests/test_io.py::test_open",
    "tests/test_io.py::test_read",
    "tests/test_net.py::test_get",
)
SEGFAULT = "Fatal Python error: Segmentation fault"
ABORT = "Fatal Python error: Aborted"
ACCESS_VIOLATION = "Windows fatal exception: access violation"
HEAP_CORRUPTION = "Windows fatal exception: code 0xc0000374"
_TICKS = count()
"""As with real jobs, no two logs have the very same times."""


def log(death=None, at=TESTS[1], tests=TESTS, before="", time="2026-09-29T10:00:00", frame=None):
    """A job that runs `tests` verbosely, and with `death` dies in the test `at`."""
    lines = [*before.splitlines(), "=== test session starts ===", f"collected {len(tests)} items"]
    for test in tests:
        if death and test == at:
            file, _, function = test.partition("::")
            lines += [f"{test} {death}", "", "Current thread 0x00007f00 (most recent call first):"]
            lines += [f'  File "/w/{file}", line 9 in {frame or function}']
            status = {ABORT: 134, HEAP_CORRUPTION: 127}.get(death, 139)
            lines += [f"##[error]Process completed with exit code {status}."]
            break
        lines.append(f"{test} PASSED [ 50%]")
    else:
        lines.append(f"=== {len(tests)} passed in 1.00s ===")
    stamp = f"{time}.{next(_TICKS):07}Z"
    return ("\ufeff" + "".join(f"{stamp} {line}\n" for line in lines)).encode()


def call(*arguments, status=0):
    done = CliRunner().invoke(_crashsite, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    if status:
        assert done.stderr.count("\n") == 1
    return done.stderr if status else done.stdout


def ask(*arguments):
    return json.loads(call(*arguments, "--json"))


def coverage(found):
    told = found["coverage"]
    assert told["jobs"] == told["scanned"] + told["missing"]
    assert told["missing"] == sum(told["reasons"].values())
    return told["scanned"], told["reasons"]


def crashes(found):
    return sum(group["count"] for group in found["groups"])
