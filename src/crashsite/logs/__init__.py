"""Text in, evidence out."""

from crashsite.logs._dump import last_dump
from crashsite.logs._log import Log
from crashsite.logs._read import read_environment, read_log, read_logs
from crashsite.logs._source import Source
from crashsite.logs._traceback import hidden_exception
from crashsite.logs._words import last_words

__all__ = [
    "Log",
    "Source",
    "hidden_exception",
    "last_dump",
    "last_words",
    "read_environment",
    "read_log",
    "read_logs",
]
