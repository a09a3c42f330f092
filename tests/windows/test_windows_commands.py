"""Being watched changes nothing, and each command works on Windows."""

import json

import pytest
from windows_project import IN_TURN

pytestmark = IN_TURN


def test_what_is_no_crash(project):
    project.write(
        "test_calm.py",
        """
        import ctypes, subprocess, sys, faults, pytest
        def test_handled(): faults.handled(); faults.caught()
        def test_caught_by_ctypes():
            with pytest.raises(OSError): ctypes.string_at(8)
        def test_bad_handle(): faults.bad_handle()
        def test_no_debugger(): faults.break_if_debugged()
        def test_debug_output(): ctypes.windll.kernel32.OutputDebugStringW("hello")
        def test_exit_3():
            code = "import faults; faults.handled(); faults.quit()"
            assert subprocess.run([sys.executable, "-c", code]).returncode == 3
        def test_input(): assert input() == "typed"
        """,
    )
    result = project.pytest("-s", stdin=b"typed\n")
    assert (result.status, result.crashes, set(result.outcomes.values())) == (0, [], {"passed"})


def test_a_batch_file_gets_its_arguments_as_text(project):
    project.write("show.py", "import sys; print(ascii(sys.argv[1:])); sys.exit(7)")
    project.write("my tool.bat", f'@"{project.python}" show.py %*')
    words = ["a b", "x&echo pwned", "-k=not (slow)", "a|b>c", "C:\\a b\\"]
    result = project.run(["my tool.bat", *words])
    assert (result.status, result.stdout) == (7, f"{words!a}\n")


def test_a_legacy_code_page(project):
    project.env["PYTHONIOENCODING"] = "cp1252"
    project.write("test_名.py", "import faults\ndef test_größe_试(): faults.write_null()")
    result = project.pytest()
    assert result.crash["test"] == "test_名.py::test_größe_试"
    assert result.crash["python_stack"][0]["function"] == "test_größe_试"
    assert "crashsite: segfault in test_\\u540d.py" in result.stderr


def test_a_missing_command(project):
    result = project.run(["no-such-command"])
    assert (result.status, result.stderr) == (
        2,
        "crashsite: cannot run 'no-such-command': no such command\n",
    )


DRIVER = """
    import ctypes, json, os, signal, subprocess, sys, time, psutil
    if sys.argv[1] == "ctrl-c":
        ctypes.windll.kernel32.FreeConsole(); ctypes.windll.kernel32.AllocConsole()
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        signal.signal(signal.SIGINT, lambda *_: None)
    run = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    while not os.path.exists("pids"): time.sleep(0.1)
    if sys.argv[1] == "ctrl-c": os.kill(0, signal.CTRL_C_EVENT)
    else: run.kill()
    output = run.communicate()[0].decode(errors="replace")
    time.sleep(1)
    left = [pid for pid in open("pids").read().split() if psutil.pid_exists(int(pid))]
    json.dump([run.returncode, left, output], open("seen.json", "w"))
"""


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_an_interrupt_or_a_kill_leaves_no_orphan(project, how):
    project.write("driver.py", DRIVER)
    project.write(
        "test_w.py",
        """
        import os, subprocess, sys, time, faults
        def test_crash(): faults.write_null()
        def test_wait():
            sleeper = [sys.executable, "-c", "import time; time.sleep(150)"]
            child = subprocess.Popen(sleeper, creationflags=subprocess.DETACHED_PROCESS)
            with open("pids.tmp", "w") as f: f.write(f"{os.getpid()} {child.pid}")
            os.rename("pids.tmp", "pids")
            time.sleep(150)
        def test_never(): pass
        """,
    )
    run = [*project.crashsite, "run", "--", *project.command()]
    result = project.run([project.python, "driver.py", how, *run], None)
    status, left, output = json.loads((project.folder / "seen.json").read_text())
    assert (left, result.started) == ([], ["test_crash", "test_wait"])
    assert result.crash["test"].endswith("test_crash")
    if how == "ctrl-c":
        assert (status, "1 failed" in output) == (2, True)


def test_explain_env_and_diff(project):
    project.write("test_x.py", "import faults\ndef test_it(): faults.write_null()")
    plain = project.pytest("-v", options=None)
    (project.folder / "log ü.txt").write_text(plain.stdout + plain.stderr, encoding="utf-16")

    def call(*arguments):
        result = project.run([*project.crashsite, *arguments], None)
        assert result.status == 0
        return result.stdout

    (crash,) = json.loads(call("explain", "--json", "log ü.txt"))["crashes"]
    assert (crash["kind"], crash["test"]) == ("segfault", "test_x.py::test_it")
    assert "test_it" in call("explain", "log ü.txt")
    record = call("env", "--json", "--python", project.python)
    assert '"Windows' in record and '"sse2"' in record
    project.write("now.json", record)
    project.write("before.txt", "pytest==7.0.0\npluggy==1.0.0")
    assert "7.0.0" in call("diff", "before.txt", "now.json")


def test_each_call_of_pytest_main_in_a_script_is_protected(project):
    project.write("test_a.py", "def test_a(): pass")
    project.write(
        "test_b.py", "import faults\ndef test_b(): faults.write_null()\ndef test_c(): pass"
    )
    project.write(
        "twice.py",
        "import pytest\nfor x in 'ab': pytest.main(['--junitxml=junit.xml', f'test_{x}.py'])",
    )
    result = project.run([project.python, "twice.py"])
    assert result.outcomes == {"test_b": "failed", "test_c": "passed"}
    assert result.crash["test"] == "test_b.py::test_b"
