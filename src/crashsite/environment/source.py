"""Hashes of the source lines of a crash, by which `verify` finds them again after an edit.

They are hashes, and short ones, because a line of source may hold a secret.
"""

import re
import tokenize
import zlib
from collections.abc import Iterable
from pathlib import Path

from crashsite.model import LineHash, PythonFrame


def read_source(path: str) -> list[str]:
    """The lines of a Python file, or none if it cannot be read."""
    try:
        if not Path(path).is_file():
            return []
        with tokenize.open(path) as file:
            return file.read().split("\n")
    except (OSError, SyntaxError, ValueError):
        return []


def hash_line(line: str) -> tuple[int, int | None]:
    """Of the line's text, and of the names that it calls, which outlast a change of arguments."""
    calls = " ".join(re.findall(r"\b(\w+)\(", line.partition("  #")[0]))
    return _short("".join(line.split())), _short(calls) if calls else None


def hash_file(lines: list[str]) -> int:
    return zlib.crc32("\n".join(lines).encode())


def frame_key(frame: PythonFrame) -> str:
    return f"{frame.function}:{frame.line}"


def hash_frames(stack: Iterable[PythonFrame]) -> dict[str, LineHash]:
    """By `frame_key`, for each frame whose file is on this machine."""
    found = {}
    for frame in dict.fromkeys(stack):
        lines = read_source(frame.file)
        if frame.line and 0 < frame.line <= len(lines):
            found[frame_key(frame)] = LineHash(*hash_line(lines[frame.line - 1]), hash_file(lines))
    return found


def _short(text: str) -> int:
    return zlib.crc32(text.encode()) & 0xFFFF
