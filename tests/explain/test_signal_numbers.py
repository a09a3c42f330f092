"""Some signals have one number on Linux and another on macOS."""

import pytest
from log_samples import READ

from crashsite.logs import read_log

LINUX, MACOS = (f"platform {x} -- Python 3.12.1, pytest-9.0.1\n" for x in ("linux", "darwin"))
EXIT = "Error: Process completed with exit code {}.".format


def read(system, line):
    start = f"=== test session starts ===\n{system}collected 2 items\n\n{READ} \n"
    return read_log(f"{start}{line}\n".encode())


@pytest.mark.parametrize(
    ("system", "line", "kind", "signal"),
    [
        (LINUX, EXIT(138), "killed", "SIGUSR1"),
        (MACOS, EXIT(138), "bus-error", "SIGBUS"),
        ("", EXIT(138), "abnormal-exit", None),
        ("rootdir: /home/runner/work/a\n", EXIT(138), "killed", "SIGUSR1"),
        ("rootdir: /Users/runner/work/a\n", EXIT(138), "bus-error", "SIGBUS"),
        ("docker run -v /Users/a:/a\n", EXIT(138), "abnormal-exit", None),
        (MACOS + LINUX, EXIT(138), "killed", "SIGUSR1"),
        (LINUX, "py312: exit -10 (1.20 seconds) /w> pytest", "killed", "SIGUSR1"),
        (LINUX, EXIT(246), "killed", "SIGUSR1"),
        (LINUX, "Command terminated by signal 10", "killed", "SIGUSR1"),
        ("", "mpirun noticed that rank 0 exited on signal 10 (Bus error).", "bus-error", "SIGBUS"),
        (LINUX, EXIT(135), "bus-error", "SIGBUS"),
        (MACOS, EXIT(135), "killed", "SIGEMT"),
        (LINUX, EXIT(140), "killed", "SIGUSR2"),
        (MACOS, EXIT(140), "killed", "SIGSYS"),
        (LINUX, EXIT(159), "killed", "SIGSYS"),
        ("", EXIT(159), "abnormal-exit", None),
    ],
)
def test_a_number_is_named_by_its_system(system, line, kind, signal):
    (crash,) = read(system, line).crashes()
    assert (crash.kind, crash.signal, crash.test) == (kind, signal, READ)


def test_an_unknown_system_is_no_reason_to_guess():
    log = read_log(EXIT(138).encode())
    assert log.evidence == []
    assert "is SIGUSR1 on Linux and SIGBUS on macOS" in log.notes[0]


def test_a_dump_needs_no_system():
    log = read("", f"Fatal Python error: Bus error\n\n{EXIT(138)}")
    assert ([crash.kind for crash in log.crashes()], log.notes) == (["bus-error"], [])


@pytest.mark.parametrize("line", ["Received signal 10, saving", "failed with return code -12"])
def test_a_warning_and_an_error_number_are_no_deaths(line):
    assert read(LINUX, f"{line}\nPASSED\n=== 2 passed in 1.00s ===").evidence == []
