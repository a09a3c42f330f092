"""Where uv has been told to look for packages."""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from crashsite.errors import UserError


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
