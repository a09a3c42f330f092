"""Copied onto PYTHONPATH as `sitecustomize`, with a call of `load` appended.

Any Python that the command starts reads this, so it keeps to syntax that any Python 3 knows.
"""

import os
import sys


def load(folder: "str", settings: "dict[str, object]") -> None:
    boot = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != boot]
    sys.path_importer_cache.pop(boot, None)
    try:
        # The user's own module goes first. Where there is none, `site` ignores the error.
        del sys.modules["sitecustomize"]
        __import__("sitecustomize")
    finally:
        if sys.hexversion >= 0x03090000 and sys.implementation.name == "cpython":
            sys.meta_path.insert(0, _AgentImporter(folder))
            __import__("_crashsite.bootstrap").bootstrap.start(settings)


class _AgentImporter:
    """Imports the agent as `_crashsite`, under file names that coverage tools pass over."""

    def __init__(self, folder: "str") -> None:
        self._folder = folder

    def find_spec(self, name: "str", path: "object" = None, target: "object" = None) -> "Any":
        if name.partition(".")[0] != "_crashsite":
            return None
        machinery = sys.modules["_frozen_importlib"]
        return machinery.ModuleSpec(name, self, is_package=os.path.isdir(self._path(name)))

    def _path(self, name: "str") -> "str":
        return os.path.join(self._folder, *name.split(".")[1:])

    def create_module(self, spec: "object") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        name = module.__name__
        path = self._path(name) + (os.sep + "__init__.py" if hasattr(module, "__path__") else ".py")
        code = sys.modules["_frozen_importlib_external"].SourceFileLoader(name, path).get_code(name)
        sys.modules["_imp"]._fix_co_filename(code, "<" + name + ">")
        exec(code, module.__dict__)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
