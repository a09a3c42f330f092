"""Text in, evidence out."""

from crashsite.logs._dump import dumped_stack
from crashsite.logs._log import Log
from crashsite.logs._read import read_environment, read_log, read_logs
from crashsite.logs._source import Source
from crashsite.logs._traceback import hidden_exception
from crashsite.logs._words import last_words

__all__ = [
    "Log",
    "Source",
    "dumped_stack",
    "hidden_exception",
    "last_words",
    "read_environment",
    "read_log",
    "read_logs",
]
