"""Ask pip, which knows the user's indexes, credentials and certificates, and each wheel's fit."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from packaging.version import InvalidVersion, Version

from crashsite.errors import UserError
from crashsite.experiments.bisect.candidates import BuildError
from crashsite.experiments.trials.tools import SEARCH_VARIABLE, error_line, run_tool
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
        everywhere = [f"--extra-index-url={index}" for index in self._preferred]
        environ = (
            self._environ | {SEARCH_VARIABLE: str(place.parent)} | (_UNPINNED if searched else {})
        )
        indexes = self._home if searched else everywhere
        done = run_tool([*self._words, *indexes, *words], None, environ)
        if done.returncode:
            raise BuildError(f"the install failed: {error_line(done)}")


class Sources(Struct):
    main: str | None = None
    others: list[str] = []
    """They come before `main`, and a package is taken from the first that has it."""
    folders: list[str] = []
    no_index: bool = False


class _Index(Struct):
    url: str
    default: bool = False
    format: str = "simple"


class _Table(Struct, rename="kebab"):
    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    index: list[_Index] = []
    no_index: bool = False
    pip: "_Table | None" = None


class _Tools(Struct):
    uv: _Table | None = None


class _Project(Struct):
    tool: _Tools = msgspec.field(default_factory=_Tools)


def uv_sources() -> Sources:
    found = Sources()
    for folder, whole in [(Path.cwd(), _from_variables()), *_from_files()]:
        for table in filter(None, (whole.pip, whole)):
            simple = [index for index in table.index if index.format != "flat"]
            main = next((index.url for index in simple if index.default), table.index_url)
            found.main = found.main or (main and as_url(main, folder))
            others = [index.url for index in simple if not index.default] + table.extra_index_url
            found.others += [as_url(place, folder) for place in others]
            flat = table.find_links + [index.url for index in table.index if index not in simple]
            found.folders += [as_url(place, folder) for place in flat]
            found.no_index |= table.no_index
    return found


def as_url(place: str, folder: Path) -> str:
    return place if "://" in place else (folder / place).resolve().as_uri()


def _from_variables() -> _Table:
    def values(*names: str, separator: str | None = None) -> list[str]:
        words = (word for name in names for word in os.environ.get(name, "").split(separator))
        return [re.sub(r"^[\w-]+=", "", word) for word in words if word]

    return _Table(
        next(iter(values("UV_DEFAULT_INDEX", "UV_INDEX_URL")), None),
        values("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        values("UV_FIND_LINKS", separator=","),
        no_index=_is_set("UV_NO_INDEX"),
    )


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on")


def _from_files() -> list[tuple[Path, _Table]]:
    """The nearest project's, then the user's and the system's."""
    home = os.environ.get("APPDATA" if os.name == "nt" else "XDG_CONFIG_HOME")
    folders = [Path.cwd(), *Path.cwd().parents]
    near = (folder / name for folder in folders for name in ("uv.toml", "pyproject.toml"))
    if named := os.environ.get("UV_CONFIG_FILE"):
        paths = [Path(named).absolute()]
    elif _is_set("UV_NO_CONFIG"):
        paths = []
    else:
        paths = next(([path] for path in near if _read(path)), [])
        paths += [Path(home or Path.home() / ".config") / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    return [(path.parent, table) for path in paths if (table := _read(path))]


def _read(path: Path) -> _Table | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.name == "pyproject.toml":
            return msgspec.toml.decode(text, type=_Project).tool.uv
        return msgspec.toml.decode(text, type=_Table)
    except OSError:
        return None
    except (ValueError, msgspec.DecodeError) as error:
        raise UserError(f"{path}: {error}") from None
