"""What a CI service has to provide."""

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec import Struct

from crashsite.errors import UserError
from crashsite.model import Job
from crashsite.sweep._filters import Filters
from crashsite.sweep._http import Api, Unread

T = TypeVar("T")
UNFINISHED = "not finished"


class Run(Struct, kw_only=True):
    id: int
    like: Job
    """What its jobs have in common."""
    version: str | None
    """Changes when the run gains a job; None while it is still going."""
    late: bool = False
    """It was created before the window, but re-run in it."""
    bridges: bool = False
    """Whether it must be asked for the runs that it started."""


class Listed(Struct):
    id: int
    job: Job
    missing: str | None = None
    """Why there is no log to ask for."""
    member: str | None = None
    """Its name in the archive of its attempt, where that is unambiguous."""


@dataclass(frozen=True)
class Service(ABC):
    api: Api
    project: str

    @property
    def key(self) -> str:
        """The ids of runs and jobs are unique on a host, and outlast a project's renaming."""
        return urlsplit(self.api.base).netloc.lower()

    @abstractmethod
    def runs(self, filters: Filters) -> Iterator[Run | Unread]:
        """Each wanted run, perhaps more than once, and what kept others from being listed."""

    @abstractmethod
    def jobs(self, run: Run) -> list[Listed]:
        """Every attempt at every job that ran or is running."""

    @abstractmethod
    def log_url(self, job: int) -> str: ...

    def archive_url(self, run: int, attempt: int) -> str | None:
        """Of a zip file with the logs of many jobs."""
        return None

    def member(self, file: str) -> str | None:
        """The `Listed.member` for a file of such an archive."""
        return None


def patiently(listing: Callable[[int], T]) -> T:
    """A server that times out on a long page may manage a short one."""
    try:
        return listing(100)
    except Unread as error:
        if error.status < 500:
            raise
        return listing(20)


def first_variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def token_variable(names: tuple[str, ...], usual: str) -> str:
    """The one to change: that which is in use, if any is."""
    return next((name for name in names if first_variable(name)), usual)


def api_address(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
    raise UserError("the API's address is not of the form https://HOST/PATH")


def find_token(variables: tuple[str, ...], command: list[str]) -> str | None:
    """From the first of `variables` that is set, or else from the service's own program."""
    token = first_variable(*variables)
    if not token:
        with suppress(OSError, subprocess.SubprocessError):
            said = subprocess.check_output(
                command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=20
            )
            token = said.decode(errors="replace").strip()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise UserError("the token holds a blank or a character that no token has")
    return token or None
