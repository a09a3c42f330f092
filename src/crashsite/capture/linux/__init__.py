"""Linux: ptrace on the whole process tree."""

from crashsite.capture.linux._tracer import Tracer

__all__ = ["Tracer"]
