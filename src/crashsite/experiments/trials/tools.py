"""Run a build or an installer, and say in one line why it failed."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from crashsite.experiments.trials.runner import last_line

SEARCH_VARIABLE = "CRASHSITE_SEARCH"
"""Set for each build, to the search's folder."""


class BuildError(Exception):
    """A build or an install failed. The text says why."""


def run_tool(
    command: str | list[str], folder: Path | None = None, environ: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=folder,
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


def error_line(done: subprocess.CompletedProcess[str]) -> str:
    errors = re.findall(r"(?im)^(?!.*Ignored the following).*\berror\b ?:.*", done.stdout)
    return last_line(errors[0] if errors else done.stdout)


def run_build(
    line: str, folder: Path | None = None, environ: dict[str, str] | None = None, hint: str = ""
) -> None:
    """Run the user's `--build` line. `hint` is added to the error if a command is not found."""
    try:
        done = run_tool(line, folder, environ)
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildError(f"the build could not start: {error}") from None
    if done.returncode:
        said = error_line(done) + hint * (done.returncode == 127)
        raise BuildError(f"the build failed with status {done.returncode}: {said}".strip(": "))


def end_builds(folder: Path) -> None:
    """A build outlives a search that is killed, and would write into the next one's tree."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(SEARCH_VARIABLE) == str(folder):
                process.kill()
