"""`run --guard`: tell the supervisor which native code to guard, as soon as it is loaded."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from typing import Any

from . import compat, connection, messages
from .interpreter import is_installed

_paths: dict[str, None] = {}


def start() -> None:
    create = ExtensionFileLoader.create_module

    def create_module(loader: Any, spec: Any) -> Any:
        file = spec.origin or ""
        names = _names_for([spec.name], file)
        # A module's init function may allocate too. That of a large package would take minutes.
        if names and (spec.name in names or not is_installed(file)):
            with suppress(Exception):
                compat.load_library(file)
                _loaded(names, file)
        module = create(loader, spec)
        _loaded(names, file)
        return module

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign,assignment]


def follow_ctypes(ctypes: Any) -> None:
    """A library belongs to each module whose code is running as it is loaded."""
    original = ctypes.CDLL.__init__

    def __init__(self: Any, name: Any, *args: Any, **options: Any) -> None:
        original(self, name, *args, **options)
        if name and os.sep in (file := os.fsdecode(name)):
            callers = [str(frame.f_globals.get("__name__")) for frame in compat.frames()]
            _loaded(_names_for(callers, file), file)

    ctypes.CDLL.__init__ = __init__


def check_heap() -> None:
    """End the process in this test if it has written around a block without being caught."""
    if _paths and connection.ask(messages.CheckHeap()):
        os.abort()


def _names_for(modules: list[str], file: str) -> list[str]:
    """Those of the user's names that cover any of these modules."""
    is_system = os.path.basename(os.path.dirname(file)) in ("lib-dynload", "DLLs") or (
        file.startswith(("/lib", "/usr/lib")) and not is_installed(file)
    )
    return [
        name
        for name in connection.settings["guard"]
        if (name == messages.ALL_MODULES and not is_system)
        or any(f"{module}.".startswith(f"{name}.") for module in modules)
    ]


def _loaded(names: list[str], file: str) -> None:
    if names:
        _paths[os.path.realpath(file)] = None
    for name in names:
        _paths.update(
            dict.fromkeys(map(os.path.realpath, getattr(sys.modules.get(name), "__path__", ())))
        )
    if _paths:
        checks = sys.flags.dev_mode or hasattr(sys, "gettotalrefcount")
        connection.ask(
            messages.ModulesLoaded(
                python=messages.PYTHON,
                names=names,
                guarded=list(_paths),
                debug_hooks=checks or _DEBUG_ALLOCATOR,
            )
        )


_DEBUG_ALLOCATOR = "debug" in os.environ.get("PYTHONMALLOC", "")
