"""What each command promises."""

import os
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from ci_logs import SEGFAULT, call, log
from click.shell_completion import ShellComplete
from report_history import RACE

from crashsite.cli import COMMANDS, _crashsite


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_an_example(name):
    assert f"crashsite {name}" in call(name, "--help").partition("Example")[2]


def test_the_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "crashsite", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"msgspec", "numpy", "httpx", "sqlite3", "psutil", "crashsite.model"}


def offered(*words):
    found = ShellComplete(_crashsite, {}, "crashsite", "").get_completions([*words[:-1]], words[-1])
    return [item.value if item.type == "plain" else item.type for item in found]


def test_completion_of_values(store):
    assert offered("report", "--ht") == ["--html"]
    assert (
        offered("explain", "jo")
        == offered("report", "jo")
        == offered("run", "--out", "")
        == ["file"]
    )
    for name in ("show", "report"):
        assert offered(name, "--store", str(store), RACE.group[:3]) == [RACE.group]
    assert offered("show", "") == []


def test_completion_in_bash():
    script = (
        'eval "$(crashsite --completion bash)"; COMP_WORDS=(crashsite rep); COMP_CWORD=1; '
        '_crashsite_completion crashsite; echo "${COMPREPLY[@]}"'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.stdout.split() == [b"repro", b"report"]
    assert "compdef" in call("--completion", "zsh") and "complete" in call("--completion", "fish")


def test_colour_and_progress_reach_only_a_terminal():
    Path("logs").mkdir()
    Path("logs/job.log").write_bytes(log(SEGFAULT))
    command = [sys.executable, "-m", "crashsite", "sweep", "logs"]
    piped = subprocess.run(command, capture_output=True, check=True)
    assert piped.stderr == b"" and b"\x1b" not in piped.stdout and b"\r" not in piped.stdout
    for value in ("", "1"):
        terminal = pexpect.spawn(command[0], command[1:], env=os.environ | {"NO_COLOR": value})
        shown = terminal.read()
        assert b"segfault" in shown and (b"\x1b[" in shown) == (not value)
