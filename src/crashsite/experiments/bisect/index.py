"""List and install a package's versions, from the indexes that pip and uv are set to use.

pip does the work, since only it can list versions. uv is asked where it would look.
"""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from crashsite.errors import UserError
from crashsite.experiments.trials.tools import SEARCH_VARIABLE, BuildError, error_line, run_tool
from crashsite.model import Environment
from crashsite.redact import Redactor

_OLDEST_FOR_OUR_PIP = Version("3.10")
_UNPINNED = {"PIP_CONSTRAINT": os.devnull}
"""The user's constraints may well pin the very package whose versions are searched."""
_PYPI = "https://pypi.org/simple"


class Pip:
    """Calls pip, always with `--dry-run` or `--target`, so that the environment stays as it is."""

    def __init__(self, python: Environment, indexes: Sequence[str], folders: Sequence[str]) -> None:
        theirs = self._python = python.executable or "python"
        old = "pip" in python.packages and Version(python.python or "3") < _OLDEST_FOR_OUR_PIP
        words = [theirs, "-m", "pip"]
        if not old:
            words = [sys.executable, "-P", "-m", "pip"]
            words += ["--python", theirs] * (theirs != sys.executable)
        words += ["install", "--disable-pip-version-check", "--no-input", "--no-color"]
        words += ["--no-user", "--prefer-binary"]
        uv = _ask_uv(
            theirs, "-", "--offline", "--no-cache", "--emit-index-url", "--emit-find-links"
        )
        main, self._preferred, links = (
            [_as_url(place) for place in re.findall(rf"(?m)^--{option} (.+)", uv)]
            for option in ("index-url", "extra-index-url", "find-links")
        )
        # uv names no index under `no-index`. Where it names PyPI, pip's own setting holds.
        self._main = [index for index in main if index != _PYPI]
        words += [f"--index-url={index}" for index in self._main] if main else ["--no-index"]
        words += [f"--extra-index-url={_as_url(index)}" for index in indexes]
        self._words = words + [f"--find-links={folder}" for folder in (*links, *folders)]
        self._home: list[str] = []
        """The options that lead to the package's own index."""
        self._environ = os.environ | {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_QUIET": "0"}

    def versions(self, name: str) -> list[Version]:
        """Those that fit this Python, with the yanked, among which a culprit is likely to be.

        `pip index` leaves those out. Only the answer to a version that does not exist has all.
        """
        ask = "--dry-run", "--no-deps", "--ignore-installed", "--pre", f"{name}===0+crashsite"
        # As in uv, a public package must not stand in for a private one of the same name.
        indexes = self._preferred + self._main
        if (pinned := _pinned_index(self._python, name)) and pinned != _PYPI:
            # uv leaves out the password here, which the same index in its list still has.
            indexes = [x for x in indexes if re.sub("//[^/]*@", "//", x) == pinned] or [pinned]
        # uv does not say which of its indexes are flat lists of files, so both forms are tried.
        forms = ["--index-url={}"], ["--no-index", "--find-links={}"]
        homes = [[word.format(index) for word in form] for index in indexes for form in forms]
        for home in homes + [[]] * (indexes == self._preferred):
            done = run_tool([*self._words, *home, *ask], None, self._environ | _UNPINNED)
            lists = re.findall(r"(?:yanked versions|\(from versions): ([^)\n]*)", done.stdout)
            if not lists:
                raise UserError(f"pip could not list the versions of {name}: {error_line(done)}")
            found = set()
            for text in ",".join(lists).split(","):
                with suppress(InvalidVersion):
                    found.add(Version(text))
            if found:
                self._home = home
                return sorted(found)
        trouble = re.findall(r"(?:Retrying|Could not fetch URL|WARNING: 40).*", done.stdout)
        why = f" ({Redactor().text(trouble[-1])[-200:]})" if trouble else ""
        raise UserError(
            f"no index has a package {name!r} for this Python{why}. "
            "Add one with --index or --find-links"
        )

    def install(self, pins: list[str], target: Path, *, searched: bool) -> None:
        """Exactly these. `searched`: it is the package whose versions were listed."""
        words = "--no-deps", "--no-compile", "--target", str(target), *pins
        self._call(words, target.parent, searched)

    def resolve(self, pin: str, report: Path) -> None:
        """pip leaves what is installed and fits, so its report holds just what has to change."""
        self._call(("--dry-run", "--report", str(report), pin), report.parent, False)

    def _call(self, words: tuple[str, ...], place: Path, searched: bool) -> None:
        environ = self._environ | {SEARCH_VARIABLE: str(place.parent)}
        environ |= _UNPINNED if searched else {}
        simple = [f"--extra-index-url={index}" for index in self._preferred]
        flat = [f"--find-links={index}" for index in self._preferred + self._main]
        for indexes in [self._home] if searched else [simple] + [simple + flat] * bool(flat):
            if not (done := run_tool([*self._words, *indexes, *words], None, environ)).returncode:
                return
        raise BuildError(f"the install failed: {error_line(done)}")


def _ask_uv(python: str, *words: str) -> str:
    """The requirements file that `uv pip compile` writes, under all of the user's settings."""
    with TemporaryDirectory() as folder:
        # Without a file of ours, uv would overwrite the one that its `output-file` names.
        answer = Path(folder, "requirements.txt")
        uv = [which("uv") or find_uv_bin(), "pip", "compile", "--color=never", "--no-header"]
        done = run_tool([*uv, "--no-deps", "--python", python, "-o", str(answer), *words])
        if done.returncode:
            raise UserError(f"uv could not say where packages come from: {error_line(done)}")
        return answer.read_text(encoding="utf-8")


def _pinned_index(python: str, name: str) -> str | None:
    """The index, if any, to which the project's `[tool.uv.sources]` sends a package."""
    project = _nearest("pyproject.toml")
    if project.is_file() and b"sources" in project.read_bytes():
        ask = str(project), "--no-build", "--emit-index-annotation", "--annotation-style=split"
        for more in ([], ["--all-extras"], [f"--group={project}:dev"]):
            with suppress(UserError):
                entry = rf"(?m)^{name}==.*\n(?: .*\n)*? +# from (.+)"
                if found := re.search(entry, _ask_uv(python, *ask, *more)):
                    return _as_url(found[1])
    return None


def _nearest(path: str) -> Path:
    """uv prints a path as it stands in the settings, which may be those of a folder above."""
    places = [folder / path for folder in (Path.cwd(), *Path.cwd().parents)]
    return next(filter(Path.exists, places), places[0])


def _as_url(place: str) -> str:
    return place if "://" in place else _nearest(place).resolve().as_uri()
