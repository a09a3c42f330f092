"""In a trial that audits reference counts, tell the tracer of each extension and each test."""

from __future__ import annotations

import os
from importlib.machinery import ExtensionFileLoader

from . import connection, messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_extensions: list[str] = []
_following = False


def start(from_start: bool) -> None:
    global _following
    _following, execute = from_start, ExtensionFileLoader.exec_module

    def exec_module(self: ExtensionFileLoader, module: ModuleType) -> None:
        execute(self, module)
        if os.path.basename(os.path.dirname(self.path)) != "lib-dynload":
            _extensions.append(os.path.realpath(self.path))
            if _following:
                _tell(None)

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign]


def enter(test: str) -> None:
    global _following
    _following = True
    _tell(test)


def _tell(test: str | None) -> None:
    if connection.is_traced():
        request = messages.AuditReferences(
            python=messages.PYTHON,
            type_of_types=id(type),
            singletons=[id(each) for each in (None, True, False, NotImplemented)],
            extensions=_extensions,
            test=test,
        )
        connection.ask(request)
