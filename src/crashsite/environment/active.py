"""Ask an interpreter that is not our own about its environment."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from crashsite import agent
from crashsite.environment.recording import record
from crashsite.errors import UserError
from crashsite.model import Environment

_PATIENCE = 60
_MARK = "crashsite-interpreter "
_ASK = f"""
import sys
sys.path[:] = filter(None, sys.path)  # A json.py in the working folder must not be run.
import json, sysconfig
build = {{name: sysconfig.get_config_var(name) for name in ("CC", "CFLAGS", "CONFIG_ARGS")}}
print("\\n{_MARK}" + json.dumps(dict(describe(), build=build)))
"""


def record_active(python: str | None = None) -> Environment:
    """That of `python`, an interpreter or an environment's folder; by default, the active one."""
    program = _find(python)
    source = Path(agent.__file__).with_name("interpreter.py").read_text(encoding="utf-8")
    try:
        done = subprocess.run(
            [program, "-c", source + _ASK],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE,
        )
        answer = json.loads(done.stdout.partition(f"\n{_MARK}")[2].partition("\n")[0])
    except (OSError, subprocess.TimeoutExpired) as error:
        why = getattr(error, "strerror", None) or f"no answer in {_PATIENCE} s"
        raise UserError(f"{program}: {why}") from None
    except ValueError:
        said = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise UserError(f"{program} did not run as Python 3.7 or newer: {said}") from None
    found = record(answer, os.environ)
    found.build |= {f"Python {k}": " ".join(v.split()) for k, v in answer["build"].items() if v}
    return found


def _find(python: str | None) -> str:
    if python and not os.path.isdir(python):
        return shutil.which(python) or python
    prefix = python or os.environ.get("VIRTUAL_ENV")
    folders = [os.path.join(prefix, part) for part in ("bin", "Scripts", "")] if prefix else []
    for path in (*folders, *([] if python else [None])):
        if program := shutil.which("python", path=path) or shutil.which("python3", path=path):
            return program
    raise UserError(f"found no python in {python or 'PATH'}; name one with --python")
