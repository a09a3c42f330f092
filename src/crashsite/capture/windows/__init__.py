"""Watch the whole process tree on Windows, with the debug API."""

from crashsite.capture.windows.debugger import Debugger
