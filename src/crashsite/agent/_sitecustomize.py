"""Copied onto PYTHONPATH as `sitecustomize`, with a call of `load` appended.

Any Python that the command starts reads this, so it keeps to syntax that any Python 3 knows.
It runs before the agent can be imported, so it probes for its own two private names.
"""

import os
import sys


def load(folder: "str", settings: "dict[str, object]") -> None:
    file = globals().pop("__file__")
    boot = os.path.dirname(file)
    sys.path[:] = [entry for entry in sys.path if entry != boot]
    sys.path_importer_cache.pop(boot, None)
    try:
        # The user's own module goes first. Where there is none, `site` ignores the error.
        del sys.modules["sitecustomize"]
        __import__("sitecustomize")
    finally:
        if sys.hexversion >= 0x03090000 and sys.implementation.name == "cpython":
            importer = _AgentImporter(folder)
            for function in (
                _hide,
                importer.find_spec,
                importer.create_module,
                importer.exec_module,
            ):
                _hide(function.__code__, "_crashsite")
            sys.meta_path.insert(0, importer)
            __import__("_crashsite.bootstrap").bootstrap.start(settings, file)


def _hide(code: "Any", name: "str") -> None:
    """Give code a file name that coverage tools pass over."""
    getattr(sys.modules.get("_imp"), "_fix_co_filename", slice)(code, "<" + name + ">")


class _AgentImporter:
    """Imports the agent as `_crashsite`, from a folder that is not on `sys.path`."""

    def __init__(self, folder: "str") -> None:
        self._folder = folder
        # `importlib.machinery` has the same names, and takes a millisecond to import.
        self._machinery: Any = sys.modules.get("_frozen_importlib_external")
        if not hasattr(self._machinery, "spec_from_file_location"):
            self._machinery = __import__("importlib.util").util

    def find_spec(self, name: "str", path: "object" = None, target: "object" = None) -> "Any":
        if name.partition(".")[0] != "_crashsite":
            return None
        place = os.path.join(self._folder, *name.split(".")[1:])
        file = os.path.join(place, "__init__.py") if os.path.isdir(place) else place + ".py"
        spec = self._machinery.spec_from_file_location(name, file)
        spec.loader_state, spec.loader, spec.has_location = spec.loader, self, False
        return spec

    def create_module(self, spec: "object") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        code = module.__spec__.loader_state.get_code(module.__name__)
        _hide(code, module.__name__)
        exec(code, module.__dict__)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
