"""Text in, evidence out."""

from crashsite.logs._dump import last_dump
from crashsite.logs._log import NOT_TEXT, UNREADABLE, Log
from crashsite.logs._read import read_environment, read_log, read_logs
from crashsite.logs._source import NotText, Source
from crashsite.logs._traceback import hidden_exception
from crashsite.logs._words import last_words

__all__ = [
    "NOT_TEXT",
    "UNREADABLE",
    "Log",
    "NotText",
    "Source",
    "hidden_exception",
    "last_dump",
    "last_words",
    "read_environment",
    "read_log",
    "read_logs",
]
