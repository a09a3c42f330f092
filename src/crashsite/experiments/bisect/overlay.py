"""The command's Python, and a layer over its environment that takes all that a build installs."""

import os
import re
import shutil
from pathlib import Path

from crashsite.environment.active import record_active
from crashsite.errors import UserError
from crashsite.experiments.trials.runner import Plan
from crashsite.experiments.trials.tools import SEARCH_VARIABLE, error_line, run_tool
from crashsite.model import Environment

_PROGRAMS = r"(?i)(python[\d.]*[tw]?|py\.?test)(?:\.exe)?"
_SITES = "import site; print('', *site.getsitepackages(), sep='\\n>')"


def python_of(command: list[str]) -> Environment:
    """That of the first python or pytest that the command names; else the active one."""
    for word in (*command, *re.split(r"[\s;&'\"]+", " ".join(command))):
        name = re.fullmatch(_PROGRAMS, os.path.basename(word))
        if name and (found := shutil.which(word)):
            if name[1].lower().startswith("python"):
                return record_active(os.path.abspath(found))
            with open(found, "rb") as script:
                shebang = re.match(rb"#!(\S+/python[\d.t]*)\s", script.readline(1000))
            beside = shutil.which("python", path=os.path.dirname(os.path.realpath(found)))
            return record_active(os.fsdecode(shebang[1]) if shebang else beside)
    return record_active()


def _sites(python: str) -> list[str]:
    return re.findall(r"(?m)^>(.*)", run_tool([python, "-c", _SITES]).stdout)


class Overlay:
    """A virtual environment that sees the user's packages. `pip install .` lands in it."""

    def __init__(self, folder: Path, command: list[str]) -> None:
        self._theirs = theirs = python_of(command).executable or "python"
        made = run_tool([theirs, "-m", "venv", "--without-pip", str(folder)])
        if made.returncode:
            raise UserError(f"cannot make an environment for the build: {error_line(made)}")
        self._scripts = folder / ("Scripts" if os.name == "nt" else "bin")
        self._python = str(self._scripts / "python")
        self._site = Path(next(x for x in _sites(self._python) if x.endswith("site-packages")))
        lines = [f"import site; site.addsitedir({path!a})\n" for path in _sites(theirs)]
        (self._site / "zz-users.pth").write_text("".join(lines), encoding="ascii")
        self.installing = {
            "VIRTUAL_ENV": str(folder),
            "PIP_PYTHON": str(folder),
            "UV_PYTHON": str(folder),
            "UV_PROJECT_ENVIRONMENT": str(folder),
            SEARCH_VARIABLE: str(folder.parent),
        }

    def apply(self, plan: Plan) -> None:
        plan.sites = [str(self._site)]
        path = plan.environ.get("PATH", os.environ.get("PATH", ""))
        plan.environ["PATH"] = os.pathsep.join([str(self._scripts), path])

    def guarded(self, line: str) -> str:
        """A build line in which the user's interpreter, named by its path, is the layer's."""

        def swap(match: re.Match[str]) -> str:
            folders = {os.path.dirname(os.path.abspath(x)) for x in (match[0], self._theirs)}
            return self._python if len(folders) == 1 else match[0]

        return re.sub(r"[^\s'\";&|(=]*[\\/]python[\d.]*t?(?:\.exe)?(?![^\s'\";&|)])", swap, line)

    def is_used(self) -> bool:
        return any(self._site.glob("*-info"))
