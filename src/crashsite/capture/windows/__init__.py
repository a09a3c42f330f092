"""Windows: the debug API on the whole process tree."""

from crashsite.capture.windows._debugger import Debugger

__all__ = ["Debugger"]
