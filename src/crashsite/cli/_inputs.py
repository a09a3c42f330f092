"""What a FILE argument stands for."""

import os
import sys
from typing import BinaryIO


def run_file(path: str) -> str:
    """A folder stands for the findings that `run` left in it."""
    return os.path.join(path, "crashes.json") if os.path.isdir(path) else path


def source(path: str) -> tuple[BinaryIO | str, str]:
    """What to read, and its name. - is standard input."""
    return (sys.stdin.buffer, "standard input") if path == "-" else (path, path)
