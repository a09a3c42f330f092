"""What a bisection needs of commits and of releases alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from crashsite.experiments.trials.runner import Trial
from crashsite.model import Difference


class BuildError(Exception):
    """This candidate cannot be built or installed. The text says why."""


class Candidates(ABC):
    names: list[str]
    """The good end, the candidates with parents first, and the bad end."""
    parents: list[list[int]]
    notes: list[str]
    scripts: Sequence[str] = ()
    """The user's own files that each candidate is run with."""
    doubt = ""
    """Why each candidate might be running the same code."""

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
