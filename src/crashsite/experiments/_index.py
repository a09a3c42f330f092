"""Ask pip, which knows the user's indexes, credentials and certificates, and each wheel's fit."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version

from crashsite.errors import UserError
from crashsite.experiments._history import Broken
from crashsite.experiments._tools import MARK, complaint, run_tool
from crashsite.experiments._uv_settings import as_url, uv_sources
from crashsite.model import Environment
from crashsite.redact import Redactor

_OLDEST_FOR_OUR_PIP = Version("3.10")
_UNPINNED = {"PIP_CONSTRAINT": os.devnull}
"""The user's constraints may well pin the very package whose versions are searched."""


class Pip:
    """Each call has `--dry-run` or `--target`: the environment itself stays as it is."""

    def __init__(self, python: Environment, indexes: list[str], folders: list[str]) -> None:
        theirs = python.executable or "python"
        old = "pip" in python.packages and Version(python.python or "3") < _OLDEST_FOR_OUR_PIP
        words = [theirs, "-m", "pip"]
        if not old:
            words = [sys.executable, "-P", "-m", "pip"]
            words += ["--python", theirs] * (theirs != sys.executable)
        words += ["install", "--disable-pip-version-check", "--no-input", "--no-color"]
        words += ["--no-user", "--prefer-binary"]
        uv = uv_sources()
        words += [f"--index-url={uv.main}"] * bool(uv.main) + ["--no-index"] * uv.no_index
        words += [f"--extra-index-url={as_url(index, Path.cwd())}" for index in indexes]
        words += [f"--find-links={folder}" for folder in (*uv.folders, *folders)]
        self._words, self._preferred = words, uv.others
        self._home: list[str] = []
        """The options that lead to the package's own index."""
        self._environ = os.environ | {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_QUIET": "0"}

    def versions(self, name: str) -> list[Version]:
        """Those that fit this Python, with the yanked, among which a culprit is likely to be.

        `pip index` leaves those out. Only the answer to a version that does not exist has all.
        """
        ask = "--dry-run", "--no-deps", "--ignore-installed", "--pre", f"{name}===0+crashsite"
        # As in uv, a public package must not stand in for a private one of the same name.
        for home in (*([f"--index-url={index}"] for index in self._preferred), []):
            done = run_tool([*self._words, *home, *ask], None, self._environ | _UNPINNED)
            lists = re.findall(r"(?:yanked versions|\(from versions): ([^)\n]*)", done.stdout)
            if not lists:
                raise UserError(f"pip could not list the versions of {name}: {complaint(done)}")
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
        everywhere = [f"--extra-index-url={index}" for index in self._preferred]
        environ = self._environ | {MARK: str(place.parent)} | (_UNPINNED if searched else {})
        indexes = self._home if searched else everywhere
        done = run_tool([*self._words, *indexes, *words], None, environ)
        if done.returncode:
            raise Broken(f"the install failed: {complaint(done)}")
