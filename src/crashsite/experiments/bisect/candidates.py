"""What a bisection needs to know of its candidates, which are commits or releases."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from crashsite.environment.active import record_active
from crashsite.experiments.trials.runner import Trial
from crashsite.model import Difference, Environment

_PROGRAMS = r"(?i)(python[\d.]*[tw]?|py\.?test)(?:\.exe)?"


class BisectRange(NamedTuple):
    """The ends of a search and where its candidates come from, as the user gave them."""

    good: str
    bad: str
    repo: str | None = None
    build: str | None = None
    package: str | None = None
    indexes: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()


class Candidates(ABC):
    """The candidates of a search. A `node` is an index into `names`."""

    names: list[str]
    """The good end, the candidates with parents first, and the bad end."""
    parents: list[list[int]]
    notes: list[str]
    scripts: Sequence[str] = ()
    """The user's own files that each candidate is run with."""
    hint = ""
    """Shown if the good end crashes: why each candidate might be running the same code."""

    @abstractmethod
    def prepare(self, node: int, folder: Path) -> Trial:
        """Make a candidate ready to run, writing only under `folder`. Raises BuildError."""

    @abstractmethod
    def ready(self) -> list[int]:
        """The candidates that can be run without delay."""

    def label(self, node: int) -> str:
        return self.names[node]

    def before(self, node: int) -> str:
        return self.names[self.parents[node][0]]

    def source(self, path: str) -> str:
        """A candidate's file, as the user knows it."""
        return path

    def title(self, node: int) -> str | None:
        return None

    def differences(self, good: int, bad: int, folder: Path) -> list[Difference]:
        return []


def python_of(command: list[str]) -> Environment:
    """The environment of the first python or pytest in the command, or else the active one."""
    for word in (*command, *re.split(r"[\s;&'\"]+", " ".join(command))):
        name = re.fullmatch(_PROGRAMS, os.path.basename(word))
        if name and (found := shutil.which(word)):
            if name[1].lower().startswith("python"):
                return record_active(os.path.abspath(found))
            with open(found, "rb") as script:
                shebang = re.match(rb"#!(\S+/python[\d.t]*)\s", script.readline(1000))
            beside = shutil.which("python", path=os.path.dirname(os.path.realpath(found)))
            return record_active(os.fsdecode(shebang[1]) if shebang else beside)
    return record_active()
