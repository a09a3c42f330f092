"""The folder of one bisection: its builds, and the runs so far, from which it can go on."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct
from platformdirs import user_cache_path

from crashsite.errors import UserError
from crashsite.experiments.bisect.git import remove
from crashsite.experiments.trials.target import Target
from crashsite.experiments.trials.tools import end_builds
from crashsite.redact import Redactor


class JournalEntry(Struct, omit_defaults=True):
    node: int
    state: str
    """A verdict's, or `broken` where no run could be made."""
    why: str = ""
    form: str = ""
    target: Target | None = None
    """Where this run taught something about it."""


class SearchJournal:
    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "runs.jsonl"
        self.keep = True

    def read(self) -> Iterator[JournalEntry]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError):  # Cut short by a kill.
                    yield msgspec.json.decode(line, type=JournalEntry)

    def add(self, entry: JournalEntry) -> None:
        with self._path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(Redactor().record(entry)))


@contextmanager
def open_journal(identity: object, *, restart: bool) -> Iterator[SearchJournal]:
    """It lies outside the checkout, where pytest would find the checkout's own settings."""
    key = hashlib.sha256(ascii((os.getcwd(), identity)).encode()).hexdigest()[:16]
    cache = user_cache_path("crashsite", appauthor=False).resolve()
    folder, lock = cache / key, FileLock(cache / f"{key}.lock", timeout=0)
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock.acquire()
    except Timeout:
        raise UserError("the same search is already running") from None
    except OSError as error:
        raise UserError(f"cannot write to {cache}: {error.strerror}; set XDG_CACHE_HOME") from None
    journal = SearchJournal(folder)
    try:
        if folder.exists():
            end_builds(folder)
        if restart:
            remove(folder)
        folder.mkdir(exist_ok=True)
        yield journal
    except UserError:
        journal.keep = any(True for _ in journal.read())
        raise
    except KeyboardInterrupt:
        end_builds(folder)
        raise
    finally:
        if not journal.keep:
            remove(folder)
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)
