"""One run of `repro`, `bisect` or `verify`: its plan, and what that asks of each Python.

The plan is a dict in the file `plan` of the trial's folder; `experiments.Plan` names its keys.
"""

from __future__ import annotations

import gc
import os
import site
import sys
from importlib.machinery import PathFinder

from . import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

PLAN, SEEN, SECRETS = "plan", ".seen", "secrets"
SESSION, FILE, COLLECTED, START, RESULT = range(5)
"""The kinds of record in a process's `.seen` file."""

plan: dict[str, Any] = {}


def read_plan(folder: str) -> dict[str, Any]:
    with open(os.path.join(folder, PLAN), "rb") as file:
        found: dict[str, Any] = next(protocol.unpack(file.read()))[0]
    return found


def start(folder: str) -> None:
    plan.update(read_plan(folder))
    if plan["collect_often"]:
        gc.set_threshold(10, 2, 2)
    if plan["switch_often"]:
        sys.setswitchinterval(1e-6)
    before = set(sys.path)
    for each in plan["sites"]:
        site.addsitedir(each)
    sys.path.sort(key=before.__contains__)
    sys.path[:0] = plan["paths"]
    if plan["checkout"]:
        moved = _Moved(*plan["checkout"])
        sys.path[:] = map(moved.place, sys.path)
        sys.meta_path.insert(0, moved)


def relocated(path: str, checkout: str, tree: str) -> str:
    """Where the build tree has what the user's checkout has at `path`. Others stay as they are."""
    if not os.path.isabs(path):
        return path
    real = os.path.realpath(path)
    if not os.path.normcase(real + os.sep).startswith(os.path.normcase(checkout + os.sep)):
        return path
    inside = folder = real
    while len(folder) > len(checkout):
        environment = any(
            os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta")
        )
        if environment or folder == tree or os.path.basename(folder) == "site-packages":
            return path
        folder = os.path.dirname(folder)
    return tree + inside[len(checkout) :]


class _Moved:
    """An editable install points at the user's checkout. This sends its imports to the tree."""

    def __init__(self, checkout: str, tree: str) -> None:
        self._checkout, self._tree = checkout, tree

    def place(self, path: str) -> str:
        return relocated(path, self._checkout, self._tree)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if not (spec.has_location and spec.origin):
                return spec
            folder = os.path.dirname(spec.origin)
            if self.place(folder) == folder:
                return spec
            parent = os.path.dirname(folder) if spec.submodule_search_locations else folder
            found = PathFinder.find_spec(name, [self.place(parent)])
            if found is None:
                raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
            return found
        return None
