"""Ask pip, which knows the user's indexes, credentials and certificates, and each wheel's fit."""

import os
import re
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from crashsite.errors import UserError
from crashsite.experiments._tools import complaint, run_tool
from crashsite.model import Environment
from crashsite.redact import Redactor

_UV_VARIABLES = {
    "UV_INDEX_URL": "--index-url",
    "UV_DEFAULT_INDEX": "--index-url",
    "UV_INDEX": "--extra-index-url",
    "UV_EXTRA_INDEX_URL": "--extra-index-url",
    "UV_FIND_LINKS": "--find-links",
}
_OLDEST_FOR_OUR_PIP = Version("3.10")


class Pip:
    def __init__(self, python: Environment, indexes: list[str], folders: list[str]) -> None:
        theirs = python.executable or "python"
        old = "pip" in python.packages and Version(python.python or "3") < _OLDEST_FOR_OUR_PIP
        self._program = [theirs, "-m", "pip"]
        if not old:
            self._program = [sys.executable, "-P", "-m", "pip"]
            self._program += ["--python", theirs] * (theirs != sys.executable)
        self._options = ["--disable-pip-version-check", "--no-input", "--no-color", "--no-user"]
        self._options += ["--prefer-binary", *_uv_options()]
        for index in indexes:
            url = Path(index).resolve().as_uri() if os.path.isdir(index) else index
            self._options.append(f"--extra-index-url={url}")
        self._options += [f"--find-links={folder}" for folder in folders]

    def install(self, *words: str, **variables: str) -> subprocess.CompletedProcess[str]:
        """Give it `--dry-run` or `--target`: the environment itself must stay as it is."""
        environ = os.environ | {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_QUIET": "0"} | variables
        return run_tool([*self._program, "install", *self._options, *words], environ=environ)

    def versions(self, name: str) -> list[Version]:
        """Those that fit this Python, with the yanked, among which a culprit is likely to be.

        `pip index` leaves those out. Only the answer to a version that does not exist has all.
        """
        words = "--dry-run", "--no-deps", "--ignore-installed", "--pre", f"{name}===0+crashsite"
        done = self.install(*words, PIP_CONSTRAINT=os.devnull)
        lists = re.findall(r"(?:yanked versions|\(from versions): ([^)\n]*)", done.stdout)
        if not lists:
            raise UserError(f"pip could not list the versions of {name}: {complaint(done)}")
        found = set()
        for text in ",".join(lists).split(","):
            with suppress(InvalidVersion):
                found.add(Version(text))
        if not found:
            trouble = re.findall(r"(?:Retrying|Could not fetch URL|WARNING: 40).*", done.stdout)
            why = f" ({Redactor().text(trouble[-1])[-200:]})" if trouble else ""
            raise UserError(
                f"no index has a package {name!r} for this Python{why}. "
                "Add one with --index or --find-links"
            )
        return sorted(found)


def _uv_options() -> list[str]:
    """uv's index settings, as pip's. Of several main indexes the last counts."""
    options = []
    for folder, table in _uv_tables():
        for key in ("index-url", "extra-index-url", "find-links"):
            values = table.get(key, [])
            for value in [values] if isinstance(values, str) else values:
                options.append(f"--{key}={_located(value, folder, key == 'find-links')}")
        for index in table.get("index", []):
            flat = index.get("format") == "flat"
            key = "find-links" if flat else "extra-" * (not index.get("default")) + "index-url"
            options.append(f"--{key}={_located(index.get('url', ''), folder, flat)}")
        options += ["--no-index"] * bool(table.get("no-index"))
    for name, option in _UV_VARIABLES.items():
        separator = "," if option == "--find-links" else None
        for value in filter(None, os.environ.get(name, "").split(separator)):
            place = re.sub(r"^[\w-]+=", "", value)
            options.append(f"{option}={_located(place, Path.cwd(), option == '--find-links')}")
    return options + ["--no-index"] * (os.environ.get("UV_NO_INDEX", "") in ("1", "true"))


def _located(place: str, folder: Path, flat: bool) -> str:
    if "://" in place:
        return place
    return str(folder / place) if flat else (folder / place).resolve().as_uri()


def _uv_tables() -> list[tuple[Path, dict[str, Any]]]:
    """The user's, then the nearest project's."""
    if os.environ.get("UV_NO_CONFIG", "") in ("1", "true"):
        return []
    home = os.environ.get("APPDATA" if os.name == "nt" else "XDG_CONFIG_HOME")
    user = Path(home or Path.home() / ".config") / "uv/uv.toml"
    folders = [Path.cwd(), *Path.cwd().parents]
    near = (folder / name for folder in folders for name in ("uv.toml", "pyproject.toml"))
    paths = [user, *next(([path] for path in near if _uv_table(path)), [])]
    if named := os.environ.get("UV_CONFIG_FILE"):
        paths = [Path(named).absolute()]
    tables = [(path.parent, _uv_table(path)) for path in paths]
    return [(folder, each) for folder, table in tables for each in (table, table.get("pip", {}))]


def _uv_table(path: Path) -> dict[str, Any]:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError:
        return {}
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return dict(data.get("tool", {}).get("uv", {})) if path.name == "pyproject.toml" else data
