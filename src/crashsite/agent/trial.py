"""One run of `repro`, `bisect` or `verify`: its plan, and what that asks of each Python.

The plan is a dict in the file `plan` of the trial's folder; `experiments.Plan` names its keys.
"""

from __future__ import annotations

import gc
import os
import re
import site
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.machinery import PathFinder

from . import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from importlib.machinery import ModuleSpec
    from typing import Any

    from .tracing import LineTracer

PLAN, SEEN, SECRETS = "plan", ".seen", "secrets"
SESSION, FILE, COLLECTED, DESELECTED, START, RESULT, TRACING, LINE, RAISED, WROTE = range(10)
"""The kinds of record in a process's `.seen` file."""
REPLACES, APPENDS, CHANGES = "replaces", "appends", "changes"
"""The ways to write a file."""
UNITTEST = -1
"""Stands for a session's number in the records of unittest."""

plan: dict[str, Any] = {}
_tracer: LineTracer | None = None
_SYSTEM = os.getpid, os.open, os.write, os.close
"""Held in a tuple, where a test that mocks `os` does not replace them."""
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)


def read_plan(folder: str) -> dict[str, Any]:
    with open(os.path.join(folder, PLAN), "rb") as file:
        found: dict[str, Any] = next(protocol.unpack(file.read()))[0]
    return found


def start(folder: str) -> None:
    global _tracer
    plan.update(read_plan(folder), prefix=os.path.join(folder, ""))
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
    if plan["follow_writes"] or plan["trace"]:
        from . import tracing

        if plan["follow_writes"]:
            tracing.follow_writes()
        if plan["trace"]:
            _tracer = tracing.LineTracer(plan["trace"])
            if not plan["trace_in"]:
                _tracer.start()


def tell(session: int | None, *record: Any) -> None:
    """Add a record to this process's file. That is not kept open, since a test may close it."""
    getpid, open_file, write, close = _SYSTEM
    with suppress(OSError):
        fd = open_file(f"{plan['prefix']}{getpid()}{SEEN}", _APPEND, 0o600)
        try:
            write(fd, protocol.pack((session, *record)))
        finally:
            close(fd)


def traced(node: str) -> AbstractContextManager[None]:
    """Trace a test or the import of a test file, if the plan asks for that."""
    if _tracer and (not plan["trace_in"] or among(node, plan["trace_in"])):
        return _tracer.running()
    return nullcontext()


def file_name(path: str) -> str:
    """As much of a source file's path as is the same on every machine."""
    parts = path.replace("\\", "/").split("/")
    return "/".join(parts[-2 if parts[-1] in ("__init__.py", "__main__.py") else -1 :])


def steady(test: str) -> str:
    """An id made by `repr` has another address in each process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", test)


def among(node: str, tests: Collection[str]) -> bool:
    """Whether a node is one of these tests. A log may give only the end of an id, or its file."""
    node = steady(node)
    forms = {node, node.partition("[")[0], node.partition("::")[0]}
    return any(
        form == test or form.endswith((f"/{test}", f"::{test}")) or test.endswith(f"/{form}")
        for test in map(steady, tests)
        for form in forms
    ) or any(_is_one_method(node, test) for test in tests)


def _is_one_method(a: str, b: str) -> bool:
    """unittest's name for a module depends on how it was started, and differs from pytest's."""
    if not any(re.fullmatch(r"\w+(?:\.\w+){2,}", test) for test in (a, b)):
        return False
    first, second = (re.split(r"::|[./]", test.replace(".py::", "::"))[-3:] for test in (a, b))
    modules = {first[0], second[0]}
    return first[1:] == second[1:] and (len(modules) == 1 or "__main__" in modules)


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
