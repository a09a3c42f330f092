"""The files that `git bisect` would leave in place, and that a build tree therefore needs."""

import os
import re
from pathlib import Path

from crashsite.experiments._git import listed

_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_BUILDS = ("CMakeCache.txt", "build.ninja", "Makefile")
_LITTER = r"/$|\.pyc$|(?:^|/)(?:\.crashsite|\.tox|\.nox|\.\w+_cache|__pycache__|node_modules)/"
_MOST_FILES, _MOST_BYTES = 2000, 100 << 20


def untracked(root: Path, *, ignored_too: bool) -> list[str]:
    """Such as a new test. Ignored files are what an earlier build made, or data."""
    others = "ls-files", "--others", "--exclude-standard"
    paths = listed(root, *others)
    for path in listed(root, *others, "--ignored", "--directory") if ignored_too else ():
        is_folder = path.endswith("/") and not re.search(_LITTER, f"{path}x")
        paths += _if_small(root, root / path) if is_folder else [path]
    marks = [re.match(r"(.*/)(?:pyvenv\.cfg$|conda-meta/)", path) for path in paths]
    environments = tuple({mark[1] for mark in marks if mark})
    return [x for x in paths if not (re.search(_LITTER, x) or x.startswith(environments))]


def is_build_folder(folder: Path) -> bool:
    """It holds the checkout's own paths, so that building in it, or in a copy, writes there."""
    return any(os.path.exists(folder / name) for name in _BUILDS)


def _if_small(root: Path, folder: Path) -> list[str]:
    found, size = [], 0
    for parent, folders, files in os.walk(folder):
        if is_build_folder(Path(parent)) or any(x in files + folders for x in _ENVIRONMENTS):
            return []
        for path in (Path(parent, name) for name in files):
            found.append(path.relative_to(root).as_posix())
            size += path.lstat().st_size
            if len(found) > _MOST_FILES or size > _MOST_BYTES:
                return []
    return found
