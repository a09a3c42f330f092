"""What a trial observes inside Python: the lines that run, and the files that are written."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from . import trial


class LineTracer:
    """Tells which lines of some functions run, and which of them raise an exception."""

    def __init__(self, functions: list[tuple[str, str]]) -> None:
        self._functions = {(file, name) for file, name in functions}
        self._names = {name for _, name in functions}
        self._told: set[tuple[object, ...]] = set()

    def start(self) -> None:
        self._tell(trial.TRACING)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take the place of another tracer, such as coverage's, for a while."""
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
        watched = (trial.file_name(code.co_filename), code.co_name) in self._functions
        return self._on_event if watched else None

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        place = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0
        if event == "line":
            self._tell(trial.LINE, *place)
        elif event == "exception" and not issubclass(arg[0], (StopIteration, GeneratorExit)):
            inner = arg[2] and arg[2].tb_next
            # Cython adds frames for its own source files.
            from_python = bool(inner) and inner.tb_frame.f_code.co_filename.endswith(".py")
            self._tell(trial.RAISED, *place, arg[0].__name__, from_python)
        return self._on_event

    def _tell(self, *record: object) -> None:
        if record not in self._told:
            self._told.add(record)
            trial.tell(None, *record)


def follow_writes() -> None:
    """Tell of each file and folder that this process is about to create or to write."""
    told: set[tuple[str, str]] = set()
    lexists, abspath = os.path.lexists, os.path.abspath

    def note(target: Any, how: str) -> None:
        if isinstance(target, int):
            return
        path = abspath(os.fsdecode(target))
        if (path, how) not in told and not path.endswith(trial.SEEN) and ".pyc" not in path:
            told.add((path, how))
            trial.tell(None, trial.WROTE, path, how, lexists(path))

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.rename", "sqlite3.connect"):
            return
        with suppress(OSError, TypeError, ValueError):
            if event == "os.rename":
                # Any other file that is moved may be the user's, and keeps what it holds.
                if (abspath(os.fsdecode(args[0])), trial.REPLACES) in told:
                    note(args[1], trial.REPLACES)
            elif event != "open":
                note(args[0], trial.CHANGES)
            elif args[2] & (os.O_TRUNC | os.O_EXCL):
                note(args[0], trial.REPLACES)
            elif args[2] & (os.O_WRONLY | os.O_RDWR):
                note(args[0], trial.APPENDS if args[2] & os.O_APPEND else trial.CHANGES)

    sys.addaudithook(on_event)
