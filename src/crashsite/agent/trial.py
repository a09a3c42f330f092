"""One run of `repro`, `bisect` or `verify`: its plan, and what that asks of each Python.

The plan is a dict in the file `plan` of the trial's folder. `experiments.trials.runner.Plan` names
its keys.
"""

from __future__ import annotations

import gc
import os
import re
import site
import sys
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.machinery import PathFinder

from . import protocol, references
from .nodeid import TestId

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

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
        moved = _TreeFinder(*plan["checkout"])
        sys.path[:] = map(moved.place, sys.path)
        sys.meta_path.insert(0, moved)
    if plan["follow_writes"]:
        follow_writes()
    if plan["references"]:
        references.start(plan["references"]["from_start"])
    if plan["trace"]:
        _tracer = LineTracer(plan["trace"])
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


def begin_test(session: int, node: str, parameters: dict[str, str]) -> None:
    tell(session, START, node, parameters)
    if plan["references"]:
        references.enter(steady(node))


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
    forms = {node, TestId(node).function, TestId(node).file}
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


class _TreeFinder:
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


class LineTracer:
    """Tells which lines of some functions run, and which of them raise an exception."""

    def __init__(self, functions: list[tuple[str, str]]) -> None:
        self._functions = {(file, name) for file, name in functions}
        self._names = {name for _, name in functions}
        self._told: set[tuple[object, ...]] = set()

    def start(self) -> None:
        import threading

        self._tell(TRACING)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take the place of another tracer, such as coverage's, for a while."""
        import threading

        # `threading.gettrace` is new in Python 3.10.
        theirs, in_threads = sys.gettrace(), getattr(threading, "gettrace", sys.gettrace)()
        self.start()
        try:
            yield
        finally:
            sys.settrace(theirs)
            threading.settrace(in_threads)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if code.co_name not in self._names:
            return None
        watched = (file_name(code.co_filename), code.co_name) in self._functions
        return self._on_event if watched else None

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        place = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0
        if event == "line":
            self._tell(LINE, *place)
        elif event == "exception" and not issubclass(arg[0], (StopIteration, GeneratorExit)):
            inner = arg[2] and arg[2].tb_next
            # Cython adds frames for its own source files.
            from_python = bool(inner) and inner.tb_frame.f_code.co_filename.endswith(".py")
            self._tell(RAISED, *place, arg[0].__name__, from_python)
        return self._on_event

    def _tell(self, *record: object) -> None:
        if record not in self._told:
            self._told.add(record)
            tell(None, *record)


def follow_writes() -> None:
    """Tell of each file and folder that this process is about to create or to write."""
    told: set[tuple[str, str]] = set()
    lexists, abspath = os.path.lexists, os.path.abspath

    def note(target: Any, how: str) -> None:
        if isinstance(target, int):
            return
        path = abspath(os.fsdecode(target))
        if (path, how) not in told and not path.endswith(SEEN) and ".pyc" not in path:
            told.add((path, how))
            tell(None, WROTE, path, how, lexists(path))

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.rename", "sqlite3.connect"):
            return
        with suppress(OSError, TypeError, ValueError):
            if event == "os.rename":
                # Any other file that is moved may be the user's, and keeps what it holds.
                if (abspath(os.fsdecode(args[0])), REPLACES) in told:
                    note(args[1], REPLACES)
            elif event != "open":
                note(args[0], CHANGES)
            elif args[2] & (os.O_TRUNC | os.O_EXCL):
                note(args[0], REPLACES)
            elif args[2] & (os.O_WRONLY | os.O_RDWR):
                note(args[0], APPENDS if args[2] & os.O_APPEND else CHANGES)

    sys.addaudithook(on_event)
